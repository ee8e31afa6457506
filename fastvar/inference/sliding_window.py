"""Overlapping windows over a recording or a stream. One forward-only planner serves both."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from fastvar.data.multi_stream import PlannedVideo, plan_video
from fastvar.data.reader import ClipReader
from fastvar.structures.samples import TIMESTAMP_TOLERANCE_SECONDS
from fastvar.video.correction.timestamps import find_interval_frames, is_hold_ambiguous
from fastvar.video.forward.buffer import BufferedSource, FrameBuffer
from fastvar.video.forward.clock import StreamFormat
from fastvar.video.source import VideoSource


class Window(NamedTuple):
    """The time [start, end) in seconds, and the indices [first, stop) of its frames."""

    start: float
    end: float
    first: int
    stop: int


class StreamWindow(NamedTuple):
    """A `window` of a stream, whose indices count from the stream's first frame, and the `video` of its frames."""

    window: Window
    video: BufferedSource


class WindowPlanner:
    """Plans windows of `window_seconds` that start every `step_seconds`, for frames `frame_interval` seconds apart."""

    def __init__(self, window_seconds: float, step_seconds: float, frame_interval: float) -> None:
        # Shorter windows or steps would only repeat the same frames.
        self.window_seconds = max(window_seconds, frame_interval)
        self.step_seconds = max(step_seconds, frame_interval / 2)
        self._window_count = 0

    @property
    def next_start(self) -> float:
        """The start of the next window in seconds, unless the video ends first."""
        return self._window_count * self.step_seconds

    def is_window_complete(self, timestamp: float) -> bool:
        """Return whether a frame at `timestamp` follows all frames of the next window."""
        return timestamp >= self.next_start + self.window_seconds - TIMESTAMP_TOLERANCE_SECONDS

    def take_window(self, video: VideoSource) -> Window:
        """Return the next window, with indices into `video`, and advance by one step."""
        window = self._create_window(video, self.next_start)
        self._window_count += 1
        return window

    def take_remaining_windows(self, video: VideoSource) -> Iterator[Window]:
        """Yield the windows up to the end of `video`. The last one ends with it."""
        last_start = max(0.0, video.end_seconds - self.window_seconds)
        while self.next_start < last_start - TIMESTAMP_TOLERANCE_SECONDS:
            yield self.take_window(video)
        if not self._window_count or last_start > (self._window_count - 1) * self.step_seconds:
            yield self._create_window(video, last_start)

    def _create_window(self, video: VideoSource, start: float) -> Window:
        end = start + self.window_seconds
        first, stop = find_interval_frames(video.timestamps, video.end_seconds, start, end)
        if stop - first < 2 and not (first < stop and video.slice_frames(first, stop).is_still):
            stop = max(stop, min(2, len(video)))  # flow needs two frames, unless one is held
            first = max(0, stop - 2)
        return Window(start, min(end, video.end_seconds), first, stop)


class WindowStream:
    """Turns frames into windows as they arrive, and holds only the frames of the latest window and after.

    Args:
        window_seconds: The length of a window.
        step_seconds: The time between the starts of windows.
        stream_format: Gives the nominal frame interval and the pixel aspect.
        path: Names the stream in errors.
        is_real_time: Whether a window never waits for the later frames that show if its first frame is held.
    """

    def __init__(
        self,
        window_seconds: float,
        step_seconds: float,
        stream_format: StreamFormat,
        path: Path | None = None,
        is_real_time: bool = False,
    ) -> None:
        self.buffer = FrameBuffer(stream_format.pixel_aspect, path)
        self._planner = WindowPlanner(window_seconds, step_seconds, stream_format.nominal_interval)
        self._is_real_time = is_real_time

    def add_frame(self, timestamp: float, frame: av.VideoFrame) -> Iterator[StreamWindow]:
        """Add `frame` at `timestamp`, in increasing seconds from 0, and yield the windows that it completes."""
        self.buffer.add_frame(timestamp, frame)
        while self._planner.is_window_complete(timestamp):
            video = BufferedSource(self.buffer, np.inf)
            if not self._is_real_time and is_hold_ambiguous(video.timestamps, self._planner.next_start):
                return
            result = self._slice_window(video, self._planner.take_window(video))
            # The last window may start just after this one, and a window may borrow two earlier frames.
            self.buffer.release_frames(result.window.first - 2)
            yield result

    def flush_windows(self, end_seconds: float) -> Iterator[StreamWindow]:
        """Yield the remaining windows of a stream that ends at `end_seconds`."""
        if self.buffer.frames:
            video = BufferedSource(self.buffer, end_seconds)
            yield from (self._slice_window(video, window) for window in self._planner.take_remaining_windows(video))

    def _slice_window(self, video: BufferedSource, window: Window) -> StreamWindow:
        first, stop, offset = window.first, window.stop, self.buffer.offset
        return StreamWindow(window._replace(first=offset + first, stop=offset + stop), video.slice_frames(first, stop))


def plan_windows(video: VideoSource, window_seconds: float, step_seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """Cover `video` with W windows. The last window ends with the video.

    Returns:
        The [first, stop) frame indices [W, 2] and the [start, end) times in seconds [W, 2].
    """
    planner = WindowPlanner(window_seconds, step_seconds, video.end_seconds / len(video))
    windows = np.array(list(planner.take_remaining_windows(video)))
    return windows[:, 2:].astype(np.int64), windows[:, :2]


def create_sliding_windows(
    video: VideoSource, window_seconds: float, step_seconds: float, readers: Sequence[ClipReader]
) -> tuple[list[list[float]], Iterator[PlannedVideo]]:
    """Return each window's [start, end) in seconds, and an iterator over the windows that decodes `video` once.

    A window buffers only the frames that its plans for `readers` read.
    """
    frame_ranges, intervals = plan_windows(video, window_seconds, step_seconds)
    requests, window_plans = [], []
    for first, stop in frame_ranges.tolist():
        window, plans = plan_video(readers, video.slice_frames(first, stop))
        frame_indices: set[int] = set()
        for reader, plan in zip(readers, plans, strict=True):
            frame_indices.update(reader.sampler.list_frame_indices(window, plan))
        requests.append((first, stop, sorted(frame_indices)))
        window_plans.append(plans)
    return intervals.tolist(), map(PlannedVideo, _share_frame_caches(video.iter_windows(requests)), window_plans)


def _share_frame_caches(windows: Iterator[VideoSource]) -> Iterator[VideoSource]:
    """Let each of `windows` reuse the flow that earlier ones solved, also where there is no disk cache."""
    caches: dict[int, dict] = {}
    for window in windows:
        caches = defaultdict(dict, {index: cache for index, cache in caches.items() if index >= window.frame_offset})
        window.frame_caches = caches
        yield window
