"""Draws a test list, by the coarsest unit of which the data has several: camera view, group, video or interval."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fastvar.config.data import DataConfig
from fastvar.datasets.groups import merge_groups, select_test_groups
from fastvar.datasets.leaks import get_copy_key
from fastvar.datasets.matching import cluster_views
from fastvar.datasets.validation import DatasetScan
from fastvar.structures.fingerprints import decode_fingerprints
from fastvar.structures.samples import Dataset, Sample, get_clip_key, get_content_key

_MAX_VIEW_FRACTION = 0.8  # of a class's clips; without a view that has more, too few remain to train or to test on


class Draw(NamedTuple):
    """The samples with their splits, the `unit` that was drawn, and what a score on that test list cannot show."""

    samples: list[Sample]
    unit: str
    limitation: str = ""


def draw_test_split(
    samples: list[Sample], scan: DatasetScan, config: DataConfig, seed: str, previous: Dataset | None
) -> Draw:
    """Assign the labeled `samples` of `scan` to "train" or "test". Clips of `previous` keep their side if they can."""
    previous_sides = {
        get_key(sample): sample.split == "test"
        for sample in (previous.test + previous.train + previous.val if previous else [])
        for get_key in (get_clip_key, get_content_key)
    }
    sides = [previous_sides.get(get_content_key(s), previous_sides.get(get_clip_key(s))) for s in samples]

    def select_units(units: Sequence[str]) -> list[bool]:
        unit_sides: dict[str, bool] = {}
        for unit, side in zip(units, sides, strict=True):
            if side is not None:
                unit_sides[unit] = side and unit_sides.get(unit, True)
        clips = zip((sample.class_name for sample in samples), units, strict=True)
        selected = select_test_groups(clips, config.test_share, f"{seed}/test", unit_sides)
        return [unit in selected for unit in units]

    def list_clip_units() -> list[str]:
        return ["/".join(map(str, get_copy_key(sample, scan.video_keys))) for sample in samples]

    if config.partition == "clips":
        samples = [replace(sample, group=unit) for sample, unit in zip(samples, list_clip_units(), strict=True)]
        is_test = select_units([sample.group for sample in samples])
        return Draw(_assign_sides(samples, is_test), "clip, so one source may be on both sides")
    views = _merge_views(samples, scan)
    dominant_views = _find_dominant_views(samples, views)
    units = [sample.group if view in dominant_views else view for sample, view in zip(samples, views, strict=True)]
    if any(is_test := select_units(units)) or any(is_test := select_units([sample.group for sample in samples])):
        training_views = {view for view, flag in zip(views, is_test, strict=True) if not flag}
        count = sum(flag and view in training_views for view, flag in zip(views, is_test, strict=True))
        limitation = (
            f"{count} of {sum(is_test)} test clips share a camera view with training clips, as there are too few "
            "other views: the score holds for new videos from the same cameras only"
        )
        return Draw(_assign_sides(samples, is_test), "group", limitation if count else "")
    if any(is_test := select_units(units := [scan.video_keys[sample.path] for sample in samples])):
        limitation = "too few groups to keep one for testing: the score holds for new videos of the same groups only"
        return Draw(_assign_sides(samples, is_test, units), "video", limitation)
    units = list_clip_units()
    limitation = "too few recordings to keep one for testing: the score holds for later parts of the same ones only"
    return Draw(
        _assign_sides(samples, _select_last_clips(samples, units, config.test_share), units), "time", limitation
    )


def _assign_sides(samples: list[Sample], is_test: list[bool], training_groups: Sequence[str] = ()) -> list[Sample]:
    """`training_groups` replace groups that are too few to validate on. Test clips keep theirs, for the interval."""
    groups = training_groups or [sample.group for sample in samples]
    return [
        replace(sample, split="test") if flag else replace(sample, split="train", group=group)
        for sample, flag, group in zip(samples, is_test, groups, strict=True)
    ]


def _merge_views(samples: list[Sample], scan: DatasetScan) -> list[str]:
    """Return, for each sample, the smallest of the groups that shared camera views connect with its own."""
    groups = {(sample.path, sample.group): None for sample in samples}
    ids = cluster_views(decode_fingerprints(scan.video_indexes[path].fingerprint for path, _ in groups)).tolist()
    first_groups: dict[int, str] = {}
    keys = [[group, first_groups.setdefault(view_id, group)] for (_, group), view_id in zip(groups, ids, strict=True)]
    views = {group: view for (group, _), view in zip(keys, merge_groups(keys), strict=True)}
    return [views[sample.group] for sample in samples]


def _find_dominant_views(samples: list[Sample], views: list[str]) -> set[str]:
    """Return the `views` that hold nearly all clips of a class, in several groups."""
    class_sizes = Counter(sample.class_name for sample in samples)
    groups = defaultdict(list)
    for sample, view in zip(samples, views, strict=True):
        groups[view, sample.class_name].append(sample.group)
    return {
        view
        for (view, class_name), names in groups.items()
        if len(names) > _MAX_VIEW_FRACTION * class_sizes[class_name] and len(set(names)) > 1
    }


def _select_last_clips(samples: list[Sample], units: list[str], fraction: float) -> list[bool]:
    """Select the last `fraction` of each class's distinct clips, which `units` identify."""
    starts: dict[str, dict[str, float]] = defaultdict(dict)
    for sample, unit in zip(samples, units, strict=True):
        assert sample.metadata
        starts[sample.class_name][unit] = sample.metadata.start_fraction
    selected: set[str] = set()
    for class_starts in starts.values():
        count = min(max(round(fraction * len(class_starts)), 1), len(class_starts) - 1)
        selected.update(sorted(class_starts, key=class_starts.__getitem__, reverse=True)[:count])
    return [unit in selected for unit in units]
