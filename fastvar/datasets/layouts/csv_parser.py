"""A parser of delimited text that detects the delimiter and the header row."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fastvar.config.data import ColumnsConfig
from fastvar.datasets.layouts.annotations import MAX_LIST_BYTES, PREFIX_BYTES, read_prefix, read_text
from fastvar.datasets.layouts.columns import DEFAULT_COLUMNS, Table, count_known_headers, has_column_numbers
from fastvar.datasets.layouts.directory_tree import is_video
from fastvar.utils.errors import UserError

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst")
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 30


def read_table(path: Path, columns: ColumnsConfig, has_header: bool = True) -> Table:
    """Parse the file `path`. Raise UserError for a malformed row.

    Args:
        path: A file of delimited text.
        columns: The user's names for columns, which help to find the header.
        has_header: False if the format has none. Otherwise it is detected.
    """
    text = read_text(path)
    table, delimiter, header_line = _find_header(path, text, columns, has_header)
    csv.field_size_limit(MAX_LIST_BYTES)  # a cell may hold all of a recording's intervals
    origin = f"{path}, line {header_line}"
    try:
        for line, cells in _iterate_rows(text, delimiter, strict=True):
            origin = f"{path}, line {line}"
            if line < header_line or (line == 1 and "".join(cells).startswith("sep=")):
                table.title_rows.append(cells)
            elif line > header_line and any(cells) and cells != table.header:
                if any(cells[len(table.header) :]):
                    if header_line:
                        raise UserError(
                            f"{origin}: more cells than the header has. Put quotes around any {delimiter!r}"
                        )
                    table.header = [""] * len(cells)
                table.rows.append((origin, cells))
    except csv.Error as error:
        raise UserError(f"{origin}: the next row has a stray or unclosed quote ({error})") from None
    for _, cells in table.rows:
        cells.extend([""] * (len(table.header) - len(cells)))
    return table


def preview_table(path: Path, columns: ColumnsConfig = DEFAULT_COLUMNS, has_header: bool = True) -> Table:
    """Return the header and first complete rows of `path`, for format detection. Other file types have none."""
    if path.suffix.lower() not in _TABLE_SUFFIXES:
        return Table(path, [])
    text = read_prefix(path)
    table, delimiter, header_line = _find_header(path, text, columns, has_header)
    rows = (cells for line, cells in _iterate_rows(text, delimiter) if line > header_line and any(cells))
    table.rows = [("", cells + [""] * (len(table.header) - len(cells))) for cells in rows]
    if path.stat().st_size > PREFIX_BYTES:
        del table.rows[-1:]
    return table


def _iterate_rows(text: str, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    if delimiter != " ":
        text = re.sub(f'" +(?=[{delimiter}\n]|$)', '"', text)  # permits spaces after a closing quote
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _find_header(path: Path, text: str, columns: ColumnsConfig, has_header: bool) -> tuple[Table, str, int]:
    """Return an empty table, its delimiter and its header's line number, which is 0 if it has none.

    The header is the row with the most known names, and then with the most cells.
    """
    text = text[:16384]
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in text]
    candidates = [
        (count_known_headers(cells, columns) if has_header else 0, sum(map(bool, cells)), delimiter, line, cells)
        for delimiter in delimiters or (" " if path.suffix.lower() not in (".csv", ".tsv") else ",")
        for line, cells in islice(_iterate_rows(text, delimiter), _MAX_TITLE_ROWS)
    ]
    known_count, _, delimiter, line, cells = max(
        candidates, key=lambda row: (row[1] > 1, row[0], row[1], -row[3]), default=(0, 0, ",", 0, [])
    )
    is_data = any(map(is_video, cells)) or (has_column_numbers(columns) and any(cell.isdecimal() for cell in cells))
    if not has_header or (is_data and known_count < 2):
        line, cells = 0, [""] * len(cells)
    return Table(path, cells, has_decimal_comma=delimiter == ";"), delimiter, line
