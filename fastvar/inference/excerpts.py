"""Runs of consecutive windows over annotated recordings, for fitting and evaluating timelines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastvar.inference.event_detector import Event, EventDetector
from fastvar.inference.sliding_window import plan_windows
from fastvar.metrics.scores import Scores
from fastvar.metrics.temporal import Comparison, Detection
from fastvar.structures.samples import Sample, get_clip_key
from fastvar.structures.timeline import UNFAMILIAR, Recording, TimelineSettings
from fastvar.video.correction.timestamps import find_interval_frames
from fastvar.video.factory import open_video

ScoredWindow = tuple[float, float, Sequence[float], str | None]  # the arguments of `EventDetector.add_window`


@dataclass(frozen=True)
class Excerpt:
    """W consecutive windows of a timeline, and the `recording` that they cover."""

    recording: Recording
    intervals: np.ndarray  # [W, 2]: start and end, in seconds
    frame_ranges: np.ndarray  # [W, 2]: the indices of the first frame and of the one after the last
    labels: np.ndarray  # [W]: class indices, or -1 if the windows have not been labeled
    weight: float = 1.0  # the number of excerpts that it represents in a sample

    def __len__(self) -> int:
        return len(self.intervals)

    def list_samples(self) -> list[Sample]:
        """Return the windows as clips."""
        pairs = zip(self.frame_ranges.tolist(), self.labels.tolist(), strict=True)
        return [replace(self.recording.video, label=label, frames=tuple(frames)) for frames, label in pairs]

    def split_windows(self, max_count: int) -> list["Excerpt"]:
        """Return consecutive excerpts of at most `max_count` windows, whose recordings partition this one's."""
        parts = np.array_split(np.arange(len(self)), -(-len(self) // max_count))
        edges = self.compute_edges().tolist()
        return [
            Excerpt(
                self.recording.select_interval(edges[rows[0]], edges[rows[-1] + 1]),
                self.intervals[rows],
                self.frame_ranges[rows],
                self.labels[rows],
            )
            for rows in parts
        ]

    def compute_edges(self) -> np.ndarray:
        """Return the seconds [W + 1] that bound the time nearest to each window's center."""
        centers = self.intervals.mean(1)
        return np.concatenate([[self.recording.start], (centers[:-1] + centers[1:]) / 2, [self.recording.end]])


def plan_excerpts(recordings: Sequence[Recording], window_seconds: float, step_seconds: float) -> list[Excerpt]:
    """Return the windows of `predict --timeline` for each of `recordings` that has two frames, as if it were a file."""
    excerpts = []
    for recording in recordings:
        video = open_video(recording.video)
        first, stop = find_interval_frames(video.timestamps, video.end_seconds, recording.start, recording.end)
        if stop - first >= 2:
            video, offset = video.slice_frames(first, stop), float(video.timestamps[first])
            video.timestamps, video.end_seconds = video.timestamps - offset, video.end_seconds - offset
            frame_ranges, intervals = plan_windows(video, window_seconds, step_seconds)
            excerpts.append(Excerpt(recording, intervals + offset, frame_ranges + first, np.full(len(intervals), -1)))
    return excerpts


def list_scored_windows(excerpts: Sequence[Excerpt], scores: Scores) -> list[list[ScoredWindow]]:
    """Return the windows of each of `excerpts` that have a row in `scores`."""
    reasons = [UNFAMILIAR if is_unfamiliar else None for is_unfamiliar in scores.is_unfamiliar]
    rows = dict(zip(map(get_clip_key, scores.samples), zip(scores.probabilities, reasons, strict=True), strict=True))
    return [
        [
            (start, end, *rows[key])
            for (start, end), key in zip(item.intervals.tolist(), map(get_clip_key, item.list_samples()), strict=True)
            if key in rows
        ]
        for item in excerpts
    ]


def detect_events(recording: Recording, windows: Sequence[ScoredWindow], settings: TimelineSettings) -> Comparison:
    """Return the labeled segments that an `EventDetector` with `settings` finds in the `windows` of `recording`."""
    detections, detected_at = [], 0.0
    for seconds, event in _iterate_events(windows, settings):
        segment = event.segment
        start, end = max(segment.start, recording.start), min(segment.end, recording.end)
        if event.kind == "start":
            detected_at = seconds
        elif segment.label is not None and segment.confidence is not None and start < end:
            detections.append(Detection(start, end, segment.label, segment.confidence, detected_at))
    return Comparison(recording, tuple(detections))


def _iterate_events(windows: Sequence[ScoredWindow], settings: TimelineSettings) -> Iterator[tuple[float, Event]]:
    """Yield each event with the end of the window that decided it."""
    detector = EventDetector(settings)
    for window in windows:
        yield from ((window[1], event) for event in detector.add_window(*window))
    yield from ((windows[-1][1], event) for event in detector.flush_events())
