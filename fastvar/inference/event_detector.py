"""Incremental conversion of sliding-window class probabilities to labeled time segments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from fastvar.structures.samples import BACKGROUND
from fastvar.structures.timeline import LOW_CONFIDENCE, Segment, TimelineSettings

_TIME_DECIMALS = 6
_DECISIVE_PROBABILITY = 0.9  # from which a window's label does not wait for the next window
_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Event:
    """The start or the end of `segment`. At its start, `segment.end` and `segment.confidence` are provisional."""

    kind: Literal["start", "end"]
    segment: Segment


class _Window(NamedTuple):
    start: float
    end: float
    probabilities: np.ndarray  # [K]
    reason: str | None

    @property
    def center(self) -> float:
        return (self.start + self.end) / 2


class _Smoother:
    """A hidden Markov model over the classes, decoded with a lag of at most one window."""

    def __init__(self, settings: TimelineSettings) -> None:
        self.settings = settings
        transitions = np.array(settings.transitions)
        self._self_transitions = transitions.diagonal()
        successors = transitions - np.diag(self._self_transitions)
        self._successors = successors / successors.sum(1, keepdims=True)
        self._decisive_probabilities = np.maximum(
            _DECISIVE_PROBABILITY, settings.start_thresholds or np.full(len(transitions), settings.threshold)
        )
        self._class_weights = np.exp(
            [settings.background_bias * (name == settings.background) for name in settings.classes]
        )
        self._latest: _Window | None = None  # with the probabilities given all windows so far
        self._is_pending = False  # whether `_latest` has yet to be returned

    def add_window(self, window: _Window) -> list[_Window]:
        """Return the windows whose smoothed probabilities `window` makes final."""
        latest, windows = self._latest, []
        step_count = (window.center - latest.center) / self.settings.transition_seconds if latest else 1.0
        # Windows that overlap more than in training share more of their evidence.
        exponent = 0.0 if window.reason else min(step_count, 1.0)
        probabilities = window.probabilities.clip(min=_MIN_PROBABILITY) ** self.settings.logit_scale
        probabilities = (probabilities * self._class_weights) ** exponent
        if latest:
            self_transitions = self._self_transitions**step_count
            transitions = np.diag(self_transitions) + (1 - self_transitions)[:, None] * self._successors
            if self._is_pending:
                windows.append(_normalize_window(latest, latest.probabilities * (transitions @ probabilities)))
            probabilities = probabilities * (latest.probabilities @ transitions)
        self._latest = _normalize_window(window, probabilities)
        self._is_pending = not (window.reason or (self._latest.probabilities >= self._decisive_probabilities).any())
        return windows if self._is_pending else [*windows, self._latest]

    def flush_windows(self) -> list[_Window]:
        """Return the pending window, if any, and reset the state."""
        latest, self._latest = self._latest, None
        return [latest] if latest and self._is_pending else []


def _normalize_window(window: _Window, weights: np.ndarray) -> _Window:
    return window._replace(probabilities=weights / weights.sum())


class EventDetector:
    """Labels windows by `settings`, and merges runs of equal labels into segments.

    The segments partition the time from the start of the first window to the end of the last. A window's label is
    final once it, or at the latest the next window, has been added. Memory use is constant.
    """

    def __init__(self, settings: TimelineSettings) -> None:
        self.settings = settings
        self._smoother = _Smoother(settings) if settings.transitions else None
        self._center_seconds = -np.inf  # of the latest window that was added
        self._window: _Window | None = None  # the latest labeled window
        self._window_confidence: float | None = None
        self._segment: Segment | None = None  # the open segment, up to where the time of `_window` begins

    def add_window(
        self, start_seconds: float, end_seconds: float, probabilities: Sequence[float], reason: str | None = None
    ) -> list[Event]:
        """Add the class `probabilities` [K] of the next window, and return the events that it decides.

        A window with a `reason` has no label. Windows may be unevenly spaced.

        Raises:
            ValueError: If the window is empty, or its center does not follow the previous window's.
        """
        window = _Window(start_seconds, end_seconds, np.array(probabilities, np.float64), reason)
        if not (start_seconds < end_seconds and window.center > self._center_seconds):
            raise ValueError(f"window [{start_seconds}, {end_seconds}) is empty or out of order")
        if len(probabilities) != len(self.settings.classes):
            raise ValueError(f"expected {len(self.settings.classes)} probabilities, got {len(probabilities)}")
        self._center_seconds = window.center
        windows = self._smoother.add_window(window) if self._smoother else [window]
        return [event for window in windows for event in self._label_window(window)]

    def flush_events(self) -> list[Event]:
        """Return the remaining events, of which the last ends with the last window, and reset the detector."""
        windows = self._smoother.flush_windows() if self._smoother else []
        events = [event for window in windows for event in self._label_window(window)]
        if self._window:
            events.append(Event("end", self._extend_segment(self._window.end)))
        self._center_seconds, self._window, self._segment = -np.inf, None, None
        return events

    def _label_window(self, window: _Window) -> list[Event]:
        label, confidence, reason = self._select_label(window)
        segment = self._extend_segment(self._locate_boundary(self._window, window)) if self._window else None
        self._window, self._window_confidence = window, confidence
        if segment and (segment.label, segment.reason) == (label, reason):
            self._segment = segment
            return []
        start = segment.end if segment else round(window.start, _TIME_DECIMALS)
        self._segment = Segment(start, start, label, confidence, reason)
        return [*([Event("end", segment)] if segment else []), Event("start", self._segment)]

    def _select_label(self, window: _Window) -> tuple[str | None, float | None, str | None]:
        """Return the label, the confidence and the reason."""
        if window.reason:
            return None, None, window.reason
        settings, index = self.settings, int(window.probabilities.argmax())
        label, probability, threshold = settings.classes[index], float(window.probabilities[index]), settings.threshold
        if settings.start_thresholds and not (self._segment and self._segment.label == label):
            threshold = max(threshold, settings.start_thresholds[index])
        if probability >= threshold and label != settings.background:
            return label, probability, None
        reason = BACKGROUND if probability >= threshold else LOW_CONFIDENCE
        return None, None, reason if settings.has_reasons else None

    def _locate_boundary(self, previous: _Window, window: _Window) -> float:
        """Return the time between the centers at which the smoothed probabilities cross, or else their midpoint."""
        old_index, new_index = previous.probabilities.argmax(), window.probabilities.argmax()
        if not self._smoother or old_index == new_index or previous.reason or window.reason:
            return (previous.center + window.center) / 2
        old_margin = previous.probabilities[old_index] - previous.probabilities[new_index]
        new_margin = window.probabilities[new_index] - window.probabilities[old_index]
        fraction = min(max(old_margin / (old_margin + new_margin), 0.25), 0.75)  # no segment may be empty
        return float(previous.center + fraction * (window.center - previous.center))

    def _extend_segment(self, end_seconds: float) -> Segment:
        """Return the open segment, with the latest labeled window covering the time up to `end_seconds`."""
        assert self._segment
        segment, end, confidence = self._segment, round(end_seconds, _TIME_DECIMALS), self._window_confidence
        if confidence is not None and segment.confidence is not None and end > segment.start:
            added_fraction = (end - segment.end) / (end - segment.start)
            confidence = segment.confidence + (confidence - segment.confidence) * added_fraction
        return replace(segment, end=end, confidence=confidence)
