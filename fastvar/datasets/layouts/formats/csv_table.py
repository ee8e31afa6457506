"""A table with a row for each clip: path and label, and optionally split, group, start and end."""

import re
from dataclasses import replace
from pathlib import Path

from fastvar.config.conversion import AUTO
from fastvar.config.data import ColumnsConfig
from fastvar.datasets.layouts.annotations import EVAL_SPLIT, Annotations, create_multi_label_error, parse_split_name
from fastvar.datasets.layouts.class_directories import read_class_directories
from fastvar.datasets.layouts.columns import (
    DEFAULT_COLUMNS,
    NONE,
    Table,
    count_known_headers,
    get_cell,
    normalize_header,
)
from fastvar.datasets.layouts.csv_parser import preview_table, read_table
from fastvar.datasets.layouts.directory_tree import is_video
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.intervals import (
    find_interval_columns,
    has_time_header,
    parse_interval,
    validate_seconds,
    validate_unused_columns,
)
from fastvar.datasets.layouts.kinetics import resolve_youtube_ids
from fastvar.structures.samples import Sample
from fastvar.utils.errors import UserError


def can_read(path: Path) -> bool:
    """Return whether `path` has a header with the usual names of a video and a label, or of a YouTube id."""
    table = preview_table(path)
    return table.find_header("youtube_id") is not None or has_columns(table, DEFAULT_COLUMNS, "path", "label")


def has_columns(table: Table, columns: ColumnsConfig, *field_names: str) -> bool:
    """Return whether `table` has a column for each of `field_names`, other than those that `columns` turns off."""
    # A repeated header is an error only when the table is read.
    unique = replace(
        table, header=[name if name not in table.header[:i] else "" for i, name in enumerate(table.header)]
    )
    try:
        return all(
            getattr(columns, name) == NONE or unique.find_column(name, columns) is not None for name in field_names
        )
    except UserError:
        return False


def get_video_cells(table: Table) -> list[str]:
    """Return the cells of the column of `table` that has video files or a usual header for them, if any."""
    for index, header in enumerate(table.header):
        values = table.get_values(index)
        is_path_header = not normalize_header(header).endswith(("id", "name")) and has_columns(
            replace(table, header=[header]), DEFAULT_COLUMNS, "path"
        )
        if values and (is_path_header or all(map(is_video, values))):
            return values
    return []


def may_hold_labels(table: Table) -> bool:
    """Return whether `table` has times or categories for its videos that their directories do not tell."""
    paths = get_video_cells(table)
    directories = {part.casefold() for path in paths for part in re.split(r"[/\\]", path)[:-1]}
    columns = [table.get_values(index) for index in range(len(table.header))]
    return len(set(paths)) < len(paths) or any(
        has_time_header(table, index) or (_is_categorical(values) and not set(map(str.casefold, values)) <= directories)
        for index, values in enumerate(columns)
    )


def _has_unknown_categories(table: Table) -> bool:
    unknown = [index for index, name in enumerate(table.header) if not count_known_headers([name], DEFAULT_COLUMNS)]
    return any(_is_categorical(table.get_values(index)) for index in unknown)


def _is_categorical(values: list[str]) -> bool:
    """Return whether `values` are repeated words, other than the names of splits."""
    words = {value for value in values if any(map(str.isalpha, value)) and not parse_split_name(value)}
    return len(words) > 1 and len(set(values)) < len(values)


def read_annotations(file: LabelFile) -> Annotations:
    """Read a file of delimited text."""
    return convert_table(read_table(file.path, file.config.columns), file)


def convert_table(table: Table, file: LabelFile) -> Annotations:
    """Return a sample for each row of `table`, the contents of `file`. Raise UserError if it is not understood."""
    if not table.rows:
        return Annotations("table", [])
    columns = file.config.columns
    path_index, label_index = _find_required_columns(table, file)
    split_index, group_index = table.find_column("split", columns), table.find_column("group", columns)
    pairs = find_interval_columns(table, file.config)
    is_kinetics = path_index == table.find_header("youtube_id")
    samples = []
    for origin, cells in table.rows:
        listed_path = cells[path_index]
        seconds, frames = parse_interval(cells, pairs, origin, table.has_decimal_comma)
        split = parse_split_cell(get_cell(cells, split_index), origin)
        label, group = get_cell(cells, label_index), get_cell(cells, group_index).casefold()
        samples.append(
            Sample(Path(listed_path), seconds=seconds, class_name=label, split=split, origin=origin)
            if is_kinetics and listed_path
            else file.create_sample(
                listed_path, origin, split, class_name=label, group=group, seconds=seconds, frames=frames
            )
        )
    _validate_single_labels(samples)
    if is_kinetics:
        return Annotations("Kinetics list", resolve_youtube_ids(samples, file.resolver, file.split))
    if any(not pair.unit for pair in pairs):
        validate_seconds(table, samples, file.config.fps)
    if columns.start != NONE and not any(sample.seconds or sample.frames for sample in samples):
        used = (path_index, label_index, split_index, group_index)
        validate_unused_columns(table, [index for index in range(len(table.header)) if index not in used], samples)
    return Annotations("table", _label_by_directory(samples, file) if columns.label == NONE else samples)


def _find_required_columns(table: Table, file: LabelFile) -> tuple[int, int | None]:
    """Return the indices of the path and label columns. A test list may have no labels."""
    columns = file.config.columns
    path_index = table.find_column("path", columns)
    is_unlabeled = file.split in ("test", EVAL_SPLIT) and not has_columns(table, columns, "label")
    if path_index is not None and is_unlabeled and not _has_unknown_categories(table):
        return path_index, None
    label_index = table.find_column("label", columns)
    is_label_missing = label_index is None and columns.label != NONE
    if path_index is None or is_label_missing:
        missing = ["path"] * (path_index is None) + ["label"] * is_label_missing
        settings = " and ".join(f"data.columns.{name}" for name in missing)
        alternative = "; data.columns.label=none takes the classes from the directories" * is_label_missing
        raise table.create_error(
            f"found no {' or '.join(missing)} column. Set {settings} to a header or a column number{alternative}"
        )
    numbered = [name for name in table.header if re.fullmatch(r"label\d*|class\d+", normalize_header(name))]
    if columns.label == AUTO and len(numbered) > 1:
        raise create_multi_label_error(
            str(table.path), f"columns {', '.join(numbered)}; data.columns.label selects one"
        )
    return path_index, label_index


def parse_split_cell(cell: str, origin: str) -> str:
    """Return the split that `cell`, at `origin`, names, or "" if it is empty."""
    if cell and not parse_split_name(cell):
        raise UserError(f"{origin}: the split is {cell!r}; use train, val or test, or set data.columns.split=none")
    return parse_split_name(cell)


def _label_by_directory(samples: list[Sample], file: LabelFile) -> list[Sample]:
    by_path = {sample.path: sample for sample in read_class_directories(file.resolver.tree).samples}
    return [
        replace(s, class_name=located.class_name, split=s.split or located.split, group=s.group or located.group)
        if (located := by_path.get(s.path))
        else s
        for s in samples
    ]


def _validate_single_labels(samples: list[Sample]) -> None:
    """Class names may contain commas and spaces, which separate labels only beside a known label or in numbers."""
    origins = {sample.class_name: sample.origin for sample in reversed(samples)}
    for label, origin in reversed(origins.items()):
        parts = [part.strip() for part in label.split(",")]
        has_known_part = len(parts) > 1 and any(part in origins for part in parts)
        if has_known_part or re.search(r"\S\s*[;|]\s*\S|^\[.*,.*\]$|^\d+([ ,]+\d+)+$", label):
            raise create_multi_label_error(origin, label)


FORMAT = LabelFormat(can_read, read_annotations)
