"""Seeded, stratified splits that keep the clips of one source together."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from fastvar.datasets.layouts import hmdb51, ucf101
from fastvar.datasets.layouts.directory_tree import get_stem

_UCF11_NAME = re.compile(r"(v_[a-z_]+_\d\d)_\d\d")
_KINETICS_NAME = re.compile(r"([\w-]{11})_0\d{5}_0\d{5}")
_NAME_PATTERNS = (ucf101.VIDEO_NAME, _UCF11_NAME, hmdb51.VIDEO_NAME, _KINETICS_NAME)
_MAX_EXCESS_FRACTION = 0.3  # by which the test list may exceed its fraction of all clips, as groups differ in size

Clips = Iterable[tuple[str, str]]


def parse_source_name(name: str) -> str:
    """Return the source video that a UCF, HMDB or Kinetics file `name` identifies, or "" for other names."""
    stem = get_stem(name)
    for pattern in _NAME_PATTERNS:
        if match := pattern.fullmatch(stem):
            return match[1]
    return ""


def match_group_pattern(pattern: str, path: Path) -> str:
    """Return the group that `data.group_pattern` finds in the name of `path`, or else in the whole path, or ""."""
    match = re.search(pattern, path.name) or re.search(pattern, path.as_posix())
    return "/".join(filter(None, match.groups() or [match[0]])) if match else ""


def merge_groups(group_keys: list[list[str]]) -> list[str]:
    """Return each clip's group: the smallest key among the clips that `group_keys` connect, transitively."""
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = parents[parent]  # path halving
            key = parents[key]
        return key

    for first, *others in group_keys:
        for other in others:
            low, high = sorted((find_root(first), find_root(other)))
            parents[high] = low
    return [find_root(first) for first, *_ in group_keys]


def select_test_groups(clips: Clips, fraction: float, seed: str, previous: Mapping[str, bool] = {}) -> set[str]:
    """Select about `fraction` of each class's groups, such that added data leaves the other groups where they are.

    A group is selected if a hash of its name is below `fraction`. Only a class with far too few or too many test
    groups is corrected. A class keeps a group for training, and the order of `clips` has no effect.

    Args:
        clips: A (class, group) pair for each clip.
        fraction: From 0 to 1.
        seed: Selects the hash function.
        previous: Whether each group of an earlier split was in its test list, which overrides the hash.
    """
    selection = _Selection(clips, seed)
    ranks = selection.ranks
    for group in ranks.keys() & previous.keys():
        ranks[group] += -1 if previous[group] else 1
    targets, limits = {}, {}
    for label, groups in selection.groups_by_class.items():
        expected_count = fraction * len(groups)
        slack = min(expected_count / 2, 2 * math.sqrt(expected_count))
        targets[label], limits[label] = (
            min(max(_round_half_down(expected_count + offset), 1), selection.max_counts[label])
            for offset in (-slack, slack)
        )
    max_clip_count = (fraction + _MAX_EXCESS_FRACTION) * selection.sizes.total()

    def is_within_size(group: str) -> bool:
        return selection.clip_count + selection.sizes[group] <= max_clip_count

    for group in sorted((group for group, rank in ranks.items() if rank < fraction), key=ranks.__getitem__):
        if ranks[group] < 0:
            selection.add_group(group, selection.max_counts)
        elif is_within_size(group):
            selection.add_group(group, limits)
    selection.fill_classes(targets, limits, lambda group: is_within_size(group) and ranks[group] < 1)
    selection.fill_classes(dict.fromkeys(targets, 1), selection.max_counts, is_within_size)
    if not selection.groups:
        selection.add_smallest_group()
    return selection.groups


def select_validation_groups(clips: Clips, fraction: float, seed: str) -> set[str]:
    """Select `fraction` of each class's groups, and at least one. The arguments are those of `select_test_groups`.

    A group with several classes, such as a recording, is selected only if the clips then come closer to `fraction`.
    """
    selection = _Selection(clips, seed)
    targets = {
        label: min(max(_round_half_down(fraction * len(groups)), 1), selection.max_counts[label])
        for label, groups in selection.groups_by_class.items()
    }
    target_clip_count = fraction * selection.sizes.total()

    def is_within_target(group: str) -> bool:
        has_one_class = len(selection.classes_by_group[group]) == 1
        return has_one_class or selection.clip_count + selection.sizes[group] / 2 <= target_clip_count

    selection.fill_classes(targets, targets, is_within_target)
    selection.fill_classes(dict.fromkeys(targets, 1), selection.max_counts, is_within_target)
    if not selection.groups:
        selection.add_smallest_group()
    return selection.groups


class _Selection:
    """A growing set of held-out `groups`. Limits and targets count groups, by class."""

    def __init__(self, clips: Clips, seed: str) -> None:
        self.sizes: Counter[str] = Counter()
        self.classes_by_group, self.groups_by_class = defaultdict(set), defaultdict(set)
        for label, group in clips:
            self.sizes[group] += 1
            self.classes_by_group[group].add(label)
            self.groups_by_class[label].add(group)
        self.ranks = {group: _hash_to_fraction(f"{seed}/{group}") for group in self.sizes}
        self.max_counts = {label: len(groups) - 1 for label, groups in self.groups_by_class.items()}
        self.groups: set[str] = set()
        self.counts: Counter[str] = Counter()
        self.clip_count = 0

    def add_group(self, group: str, limits: Mapping[str, int]) -> bool:
        """Add `group` unless one of its classes is at its limit, and return whether it was added."""
        if is_added := all(self.counts[label] < limits[label] for label in self.classes_by_group[group]):
            self.groups.add(group)
            self.counts.update(self.classes_by_group[group])
            self.clip_count += self.sizes[group]
        return is_added

    def add_smallest_group(self) -> None:
        """Add the group with the fewest clips that leaves each class another group, if there is one."""
        for group in sorted(self.ranks, key=lambda group: (self.sizes[group], self.ranks[group])):
            if self.add_group(group, self.max_counts):
                return

    def fill_classes(
        self, targets: Mapping[str, int], limits: Mapping[str, int], is_allowed: Callable[[str], bool]
    ) -> None:
        """Add allowed groups in the order of their ranks until each class, the rarest first, reaches its target."""
        for label in sorted(targets, key=lambda label: (self.max_counts[label], label)):
            if self.counts[label] < targets[label]:
                for group in sorted(self.groups_by_class[label] - self.groups, key=self.ranks.__getitem__):
                    if self.counts[label] < targets[label] and is_allowed(group):
                        self.add_group(group, limits)


def _hash_to_fraction(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6]) / 2**48


def _round_half_down(count: float) -> int:
    """Ties favor training: 30% of 25 groups is 7."""
    return math.ceil(count - 0.5 - 1e-9)
