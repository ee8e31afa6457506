"""Selects the `VideoSource` class for a path or for frames in memory."""

import math
import os
from collections.abc import Iterable
from numbers import Real
from pathlib import Path

import numpy as np
from torch import Tensor

from fastvar.structures.samples import DEFAULT_FPS, Sample
from fastvar.utils.console import print_notice_once
from fastvar.utils.errors import UserError
from fastvar.utils.frames import stack_frames
from fastvar.video.index_cache import compute_frame_range, get_file_cache_key
from fastvar.video.source import ArraySource, FrameDirectorySource, VideoSource
from fastvar.video.timed_frames import FrameTiming, TimedFrames

# A file, a frame directory, uint8 RGB [N, H, W, 3], or an iterable of uint8 RGB [H, W, 3].
VideoInput = str | os.PathLike[str] | Tensor | np.ndarray | Iterable[Tensor | np.ndarray]


def open_video(sample: Sample) -> VideoSource:
    """Return the frames in the interval of `sample`. Raises VideoError if there are none."""
    from fastvar.video.file_source import VideoFileSource  # imports PyAV

    file_key = get_file_cache_key(sample.path)
    video = (
        FrameDirectorySource(sample.path, sample.fps)
        if sample.path.is_dir()
        else VideoFileSource(sample.path, file_key)
    )
    if sample.seconds or sample.frames:
        return video.slice_frames(*compute_frame_range(sample, video.timestamps, video.end_seconds))
    return video


def open_source(
    video: VideoInput, fps: float | None = None, *, directory_fps: float = DEFAULT_FPS, requires_timing: bool = False
) -> VideoSource:
    """Return the frames of `video` with their times. Raises UserError.

    Args:
        video: A path, or frames in memory.
        fps: The frame rate of a frame directory or of frames in memory. It replaces the times that frames carry.
        directory_fps: The rate of a frame directory, and of frames read from one, if `fps` is None.
        requires_timing: Whether frames without times are an error if `fps` is None.
    """
    if fps is not None and not 0 < fps < math.inf:
        raise UserError(f"fps must be a number of frames a second above 0, not {fps}")
    if isinstance(video, str | os.PathLike):
        source = open_video(Sample(Path(video), fps=fps or directory_fps))
        if fps and not isinstance(source, FrameDirectorySource):
            raise UserError(f"{video} has its own timestamps; omit fps={fps:g}, which is for frames without any")
        if source.warning:
            print_notice_once(f"{video}: {source.warning}")
        return source
    source = ArraySource(
        video
        if isinstance(video, Tensor | np.ndarray)
        else stack_frames(video, "video", "a path, uint8 RGB [N, H, W, 3], or uint8 RGB frames [H, W, 3]"),
        fps or DEFAULT_FPS,
    )
    timing = video.timing if isinstance(video, TimedFrames) else None
    source.pixel_aspect = timing.pixel_aspect if timing else 1.0
    if fps:
        return source
    if timing and len(timing.intervals) == len(source) and np.all((steps := np.diff(timing.intervals[:, 0])) > 0):
        start, end = timing.intervals[0, 0], timing.intervals[-1, 1]
        if len(steps):  # a strided selection displays its last frame for one stride too
            end = max(end, timing.intervals[-1, 0] + steps.min())
        scale = DEFAULT_FPS / directory_fps if timing.is_nominal else 1.0
        source.timestamps, source.end_seconds = (timing.intervals[:, 0] - start) * scale, float(end - start) * scale
    elif requires_timing:
        raise UserError(
            "the result depends on the frame rate, and these frames carry no increasing timestamps; "
            "pass their rate, such as fps=25, or pass the tensor that read_frames returns"
        )
    return source


def select_time_range(source: VideoSource, start: float | None, end: float | None) -> VideoSource:
    """Return the frames of `source` from `start` to `end`, in seconds, as for a table's row. None means no limit."""
    if start is None and end is None:
        return source
    seconds = 0.0 if start is None else start, math.inf if end is None else end
    if not all(isinstance(value, Real) for value in seconds) or not 0 <= seconds[0] < seconds[1]:
        raise UserError(f"start and end must be seconds with 0 <= start < end, not start={start!r} and end={end!r}")
    sample = Sample(source.path or Path("video"), seconds=(float(seconds[0]), float(seconds[1])))
    return source.slice_frames(*compute_frame_range(sample, source.timestamps, source.end_seconds))


def read_frames(
    path: str | os.PathLike[str], indices: Iterable[int] | None = None, *, fps: float | None = None
) -> TimedFrames:
    """Return upright RGB frames as a uint8 tensor [N, H, W, 3], whose `timestamps` [N] are their times in seconds.

    Args:
        path: A video file, or a directory of numbered images.
        indices: Frame indices in display order. They may repeat and be unsorted. None reads every frame.
        fps: The frame rate of a directory. By default it is 25, and a model applies its own `data.fps`.
    """
    video = open_source(Path(path), fps)
    indices = list(range(len(video)) if indices is None else indices)
    frames, boundaries = video.read_frames(indices), np.append(video.timestamps, video.end_seconds)
    intervals = boundaries[np.array(indices, np.int64)[:, None] + np.arange(2)]
    is_nominal = fps is None and isinstance(video, FrameDirectorySource)
    return TimedFrames.from_tensor(frames, FrameTiming(intervals, video.pixel_aspect, is_nominal))
