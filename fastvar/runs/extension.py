"""Extends or replaces a finished run without modifying it until its successor is complete.

The extension trains in `RUN/.extension`, which has the layout of a run. Once it has a summary, its files are renamed
into the run. Renaming the model is the commit point: before it, readers see only the previous results, and after it
`RunDirectory` reads the remaining files from the extension. The next process to lock the run completes an interrupted
commit. A run that is replaced, not extended, is first linked into `RUN/previous/N`.

Every function here requires the run's lock.
"""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from fastvar.runs.run_directory import RunDirectory
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import read_checksum, read_json, read_tensors


def create_extension(run: RunDirectory, stream_names: Iterable[str]) -> RunDirectory:
    """Return a new extension of `run` with its metrics and checkpoints. It counts as started once it has a config."""
    checkpoint_paths = [run.get_checkpoint_path(name) for name in stream_names]
    for path in checkpoint_paths:
        if not path.exists():
            raise UserError(f"{run.path} cannot be extended without {path}; choose another --out")
        read_tensors(path, "checkpoint")  # verifies the checksum before anything is written
    extension = run.extension
    shutil.rmtree(extension.path, ignore_errors=True)
    extension.checkpoints.mkdir(parents=True)
    for path in checkpoint_paths:
        _link_file(path, extension.checkpoints / path.name)
    extension.write_metrics(run.read_metrics())
    return extension


def commit_extension(run: RunDirectory) -> None:
    """Move a complete extension into `run`. Does nothing without one, and can be repeated after an interruption."""
    extension = run.extension
    if not extension.is_finished:
        return
    if extension.model.exists():
        if (name := extension.read_record().get("replaces")) and not (run.path / name).exists():
            _link_run(run, run.path / name)
        archive_stale_scores(run, read_checksum(extension.model, "model"))
        run.report.unlink(missing_ok=True)
        extension.model.replace(run.model)
    for log_directory in list(extension.tensorboard.glob("*")):
        shutil.rmtree(run.tensorboard / log_directory.name, ignore_errors=True)
        _move(log_directory, run.tensorboard / log_directory.name)
    paths = [path for path in extension.path.rglob("*") if path.is_file() and path != extension.summary]
    for path in (*paths, extension.summary):
        _move(path, run.path / path.relative_to(extension.path))
    shutil.rmtree(extension.path, ignore_errors=True)


def archive_stale_scores(run: RunDirectory, model_checksum: str | None) -> None:
    """Move evaluations by any model but `model_checksum` from `scores/` to `scores/superseded/CHECKSUM/`."""
    for path in list(run.scores_directory.glob("*.json")):
        if path in run.get_result_scores_paths():
            continue
        with suppress(UserError):  # not a scores file
            if (checksum := read_json(path, "scores").get("model")) != model_checksum:
                directory_name = str(checksum or "unknown").rpartition(":")[2][:12]
                _move(path, run.scores_directory / "superseded" / directory_name / path.name)


def get_archive_path(run: RunDirectory) -> Path:
    """Return the first `RUN/previous/N` that does not exist."""
    return next(path for number in count(1) if not (path := run.path / "previous" / str(number)).exists())


def archive_unfinished_run(run: RunDirectory, unfinished: RunDirectory) -> None:
    """Empty `unfinished`, which is `run` or its extension. If it has a checkpoint, it is kept in `RUN/previous`."""
    if unfinished.is_started:
        _link_run(unfinished, path := get_archive_path(run))
        print_notice(f"The unfinished run is kept in {path}.")
    for path in set(unfinished.get_reserved_paths()) - {run.record, run.config}:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _link_run(run: RunDirectory, destination: Path) -> None:
    """Create `destination`, atomically, with the files of `run`."""
    staging = destination.with_name(".partial")
    shutil.rmtree(staging, ignore_errors=True)
    for top in {*run.get_reserved_paths(), run.scores_directory} - {run.extension.path}:
        for path in filter(Path.is_file, (top, *top.rglob("*"))):
            if not (target := staging / path.relative_to(run.path)).exists():
                _link_file(path, target)
    staging.rename(destination)


def _link_file(source: Path, destination: Path) -> None:
    """A run's files are replaced by renaming, so training never writes through the link."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, destination)


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, destination)  # a rename, unless a subdirectory links to another file system
