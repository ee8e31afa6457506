"""The choice of a label file's format."""

from pathlib import Path

from fastvar.config.conversion import AUTO
from fastvar.config.data import ColumnsConfig
from fastvar.datasets.layouts.columns import DEFAULT_COLUMNS, NONE, count_known_headers, has_column_numbers
from fastvar.datasets.layouts.csv_parser import preview_table
from fastvar.datasets.layouts.formats import (
    activitynet,
    boris,
    csv_table,
    cvat,
    elan,
    elan_export,
    jester,
    json_records,
    label_studio,
    mmaction,
    ssv2,
    videofolder,
)
from fastvar.datasets.layouts.formats.base import LabelFormat
from fastvar.utils.errors import UserError

# In order of precedence.
_SPECIFIC_FORMATS = [
    module.FORMAT for module in (elan, cvat, label_studio, boris, elan_export, videofolder, activitynet, ssv2)
]
_GENERAL_FORMATS = [module.FORMAT for module in (csv_table, json_records, jester, mmaction)]
FORMATS = _SPECIFIC_FORMATS + _GENERAL_FORMATS


def detect_format(path: Path, columns: ColumnsConfig) -> LabelFormat | None:
    """Return the format of `path` if it evidently holds labels, in the usual columns or in those of `columns`."""
    if specific_format := next((entry for entry in _SPECIFIC_FORMATS if entry.can_read(path)), None):
        return specific_format
    if columns.path == columns.label == AUTO and not has_column_numbers(columns):
        return next((entry for entry in _GENERAL_FORMATS if entry.can_read(path)), None)
    is_json = path.suffix.lower() in json_records.JSON_SUFFIXES
    table = json_records.preview_records(path) if is_json else preview_table(path, columns)
    if has_column_numbers(columns) and not (len(table.rows) > 1 and len(table.header) > 1):
        return None
    if not csv_table.has_columns(table, columns, "path", "label") or (columns.label == NONE and not table.rows):
        return None
    return json_records.FORMAT if is_json else csv_table.FORMAT


def select_format(path: Path, columns: ColumnsConfig) -> LabelFormat:
    """Return the format to read `path` with. If none is evident, its reader will name what is missing."""
    if detected_format := detect_format(path, columns):
        return detected_format
    if path.suffix.lower() == ".xml":
        raise UserError(f"{path} is not a CVAT export, the only XML that fastvar reads. Convert it to a CSV table")
    if path.suffix.lower() in json_records.JSON_SUFFIXES:
        return json_records.FORMAT
    if columns == DEFAULT_COLUMNS and mmaction.has_list_content(path):
        return mmaction.FORMAT
    table = preview_table(path, columns)
    is_table = (
        columns != DEFAULT_COLUMNS
        or path.suffix.lower() in (".csv", ".tsv")
        or count_known_headers(table.header, columns) > 1
        or (any(table.header) and csv_table.may_hold_labels(table))
    )
    return csv_table.FORMAT if is_table else mmaction.FORMAT
