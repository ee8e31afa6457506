"""Converts the frames that a caller passes to one array."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from fastvar.utils.errors import UserError


def stack_frames(frames: Iterable[Tensor | np.ndarray], parameter: str, expected: str) -> np.ndarray:
    """Return a copy of the uint8 `frames` as one array. Errors say that `parameter` must be `expected`."""
    if not isinstance(frames, Iterable):
        raise UserError(f"{parameter} must be {expected}, not {type(frames).__name__}")
    arrays: list[np.ndarray] = []
    for index, frame in enumerate(frames):
        array = np.array(frame.cpu().numpy() if isinstance(frame, Tensor) else frame)  # a capture may reuse its buffer
        if array.dtype != np.uint8 or (arrays and array.shape != arrays[0].shape):
            raise UserError(
                f"{parameter} must be {expected} of one size, "
                f"but item {index} is {type(frame).__name__} {array.dtype} {list(array.shape)}"
            )
        arrays.append(array)
    if not arrays:
        raise UserError(f"{parameter} has no frames; an iterator can be read only once")
    return np.stack(arrays)
