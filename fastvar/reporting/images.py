"""Rendering of frames, filters and attention as uint8 RGB arrays [H, W, 3]."""

import io
from base64 import b64encode
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

RgbImage = NDArray[np.uint8]
GAP_PIXELS = 2


def encode_data_url(image: RgbImage, image_format: str = "jpeg") -> str:
    """Return `image` as a data URL in the `image_format` "jpeg" or "png"."""
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, image_format, quality=82)
    return f"data:image/{image_format};base64,{b64encode(encoded.getvalue()).decode()}"


def tile_images(tiles: Sequence[RgbImage], column_count: int, gap: int = GAP_PIXELS) -> RgbImage:
    """Arrange equally sized `tiles` in rows of `column_count`, separated by `gap` white pixels."""
    height, width = tiles[0].shape[0] + gap, tiles[0].shape[1] + gap
    canvas = np.full((-(-len(tiles) // column_count) * height, column_count * width, 3), 255, np.uint8)
    for index, tile in enumerate(tiles):
        top, left = index // column_count * height, index % column_count * width
        canvas[top : top + height - gap, left : left + width - gap] = tile
    return canvas[: canvas.shape[0] - gap, : canvas.shape[1] - gap]


def resize_frames(frames: Iterable[RgbImage], height: int, aspect_ratio: float) -> list[RgbImage]:
    """Resize `frames` to `height` pixels and a width of `height * aspect_ratio`."""
    size = max(1, round(height * aspect_ratio)), height
    return [np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR)) for frame in frames]


def render_filters(weight: NDArray[np.float32], bgr: bool) -> RgbImage:
    """Render the filters `weight` [O, C, h, w], each scaled to the full range with zero as gray.

    With C = 3, a filter is one color tile, and `bgr` gives the channel order. Otherwise it is a row of C gray tiles.
    """
    peak = np.abs(weight).max(axis=(1, 2, 3), keepdims=True).clip(min=1e-12)
    filters = np.rint(127.5 + 127.5 * np.nan_to_num(weight / peak)).astype(np.uint8)
    if filters.shape[1] == 3:
        return tile_images(list((filters[:, ::-1] if bgr else filters).transpose(0, 2, 3, 1)), 8, gap=1)
    rows = [tile_images(list(channels[..., None].repeat(3, axis=-1)), len(channels), gap=1) for channels in filters]
    return tile_images(rows, 4, gap=3)


def overlay_attention(frame: RgbImage, attention: NDArray[np.float32]) -> RgbImage:
    """Return `frame` with its brightness scaled by the upsampled `attention` map [h, w]."""
    relative_weights = Image.fromarray((attention / attention.max()).astype(np.float32))
    brightness = np.asarray(relative_weights.resize((frame.shape[1], frame.shape[0]), Image.Resampling.BILINEAR))
    return (frame * (0.15 + 0.85 * brightness[..., None])).astype(np.uint8)
