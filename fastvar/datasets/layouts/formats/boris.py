"""BORIS's exports of aggregated events (a row for each bout) and of tabular events (rows for START and STOP)."""

import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from fastvar.config.conversion import AUTO
from fastvar.datasets.layouts.annotations import Annotations, read_prefix
from fastvar.datasets.layouts.columns import Table, get_cell, normalize_header
from fastvar.datasets.layouts.csv_parser import preview_table, read_table
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.formats.csv_table import parse_split_cell
from fastvar.datasets.layouts.intervals import parse_time
from fastvar.structures.samples import Problem
from fastvar.utils.errors import UserError

_MEDIA_HEADERS = ("Media file name", "Media file path", "Media file")
_TYPE_HEADERS = ("Behavior type", "Status")

_Event = tuple[str, list[str], float, float]  # its first row's origin and cells, and its start and end in seconds


def can_read(path: Path) -> bool:
    """Return whether `path` has the columns of an export."""
    if "behavior" not in read_prefix(path).lower():  # much faster, among many sidecar files
        return False
    table = preview_table(path)
    required = (("Behavior",), _MEDIA_HEADERS, ("Start (s)", "Time"), (*_TYPE_HEADERS, "Observation id"))
    return all(table.find_header(*names) is not None for names in required)


def read_annotations(file: LabelFile) -> Annotations:
    """Read the state events as clips. Point events have no length, so they only cause a warning."""
    columns = file.config.columns
    table, annotations = read_table(file.path, columns), Annotations("BORIS export", [])
    label_index, group_index = (
        table.find_header(header) if getattr(columns, name) == AUTO else table.find_column(name, columns)
        for name, header in (("label", "Behavior"), ("group", "Subject"))
    )
    split_index, point_count = table.find_column("split", columns), 0
    for origin, cells, start, end in _iterate_events(table):
        point_count += end == start
        label, split = get_cell(cells, label_index), parse_split_cell(get_cell(cells, split_index), origin)
        group = get_cell(cells, group_index).casefold().replace("no focal subject", "")
        for video, video_start, video_end in _list_videos(table, cells, origin):
            if (first := max(start, video_start)) < (last := min(end, video_end)):
                seconds = (round(first - video_start, 6), round(last - video_start, 6))
                annotations.samples.append(
                    file.create_sample(video, origin, split, class_name=label, group=group, seconds=seconds)
                )
    if point_count:
        annotations.warnings.append(
            Problem(str(file.path), f"ignored {point_count} point events, which have no length")
        )
    return annotations


def _iterate_events(table: Table) -> Iterator[_Event]:
    type_index, time_index = table.find_header(*_TYPE_HEADERS), table.find_header("Start (s)", "Time")
    stop_index = table.find_header("Stop (s)")
    key_indices = [
        index
        for index, name in enumerate(map(normalize_header, table.header))
        if re.fullmatch(r"observationid|subject|behavior|modifier\d*", name)
    ]
    started: dict[tuple[str, ...], _Event] = {}
    for origin, cells in table.rows:
        event_type, key = get_cell(cells, type_index).upper(), tuple(cells[index] for index in key_indices)
        time = parse_time(get_cell(cells, time_index), origin, table.has_decimal_comma)
        if event_type == "START" and key not in started:
            started[key] = (origin, cells, time, time)
        elif event_type == "STOP" and key in started:
            yield *started.pop(key)[:3], time
        elif event_type in ("START", "STOP"):
            raise _create_unpaired_error(origin)
        elif event_type == "POINT":
            yield origin, cells, time, time
        elif (stop := parse_time(get_cell(cells, stop_index), origin, table.has_decimal_comma)) < time:
            raise UserError(f"{origin}: the event stops before it starts")
        else:
            yield origin, cells, time, stop
    if started:
        raise _create_unpaired_error(next(iter(started.values()))[0])


def _create_unpaired_error(origin: str) -> UserError:
    return UserError(f"{origin}: a state event is unpaired. Fix unpaired events in BORIS, and export again")


def _list_videos(table: Table, cells: list[str], origin: str) -> list[tuple[str, float, float]]:
    """Return the videos of the row's observation, each with its start and end on the observation's clock."""
    titles = {normalize_header(row[0]): row[1] for row in table.title_rows if len(row) > 1}
    offset_cell = get_cell(cells, table.find_header("Time offset (s)")) or titles.get("timeoffsets") or "0"
    offset = parse_time(offset_cell.lstrip("-"), origin, table.has_decimal_comma) * (-1 if "-" in offset_cell else 1)
    videos = _split_playlist(get_cell(cells, table.find_header("Source")))
    if len(videos) < 2:
        videos = _split_playlist(get_cell(cells, table.find_header(*_MEDIA_HEADERS)))
    if len(videos) == 1 and sum(row[:1] == ["Player #1"] for row in table.title_rows) < 2:
        return [(videos[0], offset, float("inf"))]
    lengths = _split_playlist(get_cell(cells, table.find_header("Media duration (s)")))
    if not videos or len(lengths) != len(videos):
        raise UserError(f"{origin}: expected media files and their durations. Export again with BORIS 8 or later")
    edges = list(accumulate((parse_time(length, origin, True) for length in lengths), initial=offset))
    return list(zip(videos, edges, edges[1:], strict=False))


def _split_playlist(cell: str) -> list[str]:
    """Return the items of the first player, in a cell such as `player #1:a.mp4;b.mp4|player #2:c.mp4`."""
    items = re.sub(r"(?i)^player #\d+:", "", re.split(r"(?i)\||(?<=.)player #", cell)[0]).split(";")
    return [item.strip() for item in items if item.strip()]


FORMAT = LabelFormat(can_read, read_annotations, is_partial=True, is_tool_export=True)
