"""The check that an output option replaces nothing but an earlier output of the same kind."""

import mmap
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fastvar.runs.run_directory import RunDirectory
from fastvar.utils.errors import UserError

PREVIEW_MARKER = "fastvar preview"


@dataclass(frozen=True)
class OutputKind:
    """A kind of output file, recognized by content: `signature` is a regular expression matched at offset 0."""

    description: str
    signature: bytes

    def matches(self, path: Path) -> bool:
        """Return whether the non-empty regular file `path` is of this kind."""
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return re.match(self.signature, content, re.DOTALL) is not None


SCORES = OutputKind("a scores file", rb'\{\s*"format": "fastvar-scores"')
MODEL = OutputKind("a model file", rb'.{8}\{"__metadata__":.{0,128}fastvar-model')
REPORT = OutputKind("a web page", rb"\s*<!doctype html>.{0,1024}<title>fastvar: ")
ONNX_MODEL = OutputKind("an ONNX file", rb"\x08.*\n\x0efastvar_format\x12")  # ir_version, then the metadata key
PREVIEW = OutputKind("a preview image", rb"(\x89PNG|\xff\xd8).{0,128}" + PREVIEW_MARKER.encode())
EXPERIMENT_JSON = OutputKind("an experiment result", rb'\{\s*"format": "fastvar-experiment"')
EXPERIMENT_TABLE = OutputKind("an experiment table", rb"(Test|Validation) top-1 in percent on ")


def validate_output_file(option: str, path: Path, kind: OutputKind | None, inputs: Iterable[Path] = ()) -> None:
    """Raise `UserError` unless writing `path` loses nothing but an earlier output of the same kind.

    Args:
        option: The command-line option that names `path`, for the error message.
        path: The file to be written. It may be absent or empty.
        kind: What will be written. With `None`, no existing file may be replaced.
        inputs: Files that the command reads. They are compared by inode, so links to them are rejected too.
    """
    if os.path.lexists(path):
        if kind is None:
            raise UserError(f"{option} {path} already exists; remove it, or choose another name")
        if not path.is_file() or (path.stat().st_size and not kind.matches(path)):
            raise UserError(
                f"{option} {path} exists and is not {kind.description} written by fastvar; "
                "remove it, or choose another name"
            )
        for input_path in inputs:
            if input_path.exists() and path.samefile(input_path):
                raise UserError(f"{option} {path} would replace the input {input_path}; choose another name")
    validate_outside_runs(option, path, allow_report=kind is REPORT)


def validate_outside_runs(option: str, path: Path, allow_report: bool = False) -> None:
    """Raise `UserError` if `path`, or the target of its symbolic link, is reserved by a run, even if it is absent."""
    for resolved_path in (Path(os.path.realpath(path.parent)) / path.name, Path(os.path.realpath(path))):
        for run in map(RunDirectory, resolved_path.parents):
            is_allowed = allow_report and resolved_path == run.report
            if run.is_reserved(resolved_path) and not is_allowed and run.has_record():
                raise UserError(f"{option} {path} is reserved for the run {run.path}; choose another name")
