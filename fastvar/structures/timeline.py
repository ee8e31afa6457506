"""The records that describe a timeline, and the settings that produce one."""

from dataclasses import dataclass, replace

from fastvar.structures.samples import Sample

# The reasons for no label, besides `BACKGROUND`.
LOW_CONFIDENCE = "low confidence"
UNFAMILIAR = "unfamiliar"  # the footage is unlike anything in training

_PREFERRED_STEP_SECONDS = 2.0


@dataclass(frozen=True)
class Segment:
    """A time interval with one label. Times are in seconds from the first frame."""

    start: float
    end: float
    label: str | None  # None for a `reason`
    confidence: float | None  # the label's probability, averaged over time
    reason: str | None = None  # "background", "low confidence" or "unfamiliar"; None in models from before 0.4.0


@dataclass(frozen=True)
class TimelineSettings:
    """The windows of a timeline, and how their probabilities for K `classes` become segments."""

    classes: tuple[str, ...]
    window_seconds: float
    step_seconds: float
    background: str | None = None  # the class that yields no label
    threshold: float = 0.5  # the minimum probability of a label in every window
    start_thresholds: tuple[float, ...] = ()  # [K]: the minimum probability that starts an event; empty for none
    # [K, K]: the probability of the column's class `transition_seconds` after the row's; empty for no smoothing
    transitions: tuple[tuple[float, ...], ...] = ()
    transition_seconds: float = 1.0
    logit_scale: float = 1.0  # the weight of a window's scores against `transitions`
    background_bias: float = 0.0  # added to the scaled logit of `background` in smoothing: misses against false alarms
    has_reasons: bool = True  # whether background and low confidence are separate segments, each with its `reason`


def compute_step_seconds(window_seconds: float) -> float:
    """Return the step for `window_seconds`. Half a window and two steps, the longest delay, are within window + 2 s."""
    return min(max(_PREFERRED_STEP_SECONDS, window_seconds / 4), window_seconds / 2)


@dataclass(frozen=True)
class Recording:
    """A continuous part of a video with all of its true events. The time outside them is background."""

    video: Sample  # the whole video, with the group and split of this part
    start: float  # in seconds from the first frame, as is `end`
    end: float
    events: tuple[Segment, ...]  # by start. Those of one class neither overlap nor touch

    def select_interval(self, start: float, end: float) -> "Recording":
        """Return the part from `start` to `end` seconds, with its events truncated."""
        events = tuple(
            replace(event, start=max(event.start, start), end=min(event.end, end))
            for event in self.events
            if event.start < end and start < event.end
        )
        return Recording(self.video, start, end, events)
