"""Assigns times to decoded frames: to all frames of a file at once, or to those of a stream as they arrive."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from fastvar.structures.samples import DEFAULT_FPS
from fastvar.video.correction.timestamps import (
    MAX_FILE_GAP_SECONDS,
    MAX_STREAM_GAP_SECONDS,
    estimate_frame_interval,
    is_held_duration,
    repair_timestamps,
)
from fastvar.video.forward.decoder import PacketTiming

LOOKAHEAD_FRAMES = 16  # exceeds the reordering of B-frames, and the runs of outliers that are repaired in isolation
_HISTORY_FRAMES = 32
_MAX_REGULAR_RATIO = 1.5  # between consecutive frame intervals
_RECENT_TIMESTAMP_COUNT = 4096  # their median interval is the duration of the last frame


@dataclass(frozen=True)
class StreamFormat:
    """What a container says about its video stream. Times are in seconds."""

    nominal_interval: float
    pixel_aspect: float = 1.0  # width / height of a stored pixel
    time_base: float = 0.0
    max_gap_seconds: float = MAX_STREAM_GAP_SECONDS  # a longer gap is a jump of the clock
    uses_dts: bool = False  # its only timestamps follow the stored order

    @classmethod
    def from_stream(cls, container: InputContainer, stream: av.VideoStream) -> Self:
        """Return the format of `stream` in `container`."""
        may_jump = container.format.flags & Flags.ts_discont.value
        return cls(
            float(1 / (stream.guessed_rate or DEFAULT_FPS)),
            float(stream.sample_aspect_ratio or 1),
            float(stream.time_base or 0),
            MAX_STREAM_GAP_SECONDS if may_jump else MAX_FILE_GAP_SECONDS,
            container.format.name == "avi",
        )

    def compute_timestamps(
        self, frame_timings: Sequence[PacketTiming], stored_timings: Sequence[PacketTiming]
    ) -> tuple[np.ndarray, bool]:
        """Return the result of `repair_timestamps` for `frame_timings`, given all packets' `stored_timings`."""
        pts, is_reordered = np.array([timing.pts for timing in frame_timings], float), False
        if self.uses_dts:
            pts = np.sort(np.array([timing.dts for timing in frame_timings], float))
        elif np.all(np.diff([timing.pts for timing in stored_timings]) >= 0):  # a muxer was not told of B-frames
            pts, is_reordered = np.sort(pts), bool(np.any(np.diff(pts) < 0))
        timestamps, is_repaired = repair_timestamps(pts, self.time_base, self.nominal_interval, self.max_gap_seconds)
        return timestamps, is_repaired or is_reordered

    def compute_end_seconds(self, timestamps: np.ndarray, last_timing: PacketTiming) -> float:
        """Return when the last of `timestamps` disappears. Its `last_timing` is trusted only for a pause."""
        seconds = last_timing.duration * self.time_base
        if seconds > MAX_FILE_GAP_SECONDS or not is_held_duration(seconds, timestamps, len(timestamps) - 1):
            seconds = estimate_frame_interval(np.diff(timestamps), self.nominal_interval)
        return float(timestamps[-1] + seconds)


class FrameClock:
    """Applies `stream_format.compute_timestamps` to the recent frames, so that a stream gets the times of its file.

    A frame at an irregular interval is delayed by `lookahead_frames`, which show whether it is an outlier.
    """

    def __init__(self, stream_format: StreamFormat, lookahead_frames: int = LOOKAHEAD_FRAMES) -> None:
        self._format, self._lookahead_frames = stream_format, lookahead_frames
        self._timings: deque[PacketTiming] = deque(maxlen=_HISTORY_FRAMES + lookahead_frames + 1)
        self._pending: deque[tuple[av.VideoFrame, bool]] = deque()  # each with whether it is irregular
        self._timestamps: deque[float] = deque(maxlen=_RECENT_TIMESTAMP_COUNT)
        self._latest_interval = stream_format.nominal_interval
        self._irregular_age = math.inf  # frames since the latest interval that may need repair

    def add_frame(self, frame: av.VideoFrame, timing: PacketTiming) -> list[tuple[float, av.VideoFrame]]:
        """Add the next `frame` in display order. Return the frames whose time is now final, in seconds from 0."""
        is_irregular = False
        self._timings.append(timing)
        self._irregular_age += 1
        if len(self._timings) > 1:
            interval = self._measure_interval(-1)
            if not 0 < interval <= min(_MAX_REGULAR_RATIO * self._latest_interval, self._format.max_gap_seconds):
                self._irregular_age = 0
                is_irregular = not all(math.isnan(self._get_stamp(timing)) for timing in self._timings)
            self._latest_interval = interval if interval > 0 else self._latest_interval
        self._pending.append((frame, is_irregular))
        frames = []
        while self._pending and (not self._pending[0][1] or len(self._pending) > self._lookahead_frames):
            frames.append(self._release_frame())
        return frames

    def flush_frames(self) -> list[tuple[float, av.VideoFrame]]:
        """Return the delayed frames with their times, at the end of the stream."""
        return [self._release_frame() for _ in range(len(self._pending))]

    def compute_end_seconds(self) -> float:
        """Return when the last frame disappears, after `flush_frames`."""
        return self._format.compute_end_seconds(np.array(self._timestamps), self._timings[-1])

    def _get_stamp(self, timing: PacketTiming) -> float:
        return timing.dts if self._format.uses_dts else timing.pts

    def _measure_interval(self, index: int) -> float:
        earlier, later = self._get_stamp(self._timings[index - 1]), self._get_stamp(self._timings[index])
        return (later - earlier) * self._format.time_base

    def _release_frame(self) -> tuple[float, av.VideoFrame]:
        index, timestamp = -len(self._pending), 0.0
        if self._timestamps and self._irregular_age > len(self._timings):
            timestamp = self._timestamps[-1] + self._measure_interval(index)
        elif self._timestamps:
            timestamps, _ = self._format.compute_timestamps(self._timings, sorted(self._timings))
            timestamp = self._timestamps[-1] + float(timestamps[index] - timestamps[index - 1])
        self._timestamps.append(timestamp)
        return timestamp, self._pending.popleft()[0]
