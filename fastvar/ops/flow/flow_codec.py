"""A lossless codec for quantized flow fields. Each call processes a batch without the GIL."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fastvar.ops.core import extension

_GROUP_SIZE = 32  # bytes that share a one-byte header, as in csrc/flow_codec/cpu.cpp


def compress_fields(fields: np.ndarray) -> list[bytes]:
    """Return one byte string for each field of `fields`, uint8 [P, 2, H, W]."""
    field_count, _, height, width = fields.shape
    images = np.ascontiguousarray(fields, np.uint8).reshape(field_count, 2 * height, width)
    group_count = -(-2 * height * width // _GROUP_SIZE)
    output, ends = np.empty(field_count * group_count * (_GROUP_SIZE + 1), np.uint8), np.empty(field_count, np.int64)
    extension.call("flow_compress", images, output, ends)
    return [output[start:end].tobytes() for start, end in pairwise([0, *ends.tolist()])]


def decompress_fields(compressed: Sequence[bytes], size: tuple[int, int]) -> np.ndarray:
    """Invert `compress_fields` for fields whose `size` is (W, H). Raises ValueError for malformed input."""
    width, height = size
    images = np.empty((len(compressed), 2 * height, width), np.uint8)
    if not extension.call("flow_decompress", b"".join(compressed), images):
        raise ValueError(f"expected {len(compressed)} compressed flow fields of {width}x{height} pixels")
    return images.reshape(len(compressed), 2, height, width)
