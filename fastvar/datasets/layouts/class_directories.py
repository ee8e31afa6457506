"""One directory per class, optionally with `train`, `val` and `test` directories above or below it."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import takewhile

from fastvar.datasets.layouts.annotations import Annotations, parse_split_name
from fastvar.datasets.layouts.directory_tree import DirectoryTree, PathParts, get_stem
from fastvar.datasets.layouts.path_resolution import MEDIA_DIRECTORIES
from fastvar.structures.samples import Problem, Sample

_THUMBNAIL_DIRECTORY = re.compile(r"thumb|preview|poster|screenshot", re.IGNORECASE)
_UCF11_GROUP = re.compile(r"v_\w+_\d\d")


def read_class_directories(tree: DirectoryTree) -> Annotations:
    """Return the clips of `tree`, with the classes, splits and groups that their directories name."""
    clips = _find_clips(tree)
    nested_clips = [parts for parts in clips if len(parts) > 1]
    depth = _compute_prefix_depth(nested_clips)
    split_level = _find_split_level([parts[depth:] for parts in clips])
    samples = []
    excluded: set[PathParts] = set()
    for parts in clips:
        directories, split = list(parts[depth:-1]), ""
        if split_level is not None:
            split = parse_split_name(directories.pop(split_level)) if len(directories) > split_level else ""
            if not split:
                excluded.add(parts[: depth + split_level + 1])
                continue
        class_name = directories[0] if directories else ""
        group = directories[1].casefold() if len(directories) > 1 else ""
        samples.append(Sample(tree.get_path(parts), group=group, class_name=class_name, split=split))
    layout = "class folders" + (f" in {'/'.join(nested_clips[0][:depth])}" if depth else "")
    warnings = [Problem(str(tree.get_path(parts)), "excluded: not in train, val or test") for parts in sorted(excluded)]
    return Annotations(layout, _clear_wrapper_groups(samples), warnings=warnings)


def _find_clips(tree: DirectoryTree) -> list[PathParts]:
    """Return the videos, and the frame directories that are not extracted frames or thumbnails of them."""
    if not tree.frame_directories:
        return tree.videos
    stems = {get_stem(parts[-1]) for parts in tree.videos}
    directories = [
        parts
        for parts in tree.frame_directories
        if not stems or (len(parts) > 1 and parts[-1] not in stems and not _THUMBNAIL_DIRECTORY.match(parts[-1]))
    ]
    return sorted(tree.videos + directories)


def _compute_prefix_depth(nested_clips: list[PathParts]) -> int:
    """Return the number of common directories, such as `UCF-101` or `videos`, above the classes."""
    directories = {parts[:-2] if _UCF11_GROUP.fullmatch(parts[-2]) else parts[:-1] for parts in nested_clips}
    depth = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*directories, strict=False)))
    return depth if len(directories) > 1 else max(depth - 1, 0)  # a single directory is the only class


def _find_split_level(clips: list[PathParts]) -> int | None:
    """Return 0 for `train/CLASS`, 1 for `CLASS/train`, or None. A class named `train` is not a split."""
    directories = {parts[:-1] for parts in clips}
    first_level = {parse_split_name(parts[0]) for parts in directories if parts}
    has_classes = any(parse_split_name(parts[0]) for parts in directories if len(parts) > 1)
    has_only_splits = "" not in first_level
    if (len(first_level - {""}) > 1 and (has_classes or has_only_splits)) or (has_classes and has_only_splits):
        return 0
    second_level = {parse_split_name(parts[1]) for parts in directories if len(parts) > 1}
    return 1 if "train" in second_level and "" not in second_level else None


def _clear_wrapper_groups(samples: list[Sample]) -> list[Sample]:
    """The subdirectories of a class are source groups, except a sole one that only wraps its videos.

    That is `walk/videos`, `walk/walk_clips`, or the only subdirectory name of the data set.
    """
    groups_by_class = defaultdict(set)
    for sample in samples:
        groups_by_class[sample.class_name].add(sample.group)
    has_one_name = len({sample.group for sample in samples} - {""}) == 1
    wrapped_classes = {
        class_name
        for class_name, (group, *others) in groups_by_class.items()
        if not others and (has_one_name or group in MEDIA_DIRECTORIES or _is_named_after(group, class_name))
    }
    return [replace(s, group="") if s.group and s.class_name in wrapped_classes else s for s in samples]


def _is_named_after(directory: str, class_name: str) -> bool:
    return bool(re.match(rf"{re.escape(class_name.casefold())}(?![^\W_])", directory))
