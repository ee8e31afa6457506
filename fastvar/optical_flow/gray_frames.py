"""Decodes a video to the resized gray frames that the solver reads."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from PIL import Image

from fastvar.ops.tvl1.frames import resize_frame
from fastvar.structures.crop_box import CropBox
from fastvar.video.frame_batch import BT601, LUMA_COEFFICIENTS, FrameBatch
from fastvar.video.source import FrameDirectorySource, VideoSource
from fastvar.video.transform import transform_frames

MAX_DECODED_BYTES = 64 << 20  # of full-size frames in memory at once

# "luma" antialiases the luma plane without converting it to RGB. "pillow" antialiases gray computed from RGB.
# "opencv" is denseflow's bilinear resize of RGB, which does not antialias.
ResizeMethod = Literal["luma", "pillow", "opencv"]


def read_gray_frames(
    video: VideoSource, frame_indices: Sequence[int], size: tuple[int, int], method: ResizeMethod
) -> np.ndarray:
    """Return full-range uint8 [F, h, w] for the increasing `frame_indices`, resized to `size` (w, h) by `method`."""
    frames = np.empty((len(frame_indices), size[1], size[0]), np.uint8)
    if method == "luma":
        _read_luma_frames(video, frame_indices, frames)
        return frames
    for output, (_, frame) in zip(frames, video.iter_frames(frame_indices), strict=True):
        if method == "pillow":
            image = Image.fromarray(frame.numpy()).convert("L")
            output[...] = np.asarray(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2))
        else:
            output[...] = resize_frame(frame.numpy(), size, to_gray=True)
    return frames


def _read_luma_frames(video: VideoSource, frame_indices: Sequence[int], output: np.ndarray) -> None:
    """Fill `output` in chunks. A short video is decoded and resized in two calls that release the GIL."""
    # A frame directory selects its decoder for each call, so in a longer chunk a frame would depend on the others.
    is_directory = isinstance(video, FrameDirectorySource)
    chunk_length = 1 if is_directory else max(1, MAX_DECODED_BYTES // (3 * video.width * video.height))
    starts = range(0, len(frame_indices), chunk_length)
    chunks = [frame_indices[start : start + chunk_length] for start in starts]
    windows = [video] if len(chunks) == 1 else video.iter_windows([(0, len(video), chunk) for chunk in chunks])
    for start, chunk, window in zip(starts, chunks, windows, strict=True):
        output[start : start + len(chunk)] = _resize_luma(window.decode_frames(chunk), *output.shape[1:])


def _resize_luma(frames: FrameBatch, height: int, width: int) -> np.ndarray:
    """Return float32 [F, height, width], offset by 0.5 so that truncation rounds it."""
    red, blue = LUMA_COEFFICIENTS[BT601]
    weights = np.array([red, 1 - red - blue, blue, 0])
    if len(frames.planes) > 1:  # YUV: the red of a pixel with neutral chroma is its luma
        weights = np.array([frames.color_matrix[0, 0], 0, 0, frames.color_matrix[0] @ [0, 128, 128, 1]])
    color_table = np.array([[*weights[:3], weights[3] + 0.5, 0, 255]], np.float32)
    luma = np.empty((len(frames.planes[0]), height, width, 1), np.float32)
    first_plane = FrameBatch(frames.planes[:1], frames.color_matrix, frames.orientation)
    transform_frames(first_plane, range(len(luma)), CropBox(), color_table, torch.from_numpy(luma))
    return luma[..., 0]
