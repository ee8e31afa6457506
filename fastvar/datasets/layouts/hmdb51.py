"""HMDB51's official lists: one `CLASS_test_splitN.txt` for each class and split."""

import re
from pathlib import Path

from fastvar.datasets.layouts.annotations import Annotations, read_lines
from fastvar.datasets.layouts.path_resolution import PathResolver
from fastvar.structures.samples import Sample
from fastvar.utils.errors import UserError

LIST_NAME = re.compile(r"[^.].*_test_split(\d)\.txt")
VIDEO_NAME = re.compile(r"(.+)_[a-z]_[a-z]{2}_np\d+_[a-z]{2}_[a-z]{3}_\d+")  # the group is the source video
LIST_DIRECTORY_PATTERNS = ("testTrainMulti_7030_splits", "*/testTrainMulti_7030_splits")
_SPLIT_BY_FLAG = {"0": "", "1": "train", "2": "test"}


def read_official_split(directory: Path, split: int, resolver: PathResolver) -> Annotations:
    """Read the lists with the number `split` in `directory`, and find their videos with `resolver`."""
    suffix = f"_test_split{split}.txt"
    files = {file.name.removesuffix(suffix): file for file in directory.glob(f"[!.]*{suffix}")}
    if not files:
        raise UserError(f"--split {split}: {directory} has no *{suffix}")
    annotations = Annotations(f"HMDB51 lists, split {split}", [], sorted(files), has_numbered_splits=True)
    for label in annotations.classes:
        for origin, line in read_lines(files[label]):
            *name, flag = line.rsplit(maxsplit=1)
            if not name or flag not in _SPLIT_BY_FLAG:
                raise UserError(f"{origin}: expected a video and 0 (unused), 1 (train) or 2 (test), found {line!r}")
            if _SPLIT_BY_FLAG[flag]:
                path, error_message = _resolve_video(label, name[0], resolver)
                annotations.samples.append(
                    Sample(
                        path, class_name=label, split=_SPLIT_BY_FLAG[flag], origin=origin, error_message=error_message
                    )
                )
    return annotations


def _resolve_video(label: str, name: str, resolver: PathResolver) -> tuple[Path, str]:
    resolved = resolver.find_clip(f"{label}/{name}")
    if not resolved and f"_{label}_" in name:  # such a name is unique, in any directory
        resolved = resolver.find_clip(name)
    return resolved or (resolver.root / label / name, "not found")
