"""The mapping from pixel values to a network's input. The weights determine it, and the loader applies it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Normalization:
    """input = (byte − mean) / std, on the 0–255 scale. A single value applies to every channel.

    With `bgr`, color channels are reversed first, and `mean` and `std` are in that reversed order.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False
