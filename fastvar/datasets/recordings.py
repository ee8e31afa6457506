"""Joins the time ranges of a data set into the continuous recordings that they annotate."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from fastvar.structures.samples import Dataset, Sample, get_clip_key
from fastvar.structures.timeline import Recording, Segment
from fastvar.utils.errors import VideoError
from fastvar.video.factory import open_video
from fastvar.video.source import VideoSource

_MAX_RANGE_FRACTION = 0.9  # of its video; a longer range is a trimmed clip


def has_time_ranges(samples: Sequence[Sample]) -> bool:
    """Return whether most of `samples` are parts of longer videos."""
    fractions = [s.metadata.end_fraction - s.metadata.start_fraction for s in samples if s.metadata]
    return 2 * sum(fraction < _MAX_RANGE_FRACTION for fraction in fractions) > len(samples)


def list_recordings(dataset: Dataset, samples: Sequence[Sample], background: str | None) -> list[Recording]:
    """Return the parts of the readable videos that `samples`, one split of `dataset`, annotate.

    A video is divided where it has clips of another split, or leaked ones. A gap belongs to the clip that follows it,
    or else to the last, so the recordings of different splits never overlap. Clips of `background` are no events.
    """
    keys, rows_by_path = set(map(get_clip_key, samples)), defaultdict(list)
    for sample in samples:
        rows_by_path[sample.path].append((sample, True))
    for sample in dataset.inputs.values():
        if sample.path in rows_by_path and get_clip_key(sample) not in keys:
            rows_by_path[sample.path].append((sample, False))
    recordings: list[Recording] = []
    for rows in rows_by_path.values():
        with suppress(VideoError):
            recordings += _divide_video(rows, dataset.classes, background)
    return recordings


def _divide_video(rows: list[tuple[Sample, bool]], classes: list[str], background: str | None) -> Iterator[Recording]:
    """`rows` are all clips of one video, each with whether it is of the requested split."""
    whole_video = replace(rows[0][0], seconds=None, frames=None)
    video = open_video(whole_video)
    timed_rows = sorted(((*_get_interval(row[0], video), *row) for row in rows), key=lambda row: row[:2])
    runs = [list(run) for _, run in groupby(timed_rows, lambda row: row[3])]
    start = 0.0
    for index, run in enumerate(runs):
        run_end = max(row[1] for row in run)
        end = min(run_end, runs[index + 1][0][0]) if index + 1 < len(runs) else video.end_seconds
        if not run[0][3]:
            start = max(start, run_end)
        elif start < end:
            events = [Segment(row[0], row[1], classes[row[2].label], None) for row in run]
            frame_seconds = video.end_seconds / len(video)
            merged = _merge_events([event for event in events if event.label != background], frame_seconds / 2)
            yield Recording(whole_video, 0, video.end_seconds, merged).select_interval(start, end)


def _get_interval(sample: Sample, video: VideoSource) -> tuple[float, float]:
    if sample.frames:
        start, end = (float(video.timestamps[i]) if i < len(video) else video.end_seconds for i in sample.frames)
    else:
        start, end = sample.seconds or (0.0, video.end_seconds)
    return start, min(end, video.end_seconds)


def _merge_events(events: list[Segment], max_gap_seconds: float) -> tuple[Segment, ...]:
    """Join the `events` of one class, which are sorted by start, where they overlap or touch."""
    merged: list[Segment] = []
    latest_indices: dict[str | None, int] = {}
    for event in events:
        index = latest_indices.get(event.label)
        if index is not None and event.start <= merged[index].end + max_gap_seconds:
            merged[index] = replace(merged[index], end=max(merged[index].end, event.end))
        elif event.start < event.end:
            latest_indices[event.label] = len(merged)
            merged.append(event)
    return tuple(merged)
