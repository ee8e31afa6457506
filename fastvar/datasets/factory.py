"""Loading and serialization of data sets."""

import json
from collections import Counter
from dataclasses import asdict, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from fastvar.config.data import DataConfig
from fastvar.datasets.background import find_background_class
from fastvar.datasets.groups import match_group_pattern
from fastvar.datasets.layouts.annotations import Annotations
from fastvar.datasets.layouts.detection import read_layout
from fastvar.datasets.layouts.labels import get_label_indices
from fastvar.datasets.splits import assign_splits, filter_unlabeled, validate_trainable, validate_usable
from fastvar.datasets.validation import DatasetScan, scan_samples
from fastvar.structures.samples import (
    DEFAULT_FPS,
    DEFAULT_SPLIT_NUMBER,
    SPLITS,
    ClipMetadata,
    Dataset,
    Problem,
    Sample,
    get_clip_name,
    parse_sample,
)
from fastvar.utils.console import escape_text, print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.ranks import get_rank

FORMAT_VERSION = 1
_MAX_LOGGED_PROBLEMS = 5
_PROBLEM_KEYS = ("skipped", "warnings", "leaked")
_get_metadata_values = attrgetter(*(field.name for field in fields(ClipMetadata)))


def inspect_dataset(
    path: str | Path, config: DataConfig | None = None, split: int = DEFAULT_SPLIT_NUMBER
) -> DatasetScan:
    """Index and split a data set, even one that cannot be trained on.

    Args:
        path: A data set directory or an annotation file.
        config: The split options. The default is `DataConfig()`.
        split: The number of an official split. It also seeds generated splits, which a run's seed does not, so that
            runs are compared on the same videos.
    """
    config = config or DataConfig()
    return assign_splits(_scan_dataset(path, config, split), path, config, seed=str(split))


def open_dataset(
    path: str | Path,
    config: DataConfig | None = None,
    split: int = DEFAULT_SPLIT_NUMBER,
    previous: Dataset | None = None,
) -> Dataset:
    """Return a data set for training; only its `val` may be empty.

    A drawn test list continues that of `previous`, an earlier version. The other arguments are `inspect_dataset`'s.
    """
    config = config or DataConfig()
    annotated_scan = _scan_dataset(path, config, split)
    scan = assign_splits(annotated_scan, path, config, str(split), previous)
    validate_trainable(scan, path)
    _log_problems(scan)
    train, val, test = ([sample for sample in scan.samples if sample.split == name] for name in SPLITS)
    inputs = _name_inputs(annotated_scan, Path(path), config)
    return Dataset(
        scan.classes, train, val, test, scan.skipped, scan.warnings, scan.description, list(scan.leaked), inputs
    )


def read_inputs(path: Path, config: DataConfig, split: int) -> Dataset:
    """Return a data set that has only its `inputs` and `skipped`. The arguments are those of `inspect_dataset`."""
    scan = _scan_dataset(path, config, split)
    return Dataset(scan.classes, [], [], [], scan.skipped, inputs=_name_inputs(scan, path, config))


def get_dataset_root(path: Path) -> Path:
    """Return the directory that the clip names of the data set `path` are relative to."""
    return path if path.is_dir() else path.parent


def _scan_dataset(path: str | Path, config: DataConfig, split: int) -> DatasetScan:
    annotations = read_layout(path, split, config)
    if config.partition == "given":
        _validate_split_number(annotations, path, split)
    pattern, paths = config.group_pattern, [sample.path for sample in annotations.samples]
    if pattern and paths and not any(match_group_pattern(pattern, video_path) for video_path in paths):
        raise UserError(f"data.group_pattern={pattern} matches none of the videos of {path}, such as {paths[0].name}")
    scan = scan_samples(annotations, config.background is True, pattern, config.fps)
    if config.background is not False and not find_background_class(scan.classes, config.background):
        if config.background is True:
            raise UserError("data.background needs a table whose start and end columns leave gaps in the recordings")
        raise UserError(
            f"data.background={config.background} is not a class of {path}. Its classes are "
            f"{_format_names(scan.classes)}; data.background=true makes a new one from the gaps between clips"
        )
    return scan


def _name_inputs(scan: DatasetScan, path: Path, config: DataConfig) -> dict[str, Sample]:
    """A clip that is listed several times has its name followed by NUL and a number, but for the last."""
    root, inputs, counts = get_dataset_root(path), {}, Counter[str]()
    for sample in reversed([sample for sample in scan.samples if sample.class_name]):
        name = get_clip_name(sample, root)
        key = f"{name}\0{counts[name]}" if counts[name] else name
        inputs[key] = sample if config.partition == "given" else replace(sample, split="")
        counts[name] += 1
    return dict(reversed(inputs.items()))


def open_test_dataset(
    path: str | Path,
    classes: list[str],
    *,
    split: int = DEFAULT_SPLIT_NUMBER,
    background: bool = False,
    config: DataConfig | None = None,
) -> Dataset:
    """Return a data set whose `test` is the annotated test split of `path`, or else its val split, or else all of it.

    Args:
        path: A data set directory or an annotation file.
        classes: The model's class names, which the labels index.
        split: The number of an official split.
        background: Whether the gaps between annotated intervals become samples.
        config: How label files and frame directories are read. The default is `DataConfig()`.
    """
    annotations = read_layout(path, split, config, with_siblings=False)
    _validate_split_number(annotations, path, split)
    labeled_splits = {sample.split for sample in annotations.samples if sample.class_name}
    if split_name := next((name for name in ("test", "val") if name in labeled_splits), None):
        annotations.layout += f"; its {split_name} split"
        # Gaps depend on all rows of a recording, in any split.
        paths = {sample.path for sample in annotations.samples if sample.split == split_name}
        annotations.samples = [sample for sample in annotations.samples if sample.path in paths]
    has_intervals = any(sample.seconds or sample.frames for sample in annotations.samples)
    config = config or DataConfig()
    scan = scan_samples(annotations, background and has_intervals, config.group_pattern, config.fps)
    inputs = _name_inputs(scan, Path(path), config)
    scan = replace(scan, samples=[sample for sample in scan.samples if split_name in (None, sample.split)])
    validate_usable(scan, path)
    scan = filter_unlabeled(scan, path)
    test = [sample for sample in scan.samples if sample.class_name]
    dataset = relabel_test_split(
        Dataset([], [], [], test, scan.skipped, scan.warnings, scan.description, inputs=inputs), classes, path
    )
    _log_problems(scan)
    return dataset


def relabel_test_split(dataset: Dataset, classes: list[str], path: str | Path) -> Dataset:
    """Return only the test split of `dataset`, from `path`, with labels that index a model's `classes` by name."""
    labels = get_label_indices({sample.class_name for sample in dataset.test}, classes)
    if unknown := sorted(name for name, label in labels.items() if label < 0):
        raise UserError(
            f"{path} has classes that the model does not know: {_format_names(unknown)}. "
            f"Rename or remove them; the model's are {_format_names(classes)}"
        )
    test = [replace(sample, label=labels[sample.class_name], split="test") for sample in dataset.test]
    return replace(dataset, classes=list(classes), train=[], val=[], test=test)


def serialize_dataset(dataset: Dataset) -> str:
    """Return `dataset` as JSON text."""
    record: dict[str, Any] = {"version": FORMAT_VERSION, "description": dataset.description, "classes": dataset.classes}
    for split in SPLITS:
        samples = getattr(dataset, split)
        record[f"{split}_fps"] = samples[0].fps if samples else DEFAULT_FPS
        record[split] = [[str(s.path), s.label, s.group, s.seconds, s.frames] for s in samples]
        record[f"{split}_metadata"] = [s.metadata and _get_metadata_values(s.metadata) for s in samples]
    for key in _PROBLEM_KEYS:
        record[key] = [asdict(problem) for problem in getattr(dataset, key)]
    return json.dumps(record)


def deserialize_dataset(text: str) -> Dataset:
    """Parse the `text` of `serialize_dataset`. The samples of a run stored by 0.3.0 have no metadata."""
    record = json.loads(text)
    if record["version"] > FORMAT_VERSION:
        raise UserError("this run's split was saved by a newer fastvar; upgrade to read it")
    train, val, test = (_parse_split(record, split) for split in SPLITS)
    skipped, warnings, leaked = ([Problem(**problem) for problem in record.get(key, [])] for key in _PROBLEM_KEYS)
    return Dataset(record["classes"], train, val, test, skipped, warnings, record["description"], leaked)


def _parse_split(record: dict[str, Any], split: str) -> list[Sample]:
    rows, classes = record[split], record["classes"]
    fps = record.get(f"{split}_fps", DEFAULT_FPS)
    return [
        parse_sample(*row, class_name=classes[row[1]], split=split, fps=fps, metadata=values and ClipMetadata(*values))
        for row, values in zip(rows, record.get(f"{split}_metadata", [None] * len(rows)), strict=True)
    ]


def _validate_split_number(annotations: Annotations, path: str | Path, split: int) -> None:
    if split < 1:
        raise UserError(f"--split {split}: splits are counted from 1")
    if (
        split != 1
        and not annotations.has_numbered_splits
        and any(s.split in ("val", "test") for s in annotations.samples)
    ):
        raise UserError(f"--split {split}: {path} comes with only one split")


def _format_names(names: list[str]) -> str:
    return escape_text(", ".join(names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _log_problems(scan: DatasetScan) -> None:
    if get_rank() == 0:
        for prefix, problems in (("skipped", scan.skipped), ("warning", scan.warnings)):
            for problem in problems[:_MAX_LOGGED_PROBLEMS]:
                print_notice(escape_text(f"{prefix}: {problem.path}: {problem.reason}"))
            if len(problems) > _MAX_LOGGED_PROBLEMS:
                print_notice(f"{prefix}: {len(problems) - _MAX_LOGGED_PROBLEMS} more; fastvar scan lists them all")
