"""The settings and constants that the implementations of `flow_render` share."""

from dataclasses import dataclass

import torch

PARAMETER_COUNT = 7  # columns of a plan after its offsets

# csrc/flow_render/cpu.cpp mirrors these constants of the motion crop.
CROP_DEVIATIONS = 4.0  # standard deviations of the motion's position that a test crop spans
NOISE_FRACTION = 0.1  # of the highest speed; without it a large, flickering background outweighs a small actor
UNIFORM_WEIGHT = 1e-3  # added to every cell, so that a stack without motion selects the whole field
MIN_ZOOM_FRACTION = 0.4  # of the largest crop that fits


@dataclass(frozen=True)
class RenderSettings:
    """The settings shared by all stacks of one call.

    Attributes:
        size: Output width and height in pixels.
        focus_scale: The size of the region that boxes refer to, over that of the motion crop. 0 disables the motion
            crop; any other value requires records with speed maps.
        mean: Of the x and y components, on the byte scale.
        std: Likewise.
        dtype: Of the output.
    """

    size: tuple[int, int]
    focus_scale: float
    mean: tuple[float, float]
    std: tuple[float, float]
    dtype: torch.dtype = torch.float32
