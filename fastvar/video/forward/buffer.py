"""Holds the recent frames of a stream, and presents them as a `VideoSource`."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from fastvar.video.container import get_plane_bytes
from fastvar.video.correction.levels import LevelMeter, LevelRange
from fastvar.video.correction.pixels import (
    FrameConverter,
    PixelFormat,
    deinterlace_frame,
    get_orientation,
    get_pixel_format,
    get_sensor_format,
)
from fastvar.video.correction.timestamps import LOCAL_INTERVAL_FRAMES
from fastvar.video.frame_batch import UPRIGHT, FrameBatch, allocate_planes, get_yuv_to_rgb_matrix
from fastvar.video.source import MAX_FRAME_SECONDS, VideoSource


class Corrections(NamedTuple):
    """How frames are converted. An index derives this from a whole file, and a buffer from the frames so far."""

    is_planar: bool
    is_interlaced: bool
    level_range: LevelRange | None


@dataclass(eq=False)
class _BufferedFrame:
    pixels: av.VideoFrame
    is_deinterlaced: bool = False
    cache: dict = field(default_factory=dict)


class FrameBuffer:
    """The frames of a stream from the first that is still needed, with the timestamps of some before it.

    Args:
        pixel_aspect: Width / height of a stored pixel.
        path: Names the stream in errors.

    Attributes:
        offset: The index in the stream of `timestamps[0]`.
    """

    def __init__(self, pixel_aspect: float = 1.0, path: Path | None = None) -> None:
        self.pixel_aspect, self.path, self.offset = pixel_aspect, path, 0
        self.timestamps: deque[float] = deque()
        self.clamped_timestamps: deque[float] = deque()
        self.frames: deque[_BufferedFrame] = deque()  # of the last `timestamps`
        self.orientation, self.corrections = UPRIGHT, Corrections(True, False, None)
        self.pixel_format: PixelFormat | None = None  # of the first frame, to whose size the others are scaled
        self._level_meter = LevelMeter()

    @property
    def size_bytes(self) -> int:
        """The memory that the frames occupy, if all have the size of the latest."""
        return len(self.frames) * sum(plane.buffer_size for plane in self.frames[-1].pixels.planes)

    def add_frame(self, timestamp: float, frame: av.VideoFrame) -> None:
        """Append `frame`, whose `timestamp` in seconds exceeds the previous one."""
        pixel_format, clamped = get_pixel_format(frame), 0.0
        if self.pixel_format is None:
            self.pixel_format, self.orientation = pixel_format, get_orientation(frame)
        else:
            clamped = self.clamped_timestamps[-1] + min(timestamp - self.timestamps[-1], MAX_FRAME_SECONDS)
        if get_sensor_format(self.pixel_format.name):
            self._level_meter.add_frame(FrameConverter(frame.width, frame.height).convert_to_samples(frame))
        self.corrections = Corrections(
            self.corrections.is_planar and pixel_format == self.pixel_format and pixel_format.is_planar,
            self.corrections.is_interlaced or frame.interlaced_frame,
            self._level_meter.get_level_range(),
        )
        self.timestamps.append(timestamp)
        self.clamped_timestamps.append(clamped)
        self.frames.append(_BufferedFrame(frame))

    def release_frames(self, first_index: int) -> None:
        """Drop the frames before `first_index` in the stream. Sources that were created earlier keep theirs."""
        while len(self.frames) > self.offset + len(self.timestamps) - first_index:
            self.frames.popleft()
        while len(self.timestamps) > len(self.frames) + LOCAL_INTERVAL_FRAMES:
            self.timestamps.popleft()
            self.clamped_timestamps.popleft()
            self.offset += 1


class BufferedSource(VideoSource):
    """A snapshot of `buffer`, whose last frame disappears at `end_seconds`. Released frames cannot be read."""

    def __init__(self, buffer: FrameBuffer, end_seconds: float) -> None:
        assert buffer.pixel_format
        self.path, self.corrections = buffer.path, buffer.corrections
        self._format, self._orientation = buffer.pixel_format, buffer.orientation
        self.timestamps, self.end_seconds = np.array(buffer.timestamps), end_seconds
        self.clamped_timestamps = np.array(buffer.clamped_timestamps)
        self.width, self.height, self.pixel_aspect = self._format.width, self._format.height, buffer.pixel_aspect
        if self._orientation.transpose:
            self.width, self.height, self.pixel_aspect = self.height, self.width, 1 / self.pixel_aspect
        self._frames = dict(enumerate(buffer.frames, len(buffer.timestamps) - len(buffer.frames)))
        self.frame_caches = {index: frame.cache for index, frame in self._frames.items()}

    def decode_frames(self, indices: Sequence[int]) -> FrameBatch:
        """Return the frames at the increasing `indices`, as YUV planes if the stream has them."""
        if not self.corrections.is_planar:
            return super().decode_frames(indices)
        width, height, name, color_space, full_range = self._format
        planes = allocate_planes(len(indices), width, height, name)
        for row, index in enumerate(indices):
            for plane_index, plane in enumerate(planes):
                plane[row, ..., 0] = get_plane_bytes(self._get_pixels(self.frame_offset + index), plane_index)
        return FrameBatch(planes, get_yuv_to_rgb_matrix(color_space, full_range), self._orientation)

    def _iter_rgb_frames(self, absolute_indices: np.ndarray) -> Iterator[np.ndarray]:
        converter, level_range = FrameConverter(self._format.width, self._format.height), self.corrections.level_range
        for index in absolute_indices.tolist():
            cache, key = self._frames[index].cache, ("rgb24", level_range)
            if key not in cache:
                cache[key] = converter.convert_to_upright(
                    self._get_pixels(index), self._orientation, level_range, self.path
                )
            yield cache[key]

    def _get_pixels(self, index: int) -> av.VideoFrame:
        frame = self._frames[index]
        if self.corrections.is_interlaced and not frame.is_deinterlaced:
            deinterlace_frame(frame.pixels)
            frame.is_deinterlaced = True
        return frame.pixels
