"""Aligns and pads tensors whose last axis is channels, for kernels that load 16 bytes at a time."""

import torch.nn.functional as F
from torch import Tensor


def to_aligned(x: Tensor) -> Tensor:
    """Return `x` contiguous and 16-byte aligned. It reads the data pointer, so call it inside a custom operator."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def pad_channels(x: Tensor) -> Tensor:
    """Return `x` with its last axis zero-padded to a multiple of 8."""
    padding = -x.shape[-1] % 8
    return F.pad(x, (0, padding)) if padding else x
