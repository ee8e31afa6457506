"""Label Studio's JSON, JSON-MIN, CSV and TSV exports of video tasks."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from fastvar.config.conversion import AUTO
from fastvar.datasets.layouts.annotations import Annotations, create_multi_label_error, parse_json, read_prefix
from fastvar.datasets.layouts.columns import Table, get_cell, normalize_header
from fastvar.datasets.layouts.csv_parser import preview_table, read_table
from fastvar.datasets.layouts.directory_tree import is_video
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.formats.csv_table import parse_split_cell
from fastvar.datasets.layouts.formats.json_records import Record, create_table, read_records
from fastvar.datasets.layouts.intervals import OPEN_STOP_FRAME, Interval
from fastvar.structures.samples import Problem
from fastvar.utils.errors import UserError

_EXPORT_COLUMNS = {"id", "annotator", "annotationid", "createdat", "updatedat", "leadtime", "agreement", "history"}
_LABEL_KEYS = ("timelinelabels", "labels", "choices")


class _Task(NamedTuple):
    origin: str
    cells: list[str]  # its row in the table of the tasks' data
    results: dict[str, list[dict[str, Any]]]  # the values of its annotation, by the name of the control tag


def can_read(path: Path) -> bool:
    """Return whether `path` has the keys or columns of an export."""
    if path.suffix.lower() != ".json":
        return {"annotationid", "leadtime"} <= set(map(normalize_header, preview_table(path).header))
    text = read_prefix(path).lstrip()
    return text.startswith("[") and bool(
        re.search(r'"annotation_id"|"annotations"\s*:\s*\[(\s*\]|.*"result")', text, re.S)
    )


def read_annotations(file: LabelFile) -> Annotations:
    """Read the choices for whole videos, or the labeled intervals, of one control tag."""
    columns, annotations = file.config.columns, Annotations("Label Studio export", [])
    records = read_records(file.path) if file.path.suffix.lower() == ".json" else None
    if records and "annotations" in records[0][1]:
        table, tasks = _parse_tasks(file.path, records, annotations.warnings)
    else:
        flat_table = read_table(file.path, columns) if records is None else create_table(file.path, records)
        table, tasks = _parse_rows(flat_table, file, annotations.warnings)
    path_index = _find_video_column(table, file)
    split_index, group_index = table.find_column("split", columns), table.find_column("group", columns)
    control = _select_control(tasks, file)
    original_names = {_sanitize_name(parts[-1]): parts[-1] for parts in file.resolver.tree.videos}
    for origin, cells, results in tasks:
        listed_path = _get_local_path(cells[path_index], original_names)
        split, group = parse_split_cell(get_cell(cells, split_index), origin), get_cell(cells, group_index).casefold()
        clips = [clip for value in results.get(control, []) for clip in _iterate_clips(value, origin)]
        annotations.samples += [
            file.create_sample(
                listed_path, origin, split, class_name=label, group=group, seconds=seconds, frames=frames
            )
            for label, (seconds, frames) in clips or [("", (None, None))]
        ]
    if not file.config.label_fps and any(sample.frames for sample in annotations.samples):
        annotations.layout += " (if its frameRate, 24 by default, was not the videos' own, set data.label_fps)"
    return annotations


def _parse_tasks(path: Path, records: list[Record], warnings: list[Problem]) -> tuple[Table, list[_Task]]:
    """Parse the full JSON export. A task's annotation is its ground truth, or else its latest."""
    table, tasks = create_table(path, [(origin, record["data"]) for origin, record in records]), []
    for (origin, record), (_, cells) in zip(records, table.rows, strict=True):
        submitted = [annotation for annotation in record["annotations"] if not annotation.get("was_cancelled")]
        candidates = [annotation for annotation in submitted if annotation.get("ground_truth")] or submitted
        if len(candidates) > 1:
            warnings.append(_create_annotator_warning(origin))
        latest: dict[str, Any] = max(
            candidates, key=lambda annotation: int(annotation.get("id", 0)), default={"result": []}
        )
        results = defaultdict(list)
        for result in latest["result"]:
            if _get_labels(result.get("value", {})):
                results[result.get("from_name", result["type"])].append(result["value"])
        tasks.append(_Task(origin, cells, results))
    return table, tasks


def _parse_rows(table: Table, file: LabelFile, warnings: list[Problem]) -> tuple[Table, list[_Task]]:
    """Parse an export with a row for each annotation, in which a cell is a choice or a list of results as JSON."""
    columns = file.config.columns
    used = {_find_video_column(table, file), table.find_column("split", columns), table.find_column("group", columns)}
    controls = {
        name: index
        for index, name in enumerate(table.header)
        if name and index not in used and normalize_header(name) not in _EXPORT_COLUMNS
    }
    task_index, annotation_index = table.find_header("id"), table.find_header("annotation_id")
    tasks: dict[str, _Task] = {}
    for origin, cells in sorted(table.rows, key=lambda row: float(get_cell(row[1], annotation_index) or 0)):
        if (key := get_cell(cells, task_index) or origin) in tasks:
            warnings.append(_create_annotator_warning(origin))
        results = {name: _parse_cell(get_cell(cells, index), origin) for name, index in controls.items()}
        tasks[key] = _Task(origin, cells, {name: values for name, values in results.items() if values})
    row_indices = {origin: index for index, (origin, _) in enumerate(table.rows)}
    return table, sorted(tasks.values(), key=lambda task: row_indices[task.origin])


def _parse_cell(cell: str, origin: str) -> list[dict[str, Any]]:
    content = parse_json(cell, origin) if cell.startswith(("[", "{")) else cell
    values = [
        v if isinstance(v, dict) else {"choices": [v]}
        for v in (content if isinstance(content, list) else [content])
        if v
    ]
    return [value for value in values if _get_labels(value)]


def _create_annotator_warning(origin: str) -> Problem:
    return Problem(origin, "the task has several annotations; the latest is used")


def _get_labels(value: dict[str, Any]) -> list[str]:
    return next((value[key] for key in _LABEL_KEYS if value.get(key)), [])


def _find_video_column(table: Table, file: LabelFile) -> int:
    index = None
    if file.config.columns.path == AUTO and table.rows:
        paths = (_get_local_path(cell, {}) for cell in table.rows[0][1])
        index = next((index for index, path in enumerate(paths) if is_video(path)), None)
    if index is None and (index := table.find_column("path", file.config.columns)) is None:
        raise table.create_error("found no video in the tasks' data. Set data.columns.path")
    return index


def _select_control(tasks: list[_Task], file: LabelFile) -> str:
    """Return the control tag that `data.columns.label` names, or else the only one, or the only one with intervals."""
    names = list(dict.fromkeys(name for task in tasks for name in task.results))
    if (setting := file.config.columns.label) != AUTO:
        candidates = [name for name in names if normalize_header(name) == normalize_header(setting)]
    else:
        timed = {name for task in tasks for name, values in task.results.items() if values[0].keys() - {"choices"}}
        usual = [name for name in names if normalize_header(name) in ("choice", "label", "action", "class")]
        candidates = list(timed) or usual or names
    if len(candidates) != 1:
        raise UserError(
            f"{file.path}: set data.columns.label to the control tag with the classes, one of {', '.join(names)}"
            if names
            else f"{file.path} has no results of Choices, Labels or TimelineLabels"
        )
    return candidates[0]


def _iterate_clips(value: dict[str, Any], origin: str) -> Iterator[tuple[str, Interval]]:
    if len(labels := _get_labels(value)) > 1:
        raise create_multi_label_error(origin, labels)
    label = str(labels[0])
    if "ranges" in value:  # frames from 1, with both ends
        for bounds in value["ranges"]:
            first, last = sorted((int(bounds["start"]), int(bounds["end"])))
            yield label, (None, (max(first - 1, 0), max(last, 1)))
    elif "sequence" in value:  # a tracked box, which is shown from each enabled key frame to the next
        start = None
        for key_frame in sorted(value["sequence"], key=lambda key_frame: key_frame["frame"]):
            start = max(int(key_frame["frame"]) - 1, 0) if start is None else start
            if not key_frame["enabled"]:
                yield label, (None, (start, max(int(key_frame["frame"]), 1)))
                start = None
        if start is not None:
            yield label, (None, (start, OPEN_STOP_FRAME))
    else:
        yield label, ((float(value["start"]), float(value["end"])) if "start" in value else None, None)


def _get_local_path(url: str, original_names: dict[str, str]) -> str:
    """Return the path in `url`. An upload has a random prefix and a sanitized name, a key of `original_names`."""
    if "://" not in url and not url.startswith("/data/"):
        return url
    parts = urlsplit(url)
    if local_paths := parse_qs(parts.query).get("d"):
        return local_paths[0]
    path = unquote(parts.path)
    if "upload/" not in path:
        return path
    name = path.rpartition("/")[2]
    return original_names.get(name) or original_names.get(name := re.sub(r"^[0-9a-f]{8}-", "", name), name)


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


FORMAT = LabelFormat(can_read, read_annotations, is_tool_export=True)
