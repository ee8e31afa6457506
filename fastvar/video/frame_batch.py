"""Decoded frames in the decoder's pixel format, with their color matrix and orientation."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

# (Kr, Kb) by FFmpeg's color space number: BT.709, unspecified, BT.601 twice, BT.2020.
LUMA_COEFFICIENTS = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 5: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
BT601 = 6

# The pixel formats whose planes are used without conversion, with their horizontal and vertical subsampling factors.
CHROMA_SUBSAMPLING = {
    f"yuv{variant}{name}p": factors
    for name, factors in {"420": (2, 2), "422": (2, 1), "444": (1, 1)}.items()
    for variant in ("", "j")
}

IDENTITY_COLOR_MATRIX = np.eye(3, 4, dtype=np.float32)


class Orientation(NamedTuple):
    """The operations that make a stored frame upright, in this order."""

    transpose: bool = False
    mirror_x: bool = False
    mirror_y: bool = False

    def orient_frame(self, frame: np.ndarray) -> np.ndarray:
        """Return an upright view of the stored `frame` [H, W, C]."""
        frame = frame.swapaxes(0, 1) if self.transpose else frame
        return frame[:: -1 if self.mirror_y else 1, :: -1 if self.mirror_x else 1]

    def map_box(self, left: float, top: float, right: float, bottom: float) -> tuple[float, float, float, float]:
        """Return the box of the stored frame for a box of the upright one, both as fractions of width and height.

        The ends of a mirrored axis are returned in descending order. The box's content still has to be transposed.
        """
        left, right = (1 - left, 1 - right) if self.mirror_x else (left, right)
        top, bottom = (1 - top, 1 - bottom) if self.mirror_y else (top, bottom)
        return (top, left, bottom, right) if self.transpose else (left, top, right, bottom)


UPRIGHT = Orientation()


@dataclass(frozen=True)
class FrameBatch:
    """Decoded frames of one size, before color conversion and orientation."""

    planes: tuple[np.ndarray, ...]  # uint8 [N, h, w, c]: one plane of interleaved channels, or Y, U and V
    color_matrix: np.ndarray  # float32 [3, 4]: maps the three channels and a constant 1 to R, G and B
    orientation: Orientation = UPRIGHT


def allocate_planes(frame_count: int, width: int, height: int, pixel_format: str) -> tuple[np.ndarray, ...]:
    """Return uninitialized Y, U and V planes, uint8 [frame_count, h, w, 1], for a planar `pixel_format`."""
    x_factor, y_factor = CHROMA_SUBSAMPLING[pixel_format]
    chroma_shape = (frame_count, -(-height // y_factor), -(-width // x_factor), 1)
    return tuple(np.empty(shape, np.uint8) for shape in ((frame_count, height, width, 1), chroma_shape, chroma_shape))


@cache
def get_yuv_to_rgb_matrix(color_space: int, full_range: bool) -> np.ndarray:
    """Return the float32 [3, 4] color matrix for FFmpeg's `color_space`, in full or limited range."""
    red, blue = LUMA_COEFFICIENTS[color_space]
    luma = np.array([red, 1 - red - blue, blue])
    rgb_to_yuv = np.stack([luma, (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)])
    ranges, black_level = ([255, 255, 255], 0) if full_range else ([219, 224, 224], 16)
    matrix = np.linalg.inv(rgb_to_yuv) * 255 / np.array(ranges)
    return np.column_stack([matrix, -matrix @ [black_level, 128, 128]]).astype(np.float32)
