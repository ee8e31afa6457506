"""Maps samples of more than 8 bits that use little of their range, such as a thermal sensor's counts, to 8 bits."""

import math

import numpy as np

LevelRange = tuple[float, float]  # the sample values that become 0 and 255

_MAX_NARROW_FRACTION = 1 / 4  # of the 16-bit range


class LevelMeter:
    """Measures the range of sample values over all frames of a video."""

    def __init__(self) -> None:
        self._low, self._high, self._is_16_bit = math.inf, -math.inf, True

    def add_frame(self, samples: np.ndarray) -> None:
        """Add `samples` [H, W, C]. Zeros, which mark missing data, and isolated extremes are ignored."""
        self._is_16_bit &= samples.dtype.itemsize == 2
        samples = np.nan_to_num(samples, posinf=0, neginf=0)
        minima = maxima = samples
        if min(samples.shape[:2]) > 1:  # over 2×2 blocks, so that defective pixels and lines do not set the range
            blocks = [samples[:-1, :-1], samples[:-1, 1:], samples[1:, :-1], samples[1:, 1:]]
            minima, maxima = np.minimum.reduce(blocks), np.maximum.reduce(blocks)
        if (is_valid := (minima != 0) & (maxima != 0)).any():
            self._low = min(self._low, float(maxima[is_valid].min()))
            self._high = max(self._high, float(minima[is_valid].max()))

    def get_level_range(self) -> LevelRange | None:
        """Return the range to stretch, or None if the samples are blank or their high bytes keep the signal."""
        low = self._low if self._low < self._high else 0.0
        is_wide = self._is_16_bit and self._high - low >= _MAX_NARROW_FRACTION * 0xFFFF
        return None if is_wide or not low < self._high else (low, self._high)


def map_levels(samples: np.ndarray, level_range: LevelRange | None) -> np.ndarray:
    """Return uint8 RGB [H, W, 3] for `samples` [H, W, 1 or 3], linear within `level_range` and clipped outside it.

    Without a range, they are the high bytes of 16-bit samples.
    """
    values = np.nan_to_num(samples).astype(np.float64)
    levels = np.interp(values, level_range, (0.5, 255.5)) if level_range else (values / 256).clip(0, 255)
    return np.broadcast_to(levels.astype(np.uint8), (*samples.shape[:2], 3))
