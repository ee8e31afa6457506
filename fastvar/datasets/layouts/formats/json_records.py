"""A table as JSON: an array of objects, or an object on each line. mmaction2's JSON lists are such arrays."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastvar.datasets.layouts.annotations import (
    Annotations,
    has_list_name,
    parse_json,
    read_lines,
    read_prefix,
    read_text,
)
from fastvar.datasets.layouts.columns import DEFAULT_COLUMNS, Table
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.formats.csv_table import convert_table, has_columns
from fastvar.utils.errors import UserError

JSON_SUFFIXES = (".json", ".jsonl")

Record = tuple[str, dict[str, Any]]  # an object's origin, and the object


def can_read(path: Path) -> bool:
    """Return whether `path` has the name of a list, and the usual keys of a video and a label."""
    return has_list_name(path) and has_columns(preview_records(path), DEFAULT_COLUMNS, "path", "label")


def preview_records(path: Path) -> Table:
    """Return the first complete records of `path` as a table, for format detection. Other files have none."""
    text = read_prefix(path).lstrip() if path.suffix.lower() in JSON_SUFFIXES else ""
    records: list[Record] = []
    if text.startswith("[") or path.suffix.lower() == ".jsonl":
        with suppress(json.JSONDecodeError):
            while (text := text.lstrip("[, \t\r\n")).startswith("{"):
                record, end = json.JSONDecoder().raw_decode(text)
                records.append(("", record))
                text = text[end:]
    return create_table(path, records)


def read_records(path: Path) -> list[Record]:
    """Return the objects in the JSON array or JSON Lines file `path`."""
    if path.suffix.lower() == ".jsonl":
        records = [(origin, parse_json(line, origin)) for origin, line in read_lines(path)]
    elif isinstance(content := parse_json(read_text(path), str(path)), list):
        records = [(f"{path}, record {number}", record) for number, record in enumerate(content, start=1)]
    else:
        records = [(str(path), None)]
    for origin, record in records:
        if not isinstance(record, dict):
            raise UserError(f'{origin}: expected a list of records such as {{"path": "a.mp4", "label": "walk"}}')
    return records


def create_table(path: Path, records: list[Record]) -> Table:
    """Return `records`, read from `path`, with a column for each key."""
    header = list(dict.fromkeys(key for _, record in records for key in record))
    return Table(
        path, header, [(origin, [_format_cell(record.get(key)) for key in header]) for origin, record in records]
    )


def _format_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 1:
        return _format_cell(value[0] if value else None)
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_annotations(file: LabelFile) -> Annotations:
    """Read each record as the row of a table."""
    return convert_table(create_table(file.path, read_records(file.path)), file)


FORMAT = LabelFormat(can_read, read_annotations)
