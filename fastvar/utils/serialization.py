"""Reads and writes the JSON and safetensors files of a run, atomically and with a format version.

The parameter `kind` is a key of `VERSIONS`.
"""

import hashlib
import json
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastvar.utils.errors import UserError
from fastvar.utils.files import replace_atomically

MODEL_FILE = "model.safetensors"
VERSIONS = {"run": 1, "summary": 1, "scores": 1, "model": 4, "checkpoint": 3, "experiment": 1}


def resolve_model_file(run_or_file: str | Path) -> Path:
    """Return the model file for `run_or_file`, a run directory or the file itself. Raises UserError if it is absent."""
    path = Path(run_or_file).expanduser()
    if path.is_dir() and not (path / MODEL_FILE).is_file():
        raise UserError(f"{path} has no {MODEL_FILE}: it is not a run directory, or its training has not finished")
    if not path.exists():
        raise UserError(f"{path} does not exist; give a run directory, or its {MODEL_FILE}")
    return path / MODEL_FILE if path.is_dir() else path


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, kind: str, content: Mapping[str, Any], indent: int | None = None) -> None:
    """Write `content` to `path` atomically, with the format header of `kind`."""
    write_text(path, json.dumps(_add_format_header(kind, content), indent=indent) + "\n")


def read_json(path: Path, kind: str) -> dict[str, Any]:
    """Return the content of `path`. Raises UserError unless it is a file of `kind` in a supported version."""
    try:
        return _validate_format(path, kind, json.loads(path.read_bytes()))
    except ValueError as error:
        raise UserError(f"{path} is damaged, or is not a fastvar {kind} file: {error}") from None


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], content: Mapping[str, Any]) -> str:
    """Write `tensors` with the JSON metadata `content`, and return the checksum that is stored for both."""
    contiguous_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    content_json = json.dumps(_add_format_header(kind, content))
    checksum = compute_checksum(contiguous_tensors, content_json)
    with replace_atomically(path) as temporary_path:
        temporary_path.touch()
        mode = stat.S_IMODE(temporary_path.stat().st_mode)
        try:
            save_file(contiguous_tensors, temporary_path, {"fastvar": content_json, "checksum": checksum})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        temporary_path.chmod(mode)  # safetensors ignores the umask
    return checksum


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the content written with them, after verifying the checksum if the file has one.

    `content["checksum"]` identifies the file's contents. It is computed for a file that stores none.
    """
    with _open_tensors(path, kind) as (file, metadata, content):
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
    checksum = compute_checksum(tensors, metadata["fastvar"])
    if metadata.get("checksum", checksum) != checksum:
        raise UserError(f"{path} is damaged: its contents do not match its checksum. Restore it from a copy.")
    return tensors, content | {"checksum": checksum}


def read_checksum(path: Path, kind: str) -> str | None:
    """Return the stored checksum without reading the tensors, or `None` for a file written without one."""
    with _open_tensors(path, kind) as (_, metadata, _):
        return metadata.get("checksum")


@contextmanager
def _open_tensors(path: Path, kind: str) -> Iterator[tuple[Any, dict[str, str], dict[str, Any]]]:
    """Yield the open safetensors file, its raw metadata and the validated content."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            yield file, metadata, _validate_format(path, kind, json.loads(metadata.get("fastvar", "{}")))
    except (SafetensorError, ValueError) as error:
        raise UserError(f"{path} is damaged, or is not a fastvar {kind} file: {error}") from None


def compute_checksum(tensors: Mapping[str, Tensor], content_json: str) -> str:
    """Hash the metadata and each contiguous CPU tensor's name, dtype, shape and bytes. hashlib releases the GIL."""
    digest = hashlib.sha256(content_json.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if element_count := tensor.numel():
            digest.update(tensor.as_strided((element_count,), (1,)).view(torch.uint8).numpy().data)
    return f"sha256:{digest.hexdigest()}"


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with each name changed to `prefix.name`."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def select_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the `tensors` that are named `prefix.name`, by `name`."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def _add_format_header(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": f"fastvar-{kind}", "version": VERSIONS[kind], **content}


def _validate_format(path: Path, kind: str, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict) or content.get("format") != f"fastvar-{kind}":
        raise UserError(f"{path} is not a fastvar {kind} file")
    if content.get("version") not in range(1, VERSIONS[kind] + 1):
        raise UserError(
            f"{path} was written by a newer fastvar (format version {content.get('version')}; this one reads "
            f"up to {VERSIONS[kind]}). Upgrade fastvar to use it."
        )
    return content
