"""Metrics of detected events against the true events of recordings.

Frame accuracy with background and event F1 follow MS-TCN's evaluation, and average precision ActivityNet's.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any

import numpy as np

from fastvar.structures.timeline import Recording, Segment
from fastvar.utils.console import escape_text

OVERLAPS = (0.1, 0.25, 0.5)  # the minimum intersection over union of a match; recall and delay use the first
_MIN_TRUE_FRACTION = 0.1  # a detection with less of its duration in true events of its class is a false alarm
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Detection:
    """A predicted event. Times are in seconds from the first frame."""

    start: float
    end: float
    label: str
    confidence: float
    detected_at: float  # the end of the window that decided its start


@dataclass(frozen=True)
class Comparison:
    """A `recording` with E true events, and its D `detections`, which are in order and do not overlap."""

    recording: Recording
    detections: tuple[Detection, ...]

    @cached_property
    def intersections(self) -> np.ndarray:
        """The seconds [D, E] that a detection shares with a true event of its class."""
        events = self.recording.events
        labels = np.array([detection.label for detection in self.detections], object)
        is_same_class = labels[:, None] == np.array([event.label for event in events], object)
        return _compute_intersections(_stack_intervals(self.detections), _stack_intervals(events)) * is_same_class

    @cached_property
    def overlaps(self) -> np.ndarray:
        """The intersection over union [D, E], which is 0 for different classes."""
        durations = np.diff(_stack_intervals(self.detections)) + np.diff(_stack_intervals(self.recording.events)).T
        return self.intersections / (durations - self.intersections)

    def match_events(self, overlap: float) -> dict[int, int]:
        """Return, by event index, the index of the first detection that overlaps it best, by `overlap` or more."""
        matches: dict[int, int] = {}
        for index, overlaps in enumerate(self.overlaps):
            if overlaps.max(initial=0) >= overlap - _TOLERANCE:
                matches.setdefault(int(overlaps.argmax()), index)
        return matches

    def list_misses(self) -> list[Segment]:
        """Return the true events that no detection matches at the smallest of `OVERLAPS`."""
        matches = self.match_events(OVERLAPS[0])
        return [event for index, event in enumerate(self.recording.events) if index not in matches]

    def list_false_alarms(self) -> list[Detection]:
        """Return the detections that lie almost wholly outside the true events of their class."""
        pairs = zip(self.detections, self.intersections.sum(1), strict=True)
        return [item for item, seconds in pairs if seconds < _MIN_TRUE_FRACTION * (item.end - item.start)]


def compute_timeline_metrics(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """Return the metrics of `comparisons` as JSON values, with fractions from 0 to 1. An undefined one is None."""
    seconds = sum(item.recording.end - item.recording.start for item in comparisons)
    labeled_seconds = correct_seconds = correct_background_seconds = 0.0
    for item in comparisons:
        events, detections = _stack_intervals(item.recording.events), _stack_intervals(item.detections)
        labeled_seconds += _measure_union(events)
        correct_seconds += float(item.intersections.sum())
        occupied_seconds = _measure_union(np.concatenate([events, detections]))
        correct_background_seconds += item.recording.end - item.recording.start - occupied_seconds
    per_class = _compute_class_metrics(comparisons, seconds)
    event_count, detection_count, false_alarm_count = (
        sum(metrics[key] for metrics in per_class.values()) for key in ("events", "detections", "false_alarms")
    )
    match_counts = {overlap: sum(len(item.match_events(overlap)) for item in comparisons) for overlap in OVERLAPS}
    precisions = [metrics["average_precision"] for metrics in per_class.values() if metrics["events"]]
    delays = [delay for values in _compute_delays(comparisons).values() for delay in values]
    return {
        "frame_accuracy": _divide(correct_seconds, labeled_seconds),
        "frame_accuracy_with_background": _divide(correct_seconds + correct_background_seconds, seconds),
        "event_f1": {str(key): _divide(2 * n, event_count + detection_count) for key, n in match_counts.items()},
        "map": fmean(value for row in precisions for value in row.values()) if precisions else None,
        "map_by_overlap": {key: fmean(row[key] for row in precisions) for key in map(str, OVERLAPS) if precisions},
        "recall": _divide(match_counts[OVERLAPS[0]], event_count),
        "false_alarms_per_hour": _divide(3600 * false_alarm_count, seconds),
        "detection_delay_seconds": median(delays) if delays else None,
        "recordings": len({item.recording.video.path for item in comparisons}),
        "seconds": seconds,
        "events": event_count,
        "false_alarms": false_alarm_count,
        "per_class": per_class,
    }


def _compute_class_metrics(comparisons: Sequence[Comparison], seconds: float) -> dict[str, dict[str, Any]]:
    counts: dict[Any, dict[str, int]] = defaultdict(lambda: {"events": 0, "detections": 0, "false_alarms": 0})
    for item in comparisons:
        for event in item.recording.events:
            counts[event.label]["events"] += 1
        for key, detections in (("detections", item.detections), ("false_alarms", tuple(item.list_false_alarms()))):
            for detection in detections:
                counts[detection.label][key] += 1
    delays, rankings = _compute_delays(comparisons), defaultdict(list)
    for index, item in enumerate(comparisons):
        for detection, overlaps in zip(item.detections, item.overlaps, strict=True):
            rankings[detection.label].append((detection.confidence, index, overlaps))
    return {
        name: count
        | {
            "recall": _divide(len(delays[name]), count["events"]),
            "false_alarms_per_hour": _divide(3600 * count["false_alarms"], seconds),
            "detection_delay_seconds": median(delays[name]) if delays[name] else None,
            "average_precision": {
                str(overlap): _compute_average_precision(rankings[name], count["events"], overlap)
                for overlap in OVERLAPS
            },
        }
        for name, count in sorted(counts.items())
    }


def _compute_delays(comparisons: Sequence[Comparison]) -> dict[str, list[float]]:
    """Return, by class, the seconds from the start of each matched event to its detection."""
    delays = defaultdict(list)
    for item in comparisons:
        for event_index, detection_index in item.match_events(OVERLAPS[0]).items():
            detection = item.detections[detection_index]
            delays[detection.label].append(max(0.0, detection.detected_at - item.recording.events[event_index].start))
    return delays


def _compute_average_precision(
    detections: list[tuple[float, int, np.ndarray]], event_count: int, overlap: float
) -> float | None:
    """`detections` of one class each have a confidence, a recording's index, and the overlaps with its events."""
    matched, is_match = set(), []
    for _, recording_index, overlaps in sorted(detections, key=lambda detection: -detection[0]):
        indices = sorted(np.flatnonzero(overlaps >= overlap - _TOLERANCE), key=overlaps.__getitem__)
        keys = [(recording_index, index) for index in indices if (recording_index, index) not in matched]
        matched.update(keys[-1:])
        is_match.append(bool(keys))
    precisions = np.cumsum(is_match) / np.arange(1, len(is_match) + 1)
    return _divide(float(np.maximum.accumulate(precisions[::-1])[::-1] @ np.array(is_match)), event_count)


def _stack_intervals(segments: Sequence[Segment | Detection]) -> np.ndarray:
    return np.array([(segment.start, segment.end) for segment in segments], np.float64).reshape(-1, 2)


def _compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (np.minimum(first[:, 1:], second[:, 1]) - np.maximum(first[:, :1], second[:, 0])).clip(min=0)


def _measure_union(intervals: np.ndarray) -> float:
    starts, ends = intervals[np.argsort(intervals[:, 0])].T
    previous_ends = np.maximum.accumulate(np.append(-np.inf, ends))[:-1]
    return float((ends - np.maximum(starts, previous_ends)).clip(min=0).sum())


def _divide(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def _format_value(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)


def format_timeline_metrics(metrics: dict[str, Any]) -> str:
    """Return the main `metrics` of `compute_timeline_metrics` as text."""
    seconds, total_seconds = metrics["seconds"], metrics.get("total_seconds", 0)
    duration = f"{seconds / 60:.1f} min" + (f" of {total_seconds / 60:.1f}" if total_seconds > seconds + 1 else "")
    accuracy, overall = (
        _format_value(metrics[key], ".1%") for key in ("frame_accuracy", "frame_accuracy_with_background")
    )
    scores = ", ".join(f"{_format_value(value, '.2f')} at {key}" for key, value in metrics["event_f1"].items())
    lines = {
        "timeline": f"{metrics['events']} events in {metrics['recordings']} recordings, {duration}",
        "frame accuracy": f"{accuracy} of labeled time, {overall} of all time",
        "event F1": scores,
        "mAP": _format_value(metrics["map"], ".2f"),
        "event recall": _format_value(metrics["recall"], ".1%"),
        "false alarms": f"{_format_value(metrics['false_alarms_per_hour'], '.1f')} per hour",
        "detection delay": f"{_format_value(metrics['detection_delay_seconds'], '.1f')} s (median)",
    }
    return "\n".join(f"{label:<20} {value}" for label, value in lines.items())


def format_event_table(metrics: dict[str, Any]) -> str:
    """Return the per-class `metrics` of `compute_timeline_metrics` as a text table."""
    width = max(len(name) for name in ("class", *map(escape_text, metrics["per_class"])))
    lines = [f"{'class':<{width}}  events  recall  false alarms/h  delay (s)"]
    for name, row in metrics["per_class"].items():
        recall, delay = _format_value(row["recall"], ".1%"), _format_value(row["detection_delay_seconds"], ".1f")
        rate = _format_value(row["false_alarms_per_hour"], ".1f")
        lines.append(f"{escape_text(name):<{width}}  {row['events']:>6}  {recall:>6}  {rate:>14}  {delay:>9}")
    return "\n".join(lines)
