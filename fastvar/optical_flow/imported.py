"""Reads flow that another tool, or `fastvar flow`, wrote as images into a video's directory."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastvar.optical_flow.jpeg_codec import DEFAULT_IMPORT_BOUND, read_field
from fastvar.optical_flow.resampling import count_timesteps_between
from fastvar.utils.console import print_notice_once
from fastvar.utils.errors import VideoError
from fastvar.video.frame_directory import list_frames
from fastvar.video.source import FrameDirectorySource, VideoSource


def list_flow_images(video: VideoSource) -> list[Path]:
    """Return the x images of the directory that `video` is part of, if it has one for every pair of frames."""
    full_video = video.full_video
    if not isinstance(full_video, FrameDirectorySource) or video.is_still:
        return []
    frame_names, flow_names = list_frames(full_video.path)
    if not flow_names:
        return []
    is_consecutive = _parse_file_number(flow_names[-1]) - _parse_file_number(flow_names[0]) == len(flow_names) - 1
    if is_consecutive and len(flow_names) >= len(full_video) - 1:
        return [full_video.path / name for name in flow_names]
    if not frame_names:
        raise VideoError(
            full_video.path, f"its flow images are not numbered consecutively from {flow_names[0]} to {flow_names[-1]}"
        )
    print_notice_once(
        f"{full_video.path}: its flow images do not match its {len(frame_names)} frames, so its flow is computed"
    )
    return []


def read_flow_images(
    video: VideoSource,
    x_paths: list[Path],
    frame_indices: Sequence[int],
    size: tuple[int, int],
    bound: float,
    fps: float,
) -> np.ndarray:
    """Return uint8 [F, 2, h, w] for the fields that start at `frame_indices`.

    An image holds the motion of one frame interval. With an `fps`, it is scaled to that of one timestep.
    """
    fields = np.empty((len(frame_indices), 2, size[1], size[0]), np.uint8)
    for field, index in zip(fields, frame_indices, strict=True):
        frame_bound = bound * count_timesteps_between(video, index, index + 1, fps)
        field[...] = read_field(
            x_paths[video.frame_offset + index], size, frame_bound, DEFAULT_IMPORT_BOUND if fps else bound
        )
    return fields


def _parse_file_number(name: str) -> int:
    return int(re.findall(r"\d+", name)[-1])
