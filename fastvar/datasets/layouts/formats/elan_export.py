"""ELAN's tab-delimited text: a row for each annotation, with a column for each tier or else without a header."""

import re
from dataclasses import replace
from pathlib import Path

from fastvar.config.conversion import AUTO
from fastvar.datasets.layouts.annotations import Annotations, read_prefix, read_xml
from fastvar.datasets.layouts.columns import Table, get_cell, normalize_header
from fastvar.datasets.layouts.csv_parser import preview_table, read_table
from fastvar.datasets.layouts.directory_tree import is_video
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.formats.csv_table import parse_split_cell
from fastvar.datasets.layouts.formats.elan import find_video, select_tiers
from fastvar.datasets.layouts.intervals import find_interval_columns, parse_interval
from fastvar.utils.errors import UserError

_TIME_HEADER = re.compile(r"(begintime|endtime|duration)(hhmmssms|ssmsec|msec|pal|ntsc|pal50).*")
_CLOCK = re.compile(r"\d\d:\d\d:\d\d\.\d{3}")


def can_read(path: Path) -> bool:
    """Return whether `path` has ELAN's time headers, or rows of a tier, two or three clock times and a value."""
    if not re.search(rf"(?i)begin.time|{_CLOCK.pattern}", read_prefix(path)):  # much faster, among many sidecar files
        return False
    if _has_header(preview_table(path)):
        return True
    rows = [cells for _, cells in preview_table(path, has_header=False).rows if not cells[0].startswith("#")][:5]
    return bool(rows) and all(len(_find_clock_cells(cells)) > 1 and not any(map(is_video, cells[:2])) for cells in rows)


def _has_header(table: Table) -> bool:
    return any(_TIME_HEADER.fullmatch(normalize_header(name)) for name in table.header)


def _find_clock_cells(cells: list[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if _CLOCK.fullmatch(cell)]


def read_annotations(file: LabelFile) -> Annotations:
    """Read the selected tiers. The video is that of the `File` column, or else the one with the export's name."""
    columns = file.config.columns
    has_header = _has_header(preview_table(file.path))
    table = read_table(file.path, columns, has_header)
    table = table if has_header else _pivot_tiers(table)
    path_index = table.find_header("File Path", "File") if columns.path == AUTO else table.find_column("path", columns)
    split_index, group_index = table.find_column("split", columns), table.find_column("group", columns)
    tier_indices = {
        name: index
        for index, name in enumerate(table.header)
        if index not in (path_index, table.find_header("File"), split_index, group_index)
        and not _TIME_HEADER.fullmatch(normalize_header(name))
        and table.get_values(index)
    }
    label_indices = [tier_indices[name] for name in select_tiers(list(tier_indices), file)]
    if not (pairs := find_interval_columns(table, file.config)):
        raise table.create_error("export the begin and end times as hh:mm:ss.ms, ss.msec or msec")
    videos = {name: _find_video(name, file) for name in {get_cell(cells, path_index) for _, cells in table.rows}}
    annotations = Annotations("ELAN export", [])
    for origin, cells in table.rows:
        video, origin_seconds = videos[get_cell(cells, path_index)]
        seconds, frames = parse_interval(cells, pairs, origin, table.has_decimal_comma)
        if not (seconds or frames):
            raise UserError(f"{origin}: the annotation has no times")
        seconds = seconds and (seconds[0] + origin_seconds, seconds[1] + origin_seconds)
        split, group = parse_split_cell(get_cell(cells, split_index), origin), get_cell(cells, group_index).casefold()
        annotations.samples += [
            file.create_sample(video, origin, split, class_name=label, group=group, seconds=seconds, frames=frames)
            for label in dict.fromkeys(get_cell(cells, index) for index in label_indices)
            if label
        ]
    return annotations


def _pivot_tiers(table: Table) -> Table:
    """Convert rows of tier, participant, times, value and file to a table with a column for each tier."""
    rows = [(origin, cells) for origin, cells in table.rows if not cells[0].startswith("#")]
    tiers = list(dict.fromkeys(cells[0] for _, cells in rows))
    start, end, *durations = _find_clock_cells(rows[0][1])
    value_index = (durations or [end])[-1] + end - start  # each time is repeated in every format that was selected
    header = ["Begin Time - hh:mm:ss.ms", "End Time - hh:mm:ss.ms", "Participant", "File", *tiers]
    pivoted = replace(table, header=header, rows=[])
    for origin, cells in rows:
        value, name = [*cells[value_index:], "", ""][:2]
        values = [value if tier == cells[0] else "" for tier in tiers]
        pivoted.rows.append((origin, [cells[start], cells[end], cells[1] if start > 1 else "", name, *values]))
    return pivoted


def _find_video(listed_path: str, file: LabelFile) -> tuple[str, float]:
    """Return the video for a `File` cell, which names an annotation file, and its time at the annotations' 0."""
    if not listed_path.lower().endswith(".eaf"):
        return listed_path or file.path.stem, 0.0
    name = listed_path.replace("\\", "/").rpartition("/")[2]
    if (source := file.directory / name).is_file():
        return find_video(read_xml(source), replace(file, path=source))
    return listed_path[: -len(".eaf")], 0.0


FORMAT = LabelFormat(can_read, read_annotations, is_partial=True, is_tool_export=True)
