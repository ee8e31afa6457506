"""UCF101's official lists: `classInd.txt`, `trainlist01.txt` and `testlist01.txt`."""

import re
from pathlib import Path

from fastvar.datasets.layouts.annotations import Annotations, read_lines
from fastvar.datasets.layouts.path_resolution import PathResolver
from fastvar.structures.samples import Sample
from fastvar.utils.errors import UserError

LIST_NAME = re.compile(r"(?:train|test)list0(\d)\.txt", re.IGNORECASE)
VIDEO_NAME = re.compile(r"(v_.+_g\d+)_c\d+")  # the group is the source video
LIST_DIRECTORY_PATTERNS = ("ucfTrainTestlist", "*/ucfTrainTestlist")


def read_official_split(directory: Path, split: int, resolver: PathResolver) -> Annotations:
    """Read the lists with the number `split` in `directory`, and find their videos with `resolver`."""
    files = {file.name.lower(): file for file in directory.iterdir()}
    classes = _read_classes(files["classind.txt"]) if "classind.txt" in files else {}
    annotations = Annotations(f"UCF101 lists, split {split}", [], list(classes.values()), has_numbered_splits=True)
    for split_name in ("train", "test"):
        if (name := f"{split_name}list{split:02}.txt") not in files:
            raise UserError(f"--split {split}: {directory} has no {name}")
        for origin, line in read_lines(files[name]):
            listed_path, number = _parse_line(line)
            path, error_message = resolver.find_clip(listed_path) or _resolve_by_name(listed_path, resolver)
            label = _get_class_name(listed_path, number, classes, origin)
            annotations.samples.append(
                Sample(path, class_name=label, split=split_name, origin=origin, error_message=error_message)
            )
    return annotations


def _parse_line(line: str) -> tuple[str, int | None]:
    *rest, last = line.replace("\\", "/").rsplit(maxsplit=1)
    return (rest[0], int(last)) if rest and last.removeprefix("-").isdecimal() else (line.replace("\\", "/"), None)


def _resolve_by_name(listed_path: str, resolver: PathResolver) -> tuple[Path, str]:
    """File names are unique, so a copy without class directories also resolves."""
    return resolver.find_clip(listed_path.rpartition("/")[2]) or (resolver.root / listed_path, "not found")


def _get_class_name(listed_path: str, number: int | None, classes: dict[int, str], origin: str) -> str:
    directory = listed_path.rpartition("/")[0].rpartition("/")[2]
    if number is None or not classes:
        if not directory:
            raise UserError(f"{origin}: expected CLASS/VIDEO, found {listed_path!r}")
        return directory
    if number not in classes:
        raise UserError(f"{origin}: label {number} is outside classInd.txt's {min(classes)} to {max(classes)}")
    if directory != classes[number] and directory in classes.values():
        raise UserError(
            f"{origin}: label {number} is {classes[number]} in classInd.txt, but the video is in {directory}"
        )
    return classes[number]


def _read_classes(path: Path) -> dict[int, str]:
    classes = {}
    for origin, line in read_lines(path):
        number, *name = line.split(maxsplit=1)
        if not (name and number.isdecimal()):
            raise UserError(f"{origin}: expected a number and a class name, found {line!r}")
        classes[int(number)] = name[0]
    return dict(sorted(classes.items()))
