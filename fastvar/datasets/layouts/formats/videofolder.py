"""Hugging Face's `videofolder`: a `metadata.csv` or `metadata.jsonl` with `file_name`, in any number of directories."""

import re
from dataclasses import replace
from pathlib import Path

from fastvar.config.conversion import AUTO
from fastvar.datasets.layouts.annotations import Annotations, is_shard_name, parse_split_name
from fastvar.datasets.layouts.columns import DEFAULT_COLUMNS, Table
from fastvar.datasets.layouts.csv_parser import preview_table, read_table
from fastvar.datasets.layouts.formats import json_records
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.formats.csv_table import convert_table, has_columns, may_hold_labels
from fastvar.datasets.layouts.path_resolution import MEDIA_DIRECTORIES
from fastvar.structures.samples import Sample


def can_read(path: Path) -> bool:
    """Return whether `path` is a metadata file, other than one that only describes videos in class directories."""
    if path.name.lower() not in ("metadata.csv", "metadata.jsonl"):
        return False
    table = json_records.preview_records(path) if path.suffix.lower() == ".jsonl" else preview_table(path)
    if (path_header := _find_path_header(table)) is None:
        return False
    directories = {Path(value).parent.name for value in table.get_values(table.header.index(path_header))}
    has_classes = not all(not name or name in MEDIA_DIRECTORIES or is_shard_name(name) for name in directories)
    return has_columns(table, DEFAULT_COLUMNS, "label") or may_hold_labels(table) or not has_classes


def _find_path_header(table: Table) -> str | None:
    headers = [name for name in table.header if name.lower().endswith("file_name")]
    return min(headers, key=lambda name: name.lower() not in ("file_name", "video_file_name"), default=None)


def read_annotations(file: LabelFile) -> Annotations:
    """Read a metadata file. A directory above a video, such as `train` or `test-00001`, names its split."""
    columns = file.config.columns
    if file.path.suffix.lower() == ".jsonl":
        table = json_records.create_table(file.path, json_records.read_records(file.path))
    else:
        table = read_table(file.path, columns)
    if columns.path == AUTO:
        columns = replace(columns, path=_find_path_header(table) or AUTO)
    samples = convert_table(table, replace(file, config=replace(file.config, columns=columns))).samples
    splits = [sample.split or _infer_split(sample, file.resolver.root) for sample in samples]
    if all(split or sample.error_message for sample, split in zip(samples, splits, strict=True)):
        samples = [replace(sample, split=split) for sample, split in zip(samples, splits, strict=True)]
    return Annotations("videofolder", samples)


def _infer_split(sample: Sample, root: Path) -> str:
    directories = sample.path.parts[len(root.parts) : -1] if sample.path.is_relative_to(root) else ()
    words = (word for name in directories if name != sample.class_name for word in re.split(r"[-._ \d]+", name))
    return next(filter(None, map(parse_split_name, words)), "")


FORMAT = LabelFormat(can_read, read_annotations, is_partial=True)
