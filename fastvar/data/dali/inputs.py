"""Turns a plan, and either decoded frames or remuxed packets, into one sample of the pipeline's inputs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from fastvar.data.dali.remux import EncodedClip
from fastvar.data.samplers import ClipPlan, deduplicate_indices
from fastvar.ops.augment import build_color_table
from fastvar.structures.crop_box import CropBox
from fastvar.video.frame_batch import (
    BT601,
    IDENTITY_COLOR_MATRIX,
    UPRIGHT,
    FrameBatch,
    Orientation,
    get_yuv_to_rgb_matrix,
)
from fastvar.video.frame_index import CodecParameters
from fastvar.video.transform import transform_frames

# Downscaling larger frames costs a decoding thread about as much as copying them, and saves most of the upload.
MAX_UPLOADED_PIXELS = 640 * 480

_NO_PLANE = np.empty((0, 0, 0, 1), np.uint8)
_NO_PACKETS = EncodedClip(np.empty(0, np.uint8), np.empty(0, np.int32))


class ClipInputs(NamedTuple):
    """One value for each external source of the pipeline. Either the planes or `encoded` are empty.

    Attributes:
        encoded: uint8 [bytes], an MP4 file.
        frame_indices: int32 [F], the distinct frames to decode from it. `order` may omit the last.
        is_encoded: Whether the decoder operator gets this sample.
        plane_0: uint8 [F, h, w, 1], luma or red.
        plane_1: uint8 [F, h', w', 1], blue-difference chroma or green.
        plane_2: uint8 [F, h', w', 1], red-difference chroma or blue.
        region: float32 [2, 2], start and end (y, x) in pixels of the decoded frames or of `plane_0`.
        chroma_region: The same in pixels of the other two planes.
        size: float32 [2], the height and width to which the region is resized.
        color: float32 [3, 4], from the three channels and a constant 1 to the model's channels, in levels of 255.
        is_transposed: Whether the resized region is transposed to become upright.
        order: int32 [N], for each frame of the clip its index among the F distinct frames.
        crop_positions: float32 [views, 2], each view's (y, x) as fractions of the margins that it leaves in the region.
        mirror_flags: int32 [views].
    """

    encoded: np.ndarray
    frame_indices: np.ndarray
    is_encoded: bool
    plane_0: np.ndarray
    plane_1: np.ndarray
    plane_2: np.ndarray
    region: Sequence[Sequence[float]]
    chroma_region: Sequence[Sequence[float]]
    size: Sequence[int]
    color: np.ndarray
    is_transposed: bool
    order: Sequence[int]
    crop_positions: Sequence[Sequence[float]]
    mirror_flags: Sequence[int]


class _Layout(NamedTuple):
    """The upright box that covers all views of a plan, its size once resized, and the views' positions in it."""

    box: CropBox
    width: int
    height: int
    crop_positions: list[tuple[float, float]]
    mirror_flags: list[int]


def create_decoded_inputs(frames: FrameBatch, plan: ClipPlan, crop_size: tuple[int, int], bgr: bool) -> ClipInputs:
    """Return the inputs for the distinct frames of `plan`, decoded by the CPU. `crop_size` is (width, height)."""
    layout = _compute_layout(plan.views, crop_size)
    _, height, width, _ = frames.planes[0].shape
    if height * width > max(MAX_UPLOADED_PIXELS, layout.width * layout.height):
        frames, layout = _downscale_frames(frames, layout), layout._replace(box=CropBox())
    planes = frames.planes if len(frames.planes) == 3 else np.split(frames.planes[0], 3, axis=3)
    planes = [np.ascontiguousarray(plane) for plane in planes]
    size = planes[0].shape[2], planes[0].shape[1]
    return _create_inputs(_NO_PACKETS, planes, size, frames.color_matrix, frames.orientation, plan, layout, bgr)


def create_encoded_inputs(
    clip: EncodedClip,
    codec: CodecParameters,
    plan: ClipPlan,
    crop_size: tuple[int, int],
    bgr: bool,
    device: torch.device,
) -> ClipInputs:
    """Return the inputs for the distinct frames of `plan`, which DALI is to decode on `device`."""
    # NVDEC follows the tags of the remuxed file. DALI's CPU decoder follows those of the VP9 frames.
    color = (
        compute_color_correction(codec.color_space, codec.full_range)
        if device.type == "cuda"
        else IDENTITY_COLOR_MATRIX
    )
    layout, size = _compute_layout(plan.views, crop_size), (codec.width, codec.height)
    return _create_inputs(clip, [_NO_PLANE] * 3, size, color, codec.orientation, plan, layout, bgr)


@lru_cache
def compute_color_correction(color_space: int, full_range: bool) -> np.ndarray:
    """Return float32 [3, 4], from RGB that was converted as full-range BT.601 to RGB by the file's own tags."""
    decoder_matrix = np.vstack([get_yuv_to_rgb_matrix(BT601, full_range=True), [0, 0, 0, 1]])
    return (get_yuv_to_rgb_matrix(color_space, full_range) @ np.linalg.inv(decoder_matrix)).astype(np.float32)


def _compute_layout(views: Sequence[CropBox], crop_size: tuple[int, int]) -> _Layout:
    """The views of a plan have one size, and lie whole output pixels apart, so one resize serves them all."""
    lefts = [min(view.left, view.right) for view in views]
    left, top = min(lefts), min(view.top for view in views)
    margin_x, margin_y = max(lefts) - left, max(view.top for view in views) - top
    view_width, view_height = abs(views[0].right - views[0].left), views[0].bottom - views[0].top
    positions = [
        ((view.top - top) / (margin_y or 1), (view_left - left) / (margin_x or 1))
        for view, view_left in zip(views, lefts, strict=True)
    ]
    return _Layout(
        CropBox(left, top, left + margin_x + view_width, top + margin_y + view_height),
        round(crop_size[0] * (1 + margin_x / view_width)),
        round(crop_size[1] * (1 + margin_y / view_height)),
        positions,
        [int(view.is_flipped) for view in views],
    )


def _downscale_frames(frames: FrameBatch, layout: _Layout) -> FrameBatch:
    """Return the upright RGB planes of the layout's box, at the layout's size."""
    frame_count = len(frames.planes[0])
    levels = torch.empty((3, frame_count, layout.height, layout.width), dtype=torch.float32, device="cpu")
    color_table = build_color_table(frames.color_matrix, (-0.5,), (1.0,))
    transform_frames(frames, range(frame_count), layout.box, color_table, levels.permute(1, 2, 3, 0))
    return FrameBatch(tuple(levels.numpy().astype(np.uint8)[..., None]), IDENTITY_COLOR_MATRIX, UPRIGHT)


def _create_inputs(
    clip: EncodedClip,
    planes: Sequence[np.ndarray],
    frame_size: tuple[int, int],
    color: np.ndarray,
    orientation: Orientation,
    plan: ClipPlan,
    layout: _Layout,
    bgr: bool,
) -> ClipInputs:
    (width, height), box = frame_size, layout.box
    left, top, right, bottom = orientation.map_box(box.left, box.top, box.right, box.bottom)
    region = [(top * height, left * width), (bottom * height, right * width)]
    _, chroma_height, chroma_width, _ = planes[1].shape
    step_y, step_x = -(-height // (chroma_height or 1)), -(-width // (chroma_width or 1))
    return ClipInputs(
        encoded=clip.data,
        frame_indices=clip.frame_indices,
        is_encoded=clip is not _NO_PACKETS,
        plane_0=planes[0],
        plane_1=planes[1],
        plane_2=planes[2],
        region=region,
        chroma_region=[(y / step_y, x / step_x) for y, x in region],
        size=(layout.width, layout.height) if orientation.transpose else (layout.height, layout.width),
        color=color[::-1] if bgr else color,
        is_transposed=orientation.transpose,
        order=deduplicate_indices(plan)[1],
        crop_positions=layout.crop_positions,
        mirror_flags=layout.mirror_flags,
    )
