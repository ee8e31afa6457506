"""The jobs of `fastvar flow`: their source videos, output paths and completion records."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fastvar.datasets.layouts.annotations import read_lines
from fastvar.datasets.layouts.directory_tree import scan_directory
from fastvar.optical_flow.jpeg_codec import has_signature
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError, VideoError
from fastvar.video.frame_directory import list_frames

RECORD_VERSION = 1  # of the completion records under OUT/.done
MAX_SIDE_PIXELS = 16384
PREVIEW_NAME_PATTERN = re.compile(r"\.flow[+-]\d+\.mp4$")


@dataclass(frozen=True)
class ExtractionSettings:
    """The values of `-s`, `-b`, `-nw`, `-nh` and `-ns`. Completion records store these field names."""

    step: int = 1  # in frames; 0 writes RGB frames
    bound: float = 32  # in pixels
    width: int = 0
    height: int = 0
    short: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.bound < math.inf:
            raise UserError(f"--bound must be a number of pixels above 0, such as 20, not {self.bound:g}")
        for option, side in {"-nw": self.width, "-nh": self.height, "-ns": self.short}.items():
            if not 0 <= side <= MAX_SIDE_PIXELS:
                raise UserError(f"{option} must be from 1 to {MAX_SIDE_PIXELS} pixels, not {side}")
        if self.short and (self.width or self.height):
            raise UserError("-ns cannot be combined with -nw or -nh; give either")

    def compute_output_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the (width, height) of the images for a video of `width` × `height` pixels."""
        if self.width and self.height:
            return self.width, self.height
        scale = self.width / width or self.height / height or min(1, self.short / min(width, height)) or 1
        return max(1, int(width * scale + 0.5)), max(1, int(height * scale + 0.5))

    @property
    def file_prefixes(self) -> list[str]:
        """The name prefixes of the files of one field or frame."""
        step_text = "" if self.step == 1 else f"{'p' if self.step > 0 else 'm'}{abs(self.step)}_"
        return [f"flow_x_{step_text}", f"flow_y_{step_text}"] if self.step else ["img_"]

    def get_file_names(self, index: int) -> list[str]:
        """Return the file names of field or frame `index`, numbered by the frame that the motion starts from."""
        return [f"{prefix}{index + max(0, -self.step):05d}.jpg" for prefix in self.file_prefixes]


@dataclass(frozen=True)
class ExtractionJob:
    """The extraction of one video file or frame directory."""

    source: Path
    output_root: Path  # the value of `--out`
    name: Path  # VIDEO, or CLASS/VIDEO
    settings: ExtractionSettings
    preview_directory: Path | None = None
    force: bool = False

    @property
    def output_directory(self) -> Path:
        """The directory of this video's images."""
        return self.output_root / self.name

    @property
    def preview_path(self) -> Path | None:
        """The preview video, if one was requested."""
        directory = self.preview_directory
        return directory / f"{self.name}.flow{self.settings.step:+}.mp4" if directory else None

    @property
    def _record_path(self) -> Path:
        return self.output_root / ".done" / f"step{self.settings.step}" / self.name

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record_path.read_bytes())
        except (OSError, ValueError):
            return {}
        if isinstance(record, dict) and record.get("version", 0) > RECORD_VERSION:
            raise UserError(f"{self.output_root} was written by a newer fastvar; upgrade, or choose another --out")
        return record if isinstance(record, dict) else {}

    def _build_record(self) -> dict[str, Any]:
        """Return everything that determines the contents of the output files."""
        paths = [self.source / name for name in list_frames(self.source)[0]] if self.source.is_dir() else [self.source]
        statuses = [path.stat() for path in paths]
        return {
            "version": RECORD_VERSION,
            "source": str(self.source.resolve()),
            "stamp": [sum(status.st_size for status in statuses), sum(status.st_mtime_ns for status in statuses)],
            **asdict(self.settings),
        }

    def is_done(self) -> bool:
        """Return whether all output files exist and were written from the same source with the same settings."""
        record = self._read_record()
        output_count = record.pop("count", 0)
        with suppress(OSError, VideoError):
            if not record:
                return not self.force and not self.preview_path and self._is_done_by_denseflow()
            is_current = output_count and not self.force and record == self._build_record()
            if is_current and (not self.preview_path or self.preview_path.exists()):
                names = set(os.listdir(self.output_directory))  # noqa: PTH208 (several times faster)
                return all(names.issuperset(self.settings.get_file_names(index)) for index in range(output_count))
        return False

    def _is_done_by_denseflow(self) -> bool:
        """denseflow's marker is an empty file that records no settings, so the files of this step must exist too."""
        if not (self.output_root / ".done" / self.name).is_file():
            return False
        names = {path.name for path in self._list_existing_files()}
        output_count = len(names) // len(self.settings.file_prefixes)
        return bool(names) and names == {name for i in range(output_count) for name in self.settings.get_file_names(i)}

    def validate_output_directory(self) -> None:
        """Raise VideoError if the job would overwrite its source or, without `force`, files of another origin."""
        directory = self.output_directory
        if not self.settings.step and directory.resolve() == self.source.resolve():
            raise VideoError(self.source, "its frames would be overwritten by the output; choose another --out")
        if self.force or not (existing_files := self._list_existing_files()):
            return
        owner = self._read_record().get("source")
        if owner is None and not has_signature(min(existing_files)):
            raise VideoError(self.source, f"{directory} already has such files from another program; -f replaces them")
        if owner and Path(owner).exists() and not self.source.samefile(owner):
            raise VideoError(self.source, f"{directory} belongs to {owner}; -cf separates them, -f replaces it")

    def _list_existing_files(self) -> list[Path]:
        pattern = re.compile(rf"({'|'.join(self.settings.file_prefixes)})\d{{5,}}\.jpg")
        directory = self.output_directory
        return [path for path in directory.iterdir() if pattern.fullmatch(path.name)] if directory.is_dir() else []

    @contextmanager
    def stage_output(self, output_count: int) -> Iterator[Path]:
        """Yield a directory for `output_count` fields or frames. They replace the old files if the block succeeds."""
        record, name_digest = self._build_record(), hashlib.sha256(bytes(self.name)).hexdigest()[:16]
        staging_directory = self.output_root / f".partial-{name_digest}{self.settings.step:+}"
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
        try:
            staging_directory.mkdir(parents=True)
            yield staging_directory
            self._write_record(record)  # without a count, it marks ownership but not completion
            self._commit_files(staging_directory)
            self._write_record(record | {"count": output_count})
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def _write_record(self, record: dict[str, Any]) -> None:
        self._record_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self._record_path.with_name(f".{self._record_path.name}")
        temporary_path.write_text(json.dumps(record))
        temporary_path.replace(self._record_path)

    def _commit_files(self, staging_directory: Path) -> None:
        self.output_directory.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # atomic, but fails if the output directory is not empty
            staging_directory.rename(self.output_directory)
            return
        for path in self._list_existing_files():
            path.unlink()
        self.output_directory.mkdir(exist_ok=True)
        for path in sorted(staging_directory.iterdir()):
            shutil.move(path, self.output_directory / path.name)


def create_jobs(
    inputs: list[Path],
    output_root: Path,
    settings: ExtractionSettings,
    *,
    use_class_directories: bool,
    preview_directory: Path | None,
    force: bool,
) -> list[ExtractionJob]:
    """Return one job for each distinct video in `inputs`, in a deterministic order.

    An input is a video, a directory or a .txt list. Raises UserError if two videos have the same output directory.
    """
    jobs: dict[Path, ExtractionJob] = {}
    for source in (source for input_path in inputs for source in _list_sources(input_path, output_root)):
        path = Path(os.path.abspath(source))  # noqa: PTH100 (removes "..", but keeps the names of links)
        name = Path(path.parent.name if use_class_directories else "", path.name if source.is_dir() else path.stem)
        if not name.name.strip(".") or name.parts[0] == ".done":
            raise UserError(f"{source}: its name cannot be that of an output directory; rename it")
        other = jobs.setdefault(
            name, ExtractionJob(source, output_root, name, settings, preview_directory, force)
        ).source
        if other is not source and os.path.realpath(other) != os.path.realpath(source):
            advice = "rename one" if use_class_directories or other.parent == source.parent else "-cf separates them"
            raise UserError(f"{other} and {source} would both be written to {output_root / name}; {advice}")
    return list(jobs.values())


def _list_sources(input_path: Path, output_root: Path) -> list[Path]:
    if not input_path.exists():
        raise UserError(f"{input_path}: no such file or directory")
    if input_path.is_dir():
        sources = _find_directory_sources(input_path, output_root)
    elif input_path.suffix.lower() == ".txt":
        sources = [_resolve_listed_path(line, input_path.parent) for _, line in read_lines(input_path)]
    else:
        sources = [input_path]
    if not sources:
        raise UserError(f"{input_path} contains no videos and no numbered frames, such as img_00001.jpg")
    return sources


def _resolve_listed_path(line: str, list_directory: Path) -> Path:
    """Resolve `line` against the working directory, as denseflow does, or else against `list_directory`."""
    path = Path(os.path.expanduser(line.strip('"')))  # noqa: PTH111 (does not raise for an unknown ~name)
    fallback = list_directory / path
    return fallback if not os.path.exists(path) and os.path.exists(fallback) else path  # noqa: PTH110


def _find_directory_sources(directory: Path, output_root: Path) -> list[Path]:
    """Return the videos and frame directories under `directory`, or else itself, excluding this command's output."""
    tree = scan_directory(directory)
    for problem in tree.unreadable:
        print_notice(f"{problem.path}: {problem.reason}")
    videos = [tree.get_path(parts) for parts in tree.videos if not PREVIEW_NAME_PATTERN.search(parts[-1])]
    stems, output_root = {video.stem for video in videos}, output_root.resolve()
    frame_directories = [tree.get_path(parts) for parts in tree.frame_directories if parts[-1] not in stems]
    if not directory.resolve().is_relative_to(output_root):
        frame_directories = [path for path in frame_directories if not path.resolve().is_relative_to(output_root)]
    if videos or frame_directories:
        return videos + frame_directories
    with suppress(VideoError):
        list_frames(directory)
        return [directory]
    return []
