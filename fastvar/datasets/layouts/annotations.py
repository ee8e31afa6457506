"""The result type of the layout readers, and their shared helpers."""

import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fastvar.structures.samples import Problem, Sample
from fastvar.utils.errors import UserError

MAX_LIST_BYTES = 256 << 20  # about ten times Something-Something's training list
EVAL_SPLIT = "eval"  # becomes val or test, depending on the other splits
PREFIX_BYTES = 8192  # read for format detection

_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "dev": "val",
    "eval": EVAL_SPLIT,
    "evaluation": EVAL_SPLIT,
    "test": "test",
    "testing": "test",
}
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_WORDS)})(?=(?:list|set|data)?(?![a-z]))")


@dataclass
class Annotations:
    """The clips that a data set lists, before indexing: they have class names, but no label indices or metadata."""

    layout: str
    samples: list[Sample]
    classes: list[str] = field(default_factory=list)  # in order, where the data set declares them
    has_numbered_splits: bool = False  # whether `--split` selects one of several splits
    warnings: list[Problem] = field(default_factory=list)


@lru_cache(1024)
def parse_split_name(word: str) -> str:
    """Return "train", "val", "test" or `EVAL_SPLIT` for a common spelling `word` of a split, or else ""."""
    return _SPLIT_WORDS.get(re.sub(r"^videos_|[ _-]?(set|data|videos)$", "", word.strip().lower()), "")


def infer_list_split(path: Path) -> str:
    """Return the split in the name of the list `path`, or else in the name of its directory, or else ""."""
    splits = {_SPLIT_WORDS[word] for word in _SPLIT_IN_NAME.findall(path.stem.lower())}
    return splits.pop() if len(splits) == 1 else parse_split_name(path.parent.name)


def get_list_family(path: Path) -> str:
    """Return the name of the list `path` with its split replaced by `*`; equal for the lists of one data set."""
    return _SPLIT_IN_NAME.sub("*", path.name.lower())


def has_list_name(path: Path) -> bool:
    """Return whether `path` is named like a label file; data sets also contain notes, logs and results."""
    return bool(infer_list_split(path) or re.search("list|label|anno", path.name.lower()))


def is_shard_name(name: str) -> bool:
    """Return whether the directory `name` is like `000` or `part-1`, which divide files without classifying them."""
    return bool(re.fullmatch(r"0\d{2,}|\d{4,}|(shard|part|batch|chunk|train|test|validation)[-_ ]?\d+", name.lower()))


def _validate_size(path: Path) -> None:
    if path.stat().st_size > MAX_LIST_BYTES:
        raise UserError(f"{path} is larger than {MAX_LIST_BYTES >> 20} MB, the limit for a list of videos")


def read_xml(path: Path) -> ElementTree.Element:
    """Return the root element of `path`. Raise UserError if it is malformed, or above `MAX_LIST_BYTES`."""
    _validate_size(path)
    try:
        return ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is not valid XML: {error}") from None


def parse_json(text: str, origin: str) -> Any:
    """Return the value of the JSON `text`. `origin` is its file or line, for the error message."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in text else ""
        raise UserError(f"{origin}{line}: not valid JSON: {error.msg}") from None


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`. Raise UserError for another encoding, or above `MAX_LIST_BYTES`."""
    _validate_size(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8 ('CSV UTF-8' in Excel)") from None


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Return (origin, stripped text) for each nonblank line of `path`. The origin is "PATH, line N"."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), start=1)
    return [(f"{path}, line {number}", line) for number, line in lines if line]


def read_prefix(path: Path) -> str:
    """Return the text in the first `PREFIX_BYTES` of `path`, so that a file in the wrong encoding is still noticed."""
    with path.open("rb") as file:
        return file.read(PREFIX_BYTES).replace(b"\0", b"").decode("utf-8-sig", "ignore")


def create_multi_label_error(origin: str, labels: object) -> UserError:
    """Return the error for several `labels` of one clip, at the file and line `origin`."""
    return UserError(f"{origin}: this is a multi-label list ({labels}). fastvar needs exactly one label for each clip")
