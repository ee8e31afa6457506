"""Something-Something's JSON lists."""

import re
from pathlib import Path

from fastvar.datasets.layouts.annotations import (
    Annotations,
    create_multi_label_error,
    parse_json,
    read_prefix,
    read_text,
)
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.formats.json_records import read_records
from fastvar.structures.samples import Sample
from fastvar.utils.errors import UserError


def can_read(path: Path) -> bool:
    """Return whether `path` starts like a Something-Something list."""
    if path.suffix.lower() != ".json":
        return False
    text = read_prefix(path).lstrip()
    is_test_list = "test" in path.stem.lower() and set(re.findall(r'"(\w+)"\s*:', text)) == {"id"}
    return text.startswith("[") and '"id"' in text and ('"template"' in text or is_test_list)


def read_annotations(file: LabelFile) -> Annotations:
    """Read a list, and the class names and test labels beside it."""
    path, resolver = file.path, file.resolver
    annotations = Annotations("Something-Something list", [], _read_classes(path.parent))
    test_labels = _read_test_labels(path.parent)
    for origin, record in read_records(path):
        if "id" not in record:
            raise UserError(f'{origin}: has no "id"')
        name = str(record["id"])
        label = record.get("template") or record.get("label") or test_labels.get(name, "")
        if isinstance(label, list):
            raise create_multi_label_error(origin, label)
        video, error_message = resolver.find_clip(name) or (resolver.root / f"{name}.webm", "not found")
        class_name = re.sub(r"[\[\]]", "", str(label))
        annotations.samples.append(Sample(video, class_name=class_name, origin=origin, error_message=error_message))
    return annotations


def _read_classes(directory: Path) -> list[str]:
    for path in sorted(directory.glob("*labels.json")):
        if path.name.startswith("."):
            continue
        numbers = parse_json(read_text(path), str(path))
        if not isinstance(numbers, dict) or not all(str(number).isdecimal() for number in numbers.values()):
            raise UserError(f'{path}: expected class names and numbers, such as {{"Holding something": "16"}}')
        return sorted(numbers, key=lambda name: int(numbers[name]))
    return []


def _read_test_labels(directory: Path) -> dict[str, str]:
    """Read the `ID;LABEL` lines that later releases of the data set include."""
    path = directory / "test-answers.csv"
    return dict(line.partition(";")[::2] for line in read_text(path).splitlines()) if path.exists() else {}


FORMAT = LabelFormat(can_read, read_annotations)
