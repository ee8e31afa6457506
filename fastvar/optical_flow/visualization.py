"""Color coding of optical flow: hue is the direction, and saturation the magnitude."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from fastvar.optical_flow.jpeg_codec import ZERO_FLOW_BYTE
from fastvar.structures.samples import DEFAULT_FPS
from fastvar.utils.files import replace_atomically
from fastvar.video.encoder import open_video_writer, select_playback_encoder


def colorize_flow(flow: np.ndarray, max_magnitude: float | None = None) -> np.ndarray:
    """Return uint8 RGB [H, W, 3] for `flow` [2, H, W]. Zero is white, and motion to the right is red.

    `max_magnitude`, in the units of `flow`, is fully saturated. It defaults to the 99th percentile, but at least 1.
    """
    x, y = flow[..., None]
    magnitude = np.hypot(x, y)
    max_magnitude = max_magnitude or max(float(np.percentile(magnitude, 99)), 1.0)
    sector = (3 * np.arctan2(y, x) / np.pi + [5, 3, 1]) % 6
    saturation = np.sqrt((magnitude / max_magnitude).clip(0, 1))  # the square root keeps slow motion visible
    return (255 * (1 - saturation * np.minimum(sector, 4 - sector).clip(0, 1))).round().astype(np.uint8)


@cache
def _get_color_table() -> np.ndarray:
    """Return RGB [256, 256, 3], indexed by the quantized x and y components."""
    return colorize_flow(np.indices((256, 256)) - ZERO_FLOW_BYTE, ZERO_FLOW_BYTE - 1)


@contextmanager
def open_preview_writer(
    path: Path, size: tuple[int, int], timestamps: np.ndarray
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends uint8 flow fields [P, 2, H, W] to the video `path`.

    `size` is (width, height). The frame rate is the mean rate of the source frames at `timestamps` [N], in seconds.
    """
    seconds = timestamps[-1] - timestamps[0]
    fps = max(1, (len(timestamps) - 1) / seconds) if seconds > 0 else DEFAULT_FPS
    even_size = size[0] + size[0] % 2, size[1] + size[1] % 2  # required by yuv420p
    with (
        replace_atomically(path) as temporary_path,
        open_video_writer(temporary_path, even_size, fps, *select_playback_encoder()) as write_frame,
    ):

        def append_fields(fields: np.ndarray) -> None:
            for x, y in fields:
                write_frame(_get_color_table()[x, y])

        yield append_fields
