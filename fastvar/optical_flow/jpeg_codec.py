"""Encodes and decodes flow as JPEG, for denseflow's files and for the cache's entries."""

import io
import os
import re
from pathlib import Path

import numpy as np
from PIL import Image

from fastvar.ops.tvl1.frames import resize_frame
from fastvar.utils.errors import VideoError
from fastvar.video.frame_directory import FLOW_PREFIX_PATTERN, IMAGE_NAME_PATTERN, open_image

JPEG_QUALITY = 95  # the default of OpenCV, and so of denseflow
DEFAULT_IMPORT_BOUND = 20.0  # that of TSN and mmaction2
ZERO_FLOW_BYTE = 128
_SIGNATURE = b"fastvar"
_BOUND_COMMENT_PATTERN = re.compile(rb"fastvar, flow bound (\d+(?:\.\d+)?)")


def encode_field(field: np.ndarray) -> bytes:
    """Encode `field`, uint8 [2, H, W], as one JPEG image with x above y."""
    has_memfd = hasattr(os, "memfd_create")  # Pillow releases the GIL only when it writes to a file descriptor
    with os.fdopen(os.memfd_create("flow"), "w+b", buffering=0) if has_memfd else io.BytesIO() as file:
        Image.fromarray(field.reshape(-1, field.shape[2])).save(file, "JPEG", quality=JPEG_QUALITY, optimize=True)
        file.seek(0)
        return file.read()


def decode_field(encoded: bytes, size: tuple[int, int]) -> np.ndarray:
    """Return uint8 [2, H, W] for `encoded`, a result of `encode_field` of `size` (W, H)."""
    width, height = size  # `Image.open` would spend longer on the header than the decoder does on the pixels
    return np.asarray(Image.frombytes("L", (width, 2 * height), encoded, "jpeg", "L", "")).reshape(2, height, width)


def write_image(path: Path, pixels: np.ndarray, bound: float | None = None) -> None:
    """Write uint8 `pixels`, [H, W] or [H, W, 3], to `path`. The JPEG comment holds a signature and the flow `bound`."""
    comment = _SIGNATURE if bound is None else _SIGNATURE + b", flow bound %f" % bound
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=JPEG_QUALITY, comment=comment)
    path.write_bytes(encoded.getvalue())  # Pillow would not detect a short write on a full disk


def has_signature(path: Path) -> bool:
    """Return whether `write_image` wrote the file `path`."""
    with path.open("rb") as file:
        return _SIGNATURE in file.read(64)


def read_field(x_path: Path, size: tuple[int, int], bound: float, default_bound: float) -> np.ndarray:
    """Return uint8 [2, h, w] from the image `x_path` and its y image, rescaled to `size` (w, h) and `bound`.

    `default_bound` is the bound of an image whose comment does not state one. Bounds are in pixels.
    """
    paths = x_path, _find_y_image(x_path)
    return np.stack([_read_component(path, axis, size, bound, default_bound) for axis, path in enumerate(paths)])


def _find_y_image(x_path: Path) -> Path:
    name_match = IMAGE_NAME_PATTERN.fullmatch(x_path.name)
    prefix_match = FLOW_PREFIX_PATTERN.fullmatch(name_match[1]) if name_match else None
    assert prefix_match
    name, index = x_path.name, prefix_match.start(3)
    y_path = x_path.with_name(name[:index] + ("y" if name[index] == "x" else "Y") + name[index + 1 :])
    if not y_path.exists():
        raise VideoError(x_path.parent, f"has {name} but not {y_path.name}; extract its flow again")
    return y_path


def _read_component(path: Path, axis: int, size: tuple[int, int], bound: float, default_bound: float) -> np.ndarray:
    with open_image(path) as image:
        pixels = np.asarray(image.convert("L"))
        match = _BOUND_COMMENT_PATTERN.fullmatch(image.info.get("comment", b"")) if image.format == "JPEG" else None
        gain = size[axis] / image.size[axis] * ((float(match[1]) if match else default_bound) / bound)
    if pixels.shape[::-1] != size:
        pixels = resize_frame(pixels[..., None], size)[..., 0]
    if gain == 1:
        return pixels
    return (ZERO_FLOW_BYTE + gain * (np.arange(256) - ZERO_FLOW_BYTE)).round().clip(0, 255).astype(np.uint8)[pixels]
