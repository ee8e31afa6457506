"""Crops, resizes and normalizes decoded frames on the CPU."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fastvar.ops.augment import augment_frames
from fastvar.structures.crop_box import CropBox
from fastvar.video.frame_batch import FrameBatch


def transform_frames(
    frames: FrameBatch, indices: Sequence[int], crop_box: CropBox, color_table: np.ndarray, output: Tensor
) -> None:
    """Write the upright, cropped and resized frames to `output`. Orienting them only remaps the box and the strides.

    Args:
        frames: The decoded frames.
        indices: The index in `frames` of each of the N output frames.
        crop_box: The region of the upright frame.
        color_table: float32 [C, 6], from `build_color_table`.
        output: [N, H, W, C] on the CPU.
    """
    left, top, right, bottom = frames.orientation.map_box(crop_box.left, crop_box.top, crop_box.right, crop_box.bottom)
    height, width = frames.planes[0].shape[1:3]
    pixel_box = left * width, top * height, right * width, bottom * height
    output = output.transpose(1, 2) if frames.orientation.transpose else output
    augment_frames(frames.planes, indices, pixel_box, color_table, output)
