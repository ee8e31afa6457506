"""Events from frames that arrive one at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import av
import numpy as np
from torch import Tensor

from fastvar.inference.event_detector import Event, EventDetector
from fastvar.inference.sliding_window import StreamWindow, WindowStream
from fastvar.inference.window_scoring import WindowScorer
from fastvar.utils.errors import UserError
from fastvar.video.forward.clock import StreamFormat


@dataclass(frozen=True)
class LiveEvent:
    """The start or the end of an action.

    Attributes:
        source: The source's name without credentials, or None for pushed frames.
        event: "start" or "end".
        label: The class name.
        time: Seconds from the source's first frame.
        confidence: The label's probability: in the first window at the start, and averaged over time at the end.
    """

    source: str | None
    event: Literal["start", "end"]
    label: str
    time: float
    confidence: float


def convert_events(events: Iterable[Event], source: str | None = None) -> list[LiveEvent]:
    """Return those `events` of `source` that have a label."""
    results = []
    for event in events:
        segment = event.segment
        if segment.label is not None and segment.confidence is not None:
            time = segment.start if event.kind == "start" else segment.end
            results.append(LiveEvent(source, event.kind, segment.label, time, segment.confidence))
    return results


class LiveDetector:
    """Finds the events of `Recognizer.timeline` in frames that arrive at `fps`. It skips no window."""

    def __init__(self, scorer: WindowScorer, fps: float) -> None:
        if not 0 < fps < math.inf:
            raise UserError(f"fps must be a number of frames a second above 0, not {fps}")
        self._scorer, self._fps, self._detector = scorer, fps, EventDetector(scorer.settings)
        self._reset_stream()

    def push_frame(self, frame: Tensor | np.ndarray) -> list[LiveEvent]:
        """Add a copy of `frame`, uint8 RGB [H, W, 3], and return the events that it decides, usually none.

        A frame of another size is scaled to that of the first.
        """
        pixels = np.array(frame.cpu().numpy() if isinstance(frame, Tensor) else frame, order="C")
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise UserError(f"frame must be uint8 RGB of shape [H, W, 3], not {pixels.dtype} {list(pixels.shape)}")
        timestamp = self._frame_count / self._fps
        self._frame_count += 1
        return self._detect_events(self._stream.add_frame(timestamp, av.VideoFrame.from_numpy_buffer(pixels, "rgb24")))

    def flush_events(self) -> list[LiveEvent]:
        """End the video, and return its remaining events. The next frame starts a new one at time 0."""
        events = self._detect_events(self._stream.flush_windows(self._frame_count / self._fps))
        self._reset_stream()
        return events + convert_events(self._detector.flush_events())

    def _reset_stream(self) -> None:
        settings, self._frame_count = self._scorer.settings, 0
        self._stream = WindowStream(settings.window_seconds, settings.step_seconds, StreamFormat(1 / self._fps))

    def _detect_events(self, windows: Iterable[StreamWindow]) -> list[LiveEvent]:
        results = self._scorer.score_windows(list(windows))
        return convert_events(event for scores in results for event in self._detector.add_window(*scores))
