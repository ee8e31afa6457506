"""Conversion of annotated labels to an ordered list of class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fastvar.datasets.layouts.annotations import Annotations, create_multi_label_error, read_lines
from fastvar.structures.samples import ClipKey, Sample, get_clip_key
from fastvar.utils.errors import UserError

_LABEL_MAP_NAME = re.compile(r"(label_?map.*|class(es|_?names|ind)|categor(y|ies)|labels)\.txt", re.IGNORECASE)


def normalize_label(label: str) -> str:
    """Return the comparison key of `label`, which ignores case, spacing, underscores and a trailing period."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().replace("_", " ").removesuffix(".").split())


def get_label_indices(class_names: Iterable[str], classes: list[str]) -> dict[str, int]:
    """Map each of `class_names` to the index of its normalized form in `classes`, or to -1."""
    indices = {normalize_label(name): index for index, name in enumerate(classes)}
    return {name: indices.get(normalize_label(name), -1) for name in class_names}


def clear_placeholder_labels(annotations: Annotations, list_paths: list[Path]) -> Annotations:
    """Return `annotations` without the labels of a test list that has 0 for every clip, as TSM writes for none.

    They are kept if the directories of the clips, which `list_paths` list, confirm them.
    """
    is_tsm_test_list = [path.name for path in list_paths] == ["test_videofolder.txt"]
    test = [sample for sample in annotations.samples if sample.split == "test" or is_tsm_test_list]
    has_other_classes = len(list_paths) > 1 and any(sample.class_name != "0" for sample in annotations.samples)
    if len(test) < 2 or {sample.class_name for sample in test} != {"0"} or not (has_other_classes or is_tsm_test_list):
        return annotations
    if _infer_class_names([(int(s.class_name), s) for s in annotations.samples if s.class_name.isdecimal()]):
        return annotations
    samples = [replace(s, class_name="") if s.split == "test" or is_tsm_test_list else s for s in annotations.samples]
    return replace(annotations, samples=samples)


def resolve_numeric_labels(annotations: Annotations, list_paths: list[Path], root: Path) -> Annotations:
    """Return `annotations` with numeric labels replaced by class names, if all labels are numeric.

    The names come from a label map in `root` or beside `list_paths`, or else from the videos' directories.
    """
    labels = {sample.class_name for sample in annotations.samples} - {""}
    if annotations.classes or not labels or not all(re.fullmatch(r"\d+(\.0+)?", label) for label in labels):
        return annotations
    numbers = {label: int(label.partition(".")[0]) for label in labels}
    pairs = [(numbers[sample.class_name], sample) for sample in annotations.samples if sample.class_name]
    if label_map := _find_label_map(list_paths, root):
        names = _read_label_map(label_map, min(numbers.values()))
        for number, sample in pairs:
            if number not in names:
                valid_range = f"{min(names)} to {max(names)}"
                raise UserError(f"{sample.origin}: label {number} is out of range; {label_map} names {valid_range}")
    else:
        names = _infer_class_names(pairs) or {number: str(number) for number in sorted(numbers.values())}
    annotations = _rename_classes(annotations, {label: names[number] for label, number in numbers.items()})
    return replace(annotations, classes=list(names.values()))


def canonicalize_classes(annotations: Annotations) -> Annotations:
    """Return `annotations` with one spelling per class. Raise UserError for undeclared classes or multiple labels."""
    spellings = {normalize_label(name): name for name in annotations.classes}
    counts = Counter(sample.class_name for sample in annotations.samples if sample.class_name)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        if annotations.classes and normalize_label(label) not in spellings:
            origin = next(sample.origin for sample in annotations.samples if sample.class_name == label)
            raise UserError(f"{origin}: {label!r} is not among the data set's {len(spellings)} class names")
        spellings.setdefault(normalize_label(label), " ".join(unicodedata.normalize("NFC", label).split()))
    annotations = _rename_classes(annotations, {label: spellings[normalize_label(label)] for label in counts})
    first_by_clip: dict[ClipKey, Sample] = {}
    for sample in annotations.samples:
        if sample.origin and sample.class_name and not sample.error_message:
            first = first_by_clip.setdefault(get_clip_key(sample), sample)
            if first.class_name != sample.class_name:
                detail = f"{sample.class_name} here, {first.class_name} at {first.origin}"
                raise create_multi_label_error(sample.origin, detail)
    return annotations


def _rename_classes(annotations: Annotations, names: dict[str, str]) -> Annotations:
    changes = {old: new for old, new in names.items() if old != new}
    samples = [
        replace(s, class_name=changes[s.class_name]) if s.class_name in changes else s for s in annotations.samples
    ]
    return replace(annotations, samples=samples)


def _find_label_map(list_paths: list[Path], root: Path) -> Path | None:
    directories = {root, root / "annotations", *(path.parent for path in list_paths)}
    files = (file for directory in directories if directory.is_dir() for file in directory.iterdir())
    maps = sorted(file for file in files if _LABEL_MAP_NAME.fullmatch(file.name) and file not in list_paths)
    if len(maps) > 1:  # label_map_ucf101.txt belongs to ucf101_train_split_1_videos.txt
        maps = [file for file in maps if file.stem.rpartition("_")[2].lower() in list_paths[0].name.lower()]
    return maps[0] if len(maps) == 1 else None


def _read_label_map(path: Path, min_label: int) -> dict[int, str]:
    """Read one name per line, numbered from 0 unless every line starts with a number."""
    lines = [line for _, line in read_lines(path)]
    if not lines:
        raise UserError(f"{path} is empty; expected one class name per line")
    matches = [match for line in lines if (match := re.fullmatch(r"(\d+)[\s,:;]+(.+)", line))]
    if len(matches) < len(lines):
        return dict(enumerate(lines))
    names = dict(sorted((int(match[1]), match[2]) for match in matches))
    # mmaction2's lists are 0-based, whereas UCF101's classInd.txt beside them is 1-based.
    return dict(enumerate(names.values())) if min_label == 0 and min(names) == 1 else names


def _infer_class_names(numbered_samples: list[tuple[int, Sample]]) -> dict[int, str]:
    """Return each number's directory name, or {} unless the mapping is one-to-one."""
    pairs = sorted({(number, sample.path.parent.name) for number, sample in numbered_samples})
    names = dict(pairs)
    return names if len(pairs) == len(names) == len(set(map(normalize_label, names.values()))) > 1 else {}
