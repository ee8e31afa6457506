"""The background class, and its samples from the unlabeled gaps in long recordings."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median

from fastvar.datasets.layouts.labels import get_label_indices
from fastvar.structures.samples import BACKGROUND, Sample
from fastvar.video.frame_index import VideoMetadata

_MAX_PER_LABELED_CLIP = 2  # limits the class imbalance when events are rare


def find_background_class(classes: list[str], setting: bool | str) -> str | None:
    """Return the one of `classes` that `setting`, the value of `data.background`, names, or else "background"."""
    name = setting if isinstance(setting, str) else BACKGROUND
    index = get_label_indices([name], classes)[name]
    return classes[index] if index >= 0 else None


def get_interval_seconds(sample: Sample, index: VideoMetadata) -> tuple[float, float]:
    """Return [start, end) of `sample` in the video with `index`. The end of a whole video is infinite."""
    if sample.frames:
        first, stop = sample.frames
        return first * index.duration_seconds / index.frame_count, stop * index.duration_seconds / index.frame_count
    return sample.seconds or (0.0, math.inf)


def create_background_samples(samples: list[Sample], indexes: Mapping[Path, VideoMetadata]) -> list[Sample]:
    """Return evenly spaced clips from the gaps between `samples`, in the videos that have `indexes`.

    They have the median duration of `samples`, so that duration does not predict the class.
    """
    recordings = defaultdict(list)
    for sample in samples:
        if index := indexes.get(sample.path):
            start, end = get_interval_seconds(sample, index)
            if start < index.duration_seconds:
                recordings[sample.path].append((start, min(end, index.duration_seconds), sample))
    if not recordings:
        return []
    clip_seconds = median(end - start for intervals in recordings.values() for start, end, _ in intervals)
    selected = []
    for path, intervals in recordings.items():
        intervals.sort(key=lambda interval: interval[:2])
        candidates = list(_tile_gaps(intervals, indexes[path].duration_seconds, clip_seconds))
        count = min(len(candidates), _MAX_PER_LABELED_CLIP * len(intervals))
        selected += [candidates[(2 * i + 1) * len(candidates) // (2 * count)] for i in range(count)]
    return selected


def _tile_gaps(intervals: list[tuple[float, float, Sample]], duration: float, clip_seconds: float) -> Iterator[Sample]:
    """Yield the clips that fit in each gap. Each has the split and group of the next interval, or else of the last."""
    gap_start = 0.0
    for start, end, sample in [*intervals, (duration, duration, intervals[-1][2])]:
        count = max(int((start - gap_start) / clip_seconds + 1e-6), 0)
        offset = gap_start + max(start - gap_start - count * clip_seconds, 0) / 2
        for i in range(count):
            seconds = (offset + i * clip_seconds, min(offset + (i + 1) * clip_seconds, start))
            yield replace(sample, class_name=BACKGROUND, seconds=seconds, frames=None, origin="")
        gap_start = max(gap_start, end)
