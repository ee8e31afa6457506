"""mmaction2 and TSN lists: `VIDEO LABEL`, `DIRECTORY FRAMES LABEL` or `DIRECTORY OFFSET FRAMES LABEL` per line."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastvar.datasets.layouts.annotations import (
    Annotations,
    create_multi_label_error,
    has_list_name,
    infer_list_split,
    parse_split_name,
    read_lines,
    read_prefix,
)
from fastvar.datasets.layouts.directory_tree import VIDEO_SUFFIXES, is_video
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.path_resolution import ResolvedPath
from fastvar.structures.samples import Sample
from fastvar.utils.errors import UserError, VideoError
from fastvar.video.index_cache import index_videos

_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(VIDEO_SUFFIXES))
_VIDEO_LINE = re.compile(rf"\"?(.+(?:{_SUFFIX}))\"?(?:[\s,;]+(.*))?", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(.*[^\s,;])[\s,;]+(-?\d+)")
_NUMBERS = re.compile(r"-?\d+(?:[\s,;]+-?\d+)*")
_EXPECTED_FIELDS = ["a label", "a label", "a frame count and a label", "an offset, a frame count and a label"]


class _Line(NamedTuple):
    origin: str
    path: Path
    error_message: str
    numbers: list[int]
    class_name: str = ""


def can_read(path: Path) -> bool:
    """Return whether `path` has both the name and the content of a list; data sets also contain notes and logs."""
    is_text = path.suffix.lower() not in (".json", ".jsonl", ".xml") and not re.search(r"(?<![a-z])log", path.name)
    return is_text and has_list_name(path) and has_list_content(path)


def has_list_content(path: Path) -> bool:
    """Return whether most of the first lines of `path` have one of this module's formats."""
    lines = [line.strip() for line in read_prefix(path).splitlines()[:10] if line.strip()]
    videos = [match for line in lines if (match := _VIDEO_LINE.fullmatch(line)) and match[2]]
    # Something-Something's and Jester's clips are named by numbers.
    pattern = r"\S.*\s\d+\s+\d+|\d+ \d+" if infer_list_split(path) else r".*[^\d\s].*\s\d+\s+\d+"
    first_line = next((line for line in lines if not line.startswith("#")), "")
    if re.search(r"[,;\t]", first_line) and not (
        _VIDEO_LINE.fullmatch(first_line) or re.fullmatch(pattern, first_line)
    ):
        return False  # a table's header
    return 2 * max(len(videos), sum(bool(re.fullmatch(pattern, line)) for line in lines)) > len(lines)


def read_annotations(file: LabelFile) -> Annotations:
    """Read a list. Numeric labels are returned as text."""
    resolve_path = partial(file.resolver.resolve_path, list_directory=file.directory, split=file.split)
    lines = [
        _parse_line(text.rstrip(",; \t"), origin, resolve_path)
        for origin, text in read_lines(file.path)
        if text.strip(",; \t") and not text.startswith("# ")
    ]
    _validate_class_names(lines)
    _validate_field_counts(lines)
    return Annotations("list", [_create_sample(line) for line in lines])


def _create_sample(line: _Line) -> Sample:
    origin, path, error_message, numbers, class_name = line
    if min(numbers, default=0) < -1 or min(numbers[:-1], default=0) < 0:
        raise UserError(f"{origin}: {min(numbers)} is out of range; numbers start at 0")
    if numbers and numbers[-1] != -1:
        class_name = str(numbers[-1])
    frames = (numbers[0], numbers[0] + numbers[1]) if len(numbers) == 3 else None
    return Sample(path, frames=frames, class_name=class_name, origin=origin, error_message=error_message)


def _parse_line(text: str, origin: str, resolve_path: Callable[[str], ResolvedPath]) -> _Line:
    if match := _VIDEO_LINE.fullmatch(text):
        fields = match[2] or ""
        if (
            re.search(r"[,;]", text[match.end(1) : match.start(2)])
            and not fields.startswith('"')
            and not _NUMBERS.fullmatch(fields)
        ):
            fields = re.sub(r"[,;]", "\t", fields)  # the delimiter after the path also separates the other fields
        fields = fields.strip('"')
        numbers = [int(number) for number in re.findall(r"-?\d+", fields)] if _NUMBERS.fullmatch(fields) else []
        return _Line(origin, *resolve_path(match[1]), numbers, "" if numbers else fields)
    # A directory name may end in a number, so strip numbers only until the remainder exists.
    numbers = []
    while True:
        match = _LAST_NUMBER.fullmatch(text)
        if numbers or not match:
            path, error_message = resolve_path(text.strip('"'))
            if not (error_message and match):
                return _Line(origin, path, error_message, numbers)
        assert match
        text, numbers = match[1], [int(match[2]), *numbers]


def _validate_class_names(lines: list[_Line]) -> None:
    """Raise UserError if the text after the paths is several fields, and not a class name that has spaces."""
    named = [(line, line.class_name.split()) for line in lines if line.class_name]
    is_mostly_unique = len(named) > 3 and 2 * len({line.class_name for line, _ in named}) > len(named)
    has_splits = all(len(words) > 1 and parse_split_name(words[-1]) for _, words in named)
    has_leading_numbers = all(words[0].isdecimal() for _, words in named)
    for line, words in named:
        number_count = sum(bool(re.fullmatch(r"-?[\d.:]*\d[,;]?", word)) for word in words)
        has_numbers = number_count > 1 or (number_count and (is_mostly_unique or has_leading_numbers))
        if len(words) > 1 and (has_numbers or has_splits or "\t" in line.class_name):
            raise UserError(
                f"{line.origin}: expected a path and one label, found more fields: {line.class_name!r}. Give their "
                "numbers from 1, as in data.columns.path=1 data.columns.label=2 data.columns.start=3 data.columns.end=4"
            )


def _validate_field_counts(lines: list[_Line]) -> None:
    """Raise UserError for a multi-label list, or for a line with a different number of fields."""
    if not lines:
        return
    resolved = [line for line in lines if not line.error_message] or lines  # the caller reports if none exists
    expected_count = Counter(len(line.numbers) for line in resolved).most_common(1)[0][0]
    has_class_names = any(line.class_name for line in lines)
    for line in lines:
        count = len(line.numbers)
        if line.error_message and count > expected_count and not is_video(line.path):
            del line.numbers[: count - expected_count]  # they may be part of the missing directory's name
        elif count > max(expected_count, 1) or count > 3:
            raise create_multi_label_error(line.origin, line.numbers)
        elif count < expected_count or (has_class_names and not expected_count and not line.class_name):
            if expected_count > 1 and count and not _has_frame_fields([line], expected_count):
                raise create_multi_label_error(resolved[0].origin, "lines differ in how many numbers they have")
            fields = _EXPECTED_FIELDS[min(expected_count, 3)]
            raise UserError(f"{line.origin}: expected a path and {fields}, as on the other lines")
    examples = [line for line in resolved if len(line.numbers) == expected_count][:8]
    if expected_count > 1 and not _has_frame_fields(examples, expected_count):
        raise create_multi_label_error(resolved[0].origin, resolved[0].numbers)


def _has_frame_fields(lines: list[_Line], field_count: int) -> bool:
    """Return whether the numbers before the last are frame offsets and counts, rather than labels."""
    indexes = index_videos([line.path for line in lines if not line.error_message])
    votes = []
    for line in lines:
        index = indexes.get(line.path)
        if index is None or isinstance(index, VideoError):
            continue
        if field_count == 3:  # an offset is inside the clip, whereas `FRAMES LABEL LABEL` starts with its length
            votes.append(len(line.numbers) == 3 and line.numbers[0] < index.frame_count - 1)
        else:
            votes.append(line.path.is_dir() or abs(line.numbers[0] - index.frame_count) <= 2)
    return 2 * sum(votes) >= len(votes)


FORMAT = LabelFormat(can_read, read_annotations)
