"""The report's data about the timelines of the test recordings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fastvar.metrics.temporal import Comparison, Detection
from fastvar.reporting.html.examples import render_film_strip
from fastvar.structures.samples import Sample
from fastvar.structures.timeline import Segment

MAX_RECORDING_COUNT = 100
MAX_ERROR_COUNT = 6  # of each kind
_GOLDEN_ANGLE_DEGREES = 137.5


@dataclass(frozen=True)
class EventError:
    """A false alarm or a missed event of the class `label`."""

    sample: Sample
    label: str | None
    probability: float | None  # None for a miss
    image_url: str | None


@dataclass(frozen=True)
class TimelineReport:
    """The first recordings, the worst errors in all of them, and a CSS color for each class."""

    comparisons: Sequence[Comparison]
    omitted_count: int
    false_alarms: list[EventError]
    misses: list[EventError]
    colors: dict[str, str]


def render_timelines(comparisons: Sequence[Comparison]) -> TimelineReport:
    """Return the report of `comparisons`, with the most confident false alarms and the longest misses."""
    false_alarms = [(item, detection) for item in comparisons for detection in item.list_false_alarms()]
    false_alarms.sort(key=lambda pair: -pair[1].confidence)
    misses = [(item, event) for item in comparisons for event in item.list_misses()]
    misses.sort(key=lambda pair: pair[1].start - pair[1].end)
    labels = {
        str(e.label) for item in comparisons for events in (item.recording.events, item.detections) for e in events
    }
    colors = {
        label: f"hsl({(200 + index * _GOLDEN_ANGLE_DEGREES) % 360:.0f} 65% {(38, 55, 70)[index % 3]}%)"
        for index, label in enumerate(sorted(labels))
    }
    return TimelineReport(
        comparisons[:MAX_RECORDING_COUNT],
        max(0, len(comparisons) - MAX_RECORDING_COUNT),
        [_render_error(*pair) for pair in false_alarms[:MAX_ERROR_COUNT]],
        [_render_error(*pair) for pair in misses[:MAX_ERROR_COUNT]],
        colors,
    )


def _render_error(comparison: Comparison, event: Segment | Detection) -> EventError:
    sample = replace(comparison.recording.video, seconds=(event.start, event.end))
    return EventError(sample, event.label, event.confidence, render_film_strip(sample))
