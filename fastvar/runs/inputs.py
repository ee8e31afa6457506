"""What a run is computed from besides its settings (videos, labels, weights, schedule), and how that has changed."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fastvar.config.conversion import AUTO
from fastvar.datasets.factory import get_dataset_root
from fastvar.recipes.config import Config
from fastvar.runs.run_directory import RunDirectory
from fastvar.structures.samples import BACKGROUND, SPLITS, Dataset, Sample, get_clip_name
from fastvar.utils.console import escape_text
from fastvar.utils.serialization import MODEL_FILE

_NAME_SUFFIX = re.compile(r"( \[[\d.e+-]+, [\d.e+-]+\])?(\0\d+)?$")  # what follows the path in a clip's name


@dataclass(frozen=True)
class RunRequest:
    """What a training command asks for."""

    config: Config  # before `auto` is resolved
    data: Path  # from `resolve_data_path`
    split: int
    may_extend: bool = True  # whether more epochs continue a shorter run; otherwise they are another run

    @cached_property
    def weight_digests(self) -> dict[str, str]:
        """The SHA-256 of each local file or directory that a `model.*` setting names, by the setting's value."""
        sources = {
            value
            for stream in self.config.streams.values()
            for name, value in vars(stream.model).items()
            if isinstance(value, str) and (name == "pretrained" or "/" in value)
        }
        paths = {source: Path(source).expanduser() for source in sources}
        return {source: _hash_weights(path) for source, path in paths.items() if path.exists()}

    def describe_inputs(self, dataset: Dataset) -> dict[str, Any]:
        """Return the entries of `run.json` that `find_changes` reads."""
        return {
            "data": str(self.data),
            "split": self.split,
            "clips": {name: _describe_clip(sample) for name, sample in dataset.inputs.items()},
            "weights": self.weight_digests,
            "auto_epochs": [name for name, stream in self.config.streams.items() if stream.train.epochs == AUTO],
        }


@dataclass
class Changes:
    """The differences between a run's inputs and the current ones, each as a line of text."""

    edits: list[str]  # made on purpose
    unreadable: list[str]  # videos that have vanished or broken, which may be temporary

    def list_lines(self) -> list[str]:
        """Return all differences."""
        return self.edits + self.unreadable


def find_changes(run: RunDirectory, request: RunRequest, dataset: Dataset) -> Changes:
    """Return how `request`, whose data is `dataset`, differs from `run` in more than a larger `train.epochs`.

    An unfinished run tolerates a few videos that have become unreadable, or readable again. A finished one tolerates
    those that its summary lists as skipped.
    """
    record = run.read_record()
    changes = find_data_changes(run, dataset, request.data)
    if not run.is_finished and len(changes.unreadable) <= max(1, len(_get_stored_clips(record)) // 20):
        changes.unreadable = [] if str(request.data) == record["data"] else changes.unreadable
    for source, digest in request.weight_digests.items():
        if record.get("weights", {}).get(source, digest) != digest:
            changes.edits.append(f"the weights in {source} have changed")
    for name, stored in run.read_config().streams.items():
        if (stream := request.config.streams.get(name)) and (run.is_finished or run.get_checkpoint_path(name).exists()):
            if stream.train.epochs == AUTO:
                is_changed = name not in record.get("auto_epochs", [name])
            else:
                is_changed = stream.train.epoch_count > stored.train.epoch_count and not request.may_extend
            if is_changed:
                changes.edits.append(f"{name}.train.epochs was {stored.train.epochs}, and is now {stream.train.epochs}")
    return changes


def find_data_changes(run: RunDirectory, dataset: Dataset, data: Path) -> Changes:
    """Return how the `inputs` of `dataset`, which was read from `data`, differ from those of `run`."""
    record, root = run.read_record(), get_dataset_root(data)
    stored_clips, clips, is_legacy = _get_stored_clips(record), dataset.inputs, "clips" not in record
    missing_names = [name for name in stored_clips if name not in clips]
    added_names = [name for name in clips if name not in stored_clips]
    if is_legacy:  # it lists no repeated or unused clips, and its gaps between clips were computed differently
        unused_split = None if run.read_config().data.holdout else "val"
        missing_names = [name for name in missing_names if stored_clips[name][0] != BACKGROUND]
        added_names = [
            name
            for name in added_names
            if "\0" not in name and clips[name].split != unused_split and clips[name].class_name != BACKGROUND
        ]
    if added_names and not run.is_finished:
        skipped_names = {Path(problem.path).name for problem in run.read_dataset().skipped}
        added_names = [name for name in added_names if clips[name].path.name not in skipped_names]
    changes = Changes([f"{name} is new" for name in added_names], [])
    # One clip more or fewer can rename the group of others.
    has_same_names = stored_clips.keys() == clips.keys()
    for name in (name for name in stored_clips if name in clips):
        if is_legacy:
            differences = _compare_legacy_clip(stored_clips[name], clips[name])
        else:
            differences = _compare_clip(stored_clips[name], clips[name], has_same_names)
        changes.edits += [f"{name}: {difference}" for difference in differences]
    skipped_paths = {problem.path for problem in dataset.skipped}
    reported = run.read_summary()["skipped"] if missing_names and run.is_finished else []
    reported_paths = {problem["path"] for problem in reported}
    for name in missing_names:
        path = root / _NAME_SUFFIX.sub("", name, count=1)
        if path.exists() and str(path) not in skipped_paths:
            changes.edits.append(f"{name} is no longer listed")
        elif str(path) not in reported_paths:
            changes.unreadable.append(f"{name} is missing or unreadable")
    return changes


def restore_dataset(run: RunDirectory, dataset: Dataset) -> Dataset:
    """Return the splits that `run` stored, with the current paths and metadata from the `inputs` of `dataset`."""
    stored_dataset, record = run.read_dataset(), run.read_record()
    stored_clips, data = _get_stored_clips(record), Path(record["data"])

    def restore_sample(sample: Sample) -> Sample:
        names = (get_clip_name(sample, root) for root in (data, data.parent))  # `data` may have moved
        current = dataset.inputs.get(next((name for name in names if name in stored_clips), ""), sample)
        return replace(current, label=sample.label, group=sample.group, split=sample.split)

    splits: dict[str, Any] = {split: list(map(restore_sample, getattr(stored_dataset, split))) for split in SPLITS}
    return replace(stored_dataset, **splits, warnings=dataset.warnings, inputs=dataset.inputs)


def format_differences(differences: list[str], max_count: int = 10) -> str:
    """Return the first `max_count` of `differences`, each indented on a new line."""
    remainder = [f"and {len(differences) - max_count} more"] if len(differences) > max_count else []
    return "".join(f"\n  {escape_text(line)}" for line in [*differences[:max_count], *remainder])


def _get_stored_clips(record: dict[str, Any]) -> dict[str, list[Any]]:
    """0.3.0 stored `videos`: the class, the list in training and the file size of each clip."""
    return record["clips"] if "clips" in record else record["videos"]


def _describe_clip(sample: Sample) -> list[str]:
    assert sample.metadata
    return [sample.class_name, sample.split, "" if sample.group[0] == "~" else sample.group, sample.metadata.digest]


def _compare_clip(stored: list[str], sample: Sample, compare_groups: bool) -> Iterator[str]:
    for field, stored_value, value in zip(("class", "split", "group", ""), stored, _describe_clip(sample), strict=True):
        if stored_value != value and (compare_groups or field != "group"):
            yield f"its {field} was {stored_value!r}, and is now {value!r}" if field else "its frames have changed"


def _compare_legacy_clip(stored: list[Any], sample: Sample) -> Iterator[str]:
    class_name, split, size = stored
    if class_name != sample.class_name:
        yield f"its class was {class_name!r}, and is now {sample.class_name!r}"
    if (sample.split, split) in (("test", "train"), ("test", "val"), ("val", "train")):
        yield f"its split was {split!r}, and is now {sample.split!r}"
    if sample.path.is_file() and size != sample.path.stat().st_size:
        yield f"its size in bytes was {size}, and is now {sample.path.stat().st_size}"


def _hash_weights(path: Path) -> str:
    paths = [path]
    if path.is_dir():
        paths = [path / MODEL_FILE] if RunDirectory(path).has_record() else sorted(path.glob("[!.]*"))
    digest = hashlib.sha256()
    for file_path in filter(Path.is_file, paths):
        with file_path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
