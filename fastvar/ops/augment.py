"""Converts decoded planes to network input in one pass, on the calling thread and without the GIL.

    output[n, y, x, c] = (clip(Σₖ color[c, k] · resized[i, y, x, k] + color[c, 3], 0, 255) − mean[c]) / std[c]

i is frame_indices[n]. `resized` is a box of each plane, resampled with an antialiased bilinear filter.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fastvar.ops.core import extension


def build_color_table(color: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    """Return float32 [C,6]: the affine matrix `color` [C,4] normalized by `mean` and `std`, then the clamp limits."""
    channel_count = len(color)
    table = np.column_stack([color, np.zeros(channel_count), np.full(channel_count, 255)])
    table[:, 3:] -= np.reshape(mean, (-1, 1))
    table /= np.reshape(std, (-1, 1))
    table[:, 4:].sort()
    return table.astype(np.float32)


def augment_frames(
    planes: Sequence[np.ndarray],
    frame_indices: Sequence[int],
    box: Sequence[float],
    color_table: np.ndarray,
    output: Tensor,
) -> None:
    """Crop, resize, convert and normalize frames.

    Args:
        planes: uint8 [M,h,w,c] each, with at most three channels in total.
        frame_indices: The source frame of each output frame.
        box: Left, top, right and bottom in pixels of the first plane. Swapping two opposite edges flips.
        color_table: From `build_color_table`.
        output: [N,H,W,C] on the CPU, with any strides.
    """
    indices = np.ascontiguousarray(frame_indices, np.int64)
    planes = [np.ascontiguousarray(plane) for plane in planes]
    if sum(plane.shape[3] for plane in planes) > 3 or any(
        plane.dtype != np.uint8 or not plane.size for plane in planes
    ):
        raise ValueError("planes must be non-empty uint8 arrays with at most three channels in total")
    if len(indices) != len(output) or not 0 <= min(frame_indices) <= max(frame_indices) < min(map(len, planes)):
        raise ValueError(
            f"frame_indices must hold {len(output)} indices in the range 0 <= index < {min(map(len, planes))}"
        )
    if color_table.shape != (output.shape[3], 6) or len(color_table) > 3 or not output.is_cpu:
        raise ValueError("output must be on the CPU, with one channel for each row of color_table")
    extension.call(
        "augment", *[*planes, None, None][:3], indices, *box, np.ascontiguousarray(color_table, np.float32), output
    )
