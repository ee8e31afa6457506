"""The `ID;LABEL` lists of Jester and Something-Something v1. Their test lists have only the ids."""

import re
from itertools import dropwhile
from pathlib import Path

from fastvar.datasets.layouts.annotations import Annotations, infer_list_split, read_lines
from fastvar.datasets.layouts.columns import DEFAULT_COLUMNS, Table, count_known_headers
from fastvar.datasets.layouts.csv_parser import preview_table, read_table
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.utils.errors import UserError


def can_read(path: Path) -> bool:
    """Return whether `path` is a split's CSV file whose rows are a number and at most a label."""
    if path.suffix.lower() != ".csv" or not infer_list_split(path) or "answers" in path.name:
        return False
    table = preview_table(path, has_header=False)
    rows = [cells for _, cells in _skip_title_rows(table)[:10]]
    has_header = any(count_known_headers(cells, DEFAULT_COLUMNS) for _, cells in table.rows[:1])
    return bool(rows) and not has_header and all(cells[0].isdecimal() and not any(cells[2:]) for cells in rows)


def _skip_title_rows(table: Table) -> list[tuple[str, list[str]]]:
    return list(dropwhile(lambda row: not any(row[1][1:]) and not row[1][0].isdecimal(), table.rows))


def read_annotations(file: LabelFile) -> Annotations:
    """Read the list, and the order of the classes from the `*-labels.csv` beside it."""
    table = read_table(file.path, file.config.columns, has_header=False)
    annotations = Annotations("Jester list", [])
    for origin, (name, *labels) in _skip_title_rows(table):
        if any(labels[1:]):
            raise UserError(f"{origin}: expected ID;LABEL, found {1 + len(labels)} cells")
        annotations.samples.append(file.create_sample(name, origin, class_name="".join(labels)))
    class_list = file.path.with_name(re.sub(r"[a-z]+\.csv$", "labels.csv", file.path.name))
    if class_list != file.path and class_list.is_file():
        annotations.classes = [line.strip('"') for _, line in read_lines(class_list)]
    return annotations


FORMAT = LabelFormat(can_read, read_annotations)
