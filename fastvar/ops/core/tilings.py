"""The tilings that the autotuner tries for each Triton kernel. Importing them does not import Triton.

Each compiles without register spills, in at most 99 KB of shared memory below Hopper.
"""

from typing import NamedTuple


class ProductTiling(NamedTuple):
    """Block sizes and launch options of `conv3d_stats_triton`."""

    pixel_count: int
    output_count: int
    depth: int
    warp_count: int
    stage_count: int


class PatchTiling(NamedTuple):
    """Block sizes and launch options of `conv7x7_triton`."""

    pixel_count: int
    depth: int
    warp_count: int
    stage_count: int


class PixelTiling(NamedTuple):
    """Block size and launch options of `conv_relu_triton`."""

    pixel_count: int
    warp_count: int
    program_count: int


# By candidate name. A pair is for the forward pass and the weight gradient.
SAME_SIZE_TILINGS = {
    "triton 128x128x64": ProductTiling(128, 128, 64, 8, 3),
    "triton 128x128x32": ProductTiling(128, 128, 32, 8, 4),
    "triton 128x64x64": ProductTiling(128, 64, 64, 4, 3),
}
FIRST_CONVOLUTION_TILINGS = {
    "triton 128x64/64x64": (PatchTiling(128, 64, 8, 3), PatchTiling(64, 64, 4, 3)),
    "triton 128x32/32x64": (PatchTiling(128, 32, 4, 3), PatchTiling(32, 64, 4, 4)),
    "triton 64x32/32x128": (PatchTiling(64, 32, 4, 4), PatchTiling(32, 128, 8, 3)),
}
CONV_RELU_TILINGS = {
    "triton 64/64": (PixelTiling(64, 4, 4096), PixelTiling(64, 4, 1056)),
    "triton 128/64": (PixelTiling(128, 8, 2112), PixelTiling(64, 4, 528)),
    "triton 256/128": (PixelTiling(256, 8, 1056), PixelTiling(128, 8, 528)),
}
