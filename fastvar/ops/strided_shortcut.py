"""Splits an activation between a strided convolution and the 1×1 shortcut beside it, which gets a subsampled copy.

The input gradient of a strided 1×1 convolution is full-size and mostly zeros. Here the subsampled gradient is added
to the other convolution's in place.
"""

from typing import Any

import torch
from torch import Tensor


def _subsample(x: Tensor, stride: int) -> Tensor:
    return x[:, :, ::stride, ::stride].contiguous(memory_format=torch.channels_last)


class _SplitStridedShortcut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        ctx.stride = stride
        return x.view_as(x), _subsample(x, stride)

    @staticmethod
    def backward(ctx: Any, d_full: Tensor, d_subsampled: Tensor) -> tuple[Tensor, None]:
        d_full[:, :, :: ctx.stride, :: ctx.stride].add_(d_subsampled)
        return d_full, None


def split_strided_shortcut(x: Tensor, stride: int, fused: bool = True) -> tuple[Tensor, Tensor]:
    """Return (x, x[:, :, ::stride, ::stride]). The first's gradient is modified, so pass it to one convolution only."""
    if stride == 1:
        return x, x
    if not fused or torch.compiler.is_compiling():
        return x, _subsample(x, stride)
    return _SplitStridedShortcut.apply(x, stride)
