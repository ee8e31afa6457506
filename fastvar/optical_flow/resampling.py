"""Maps flow fields to pairs of frames.

At an `fps` of 0, field i spans frames i and i + 1. Otherwise there are `fps` fields a second at any frame rate: each
spans the frames displayed at two consecutive timesteps, and is scaled to the motion of exactly one timestep.
A held frame alone has one field, which spans that frame twice and is zero.
"""

import numpy as np

from fastvar.structures.samples import TIMESTAMP_RESOLUTION_SECONDS
from fastvar.utils.errors import VideoError
from fastvar.video.source import VideoSource


def compute_field_spans(video: VideoSource, fps: float = 0) -> np.ndarray:
    """Return int [fields, 2]: the indices in `video` of the earlier and the later frame of each field at `fps`."""
    if video.is_still:
        return np.zeros((1, 2), int)
    last_index = len(video) - 1
    if not fps or last_index < 1:
        return np.arange(last_index)[:, None] + np.arange(2)
    # Timesteps are aligned to the full video, so that all its slices share the cache.
    timestamps = video.full_video.clamped_timestamps[video.frame_offset :][: last_index + 1]
    start, end = timestamps[0] - TIMESTAMP_RESOLUTION_SECONDS / 2, timestamps[-1] + TIMESTAMP_RESOLUTION_SECONDS
    timesteps = np.arange(np.ceil(start * fps), np.floor(end * fps) + 1) / fps
    if len(timesteps) < 2:
        return np.array([[0, last_index]])
    displayed_indices = np.searchsorted(timestamps, timesteps + TIMESTAMP_RESOLUTION_SECONDS) - 1
    earlier_indices = displayed_indices[:-1].clip(max=last_index - 1)
    return np.stack([earlier_indices, np.maximum(displayed_indices[1:], earlier_indices + 1)], 1)


def count_fields(video: VideoSource, fps: float = 0) -> int:
    """Return the number of flow fields of `video` at `fps`."""
    return len(compute_field_spans(video, fps))


def count_required_fields(video: VideoSource, fps: float) -> int:
    """Return `count_fields(video, fps)`, or raise VideoError if it is 0."""
    if field_count := count_fields(video, fps):
        return field_count
    raise VideoError(video.path, "has a single frame, and optical flow needs two")


def count_timesteps_between(video: VideoSource, earlier_index: int, later_index: int, fps: float) -> float:
    """Return the time between two frames in timesteps at `fps`, to four digits. Their flow is divided by it."""
    seconds = video.timestamps[later_index] - video.timestamps[earlier_index]
    return float(f"{seconds * fps:.4g}") if fps and seconds else 1.0
