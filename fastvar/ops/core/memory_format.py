"""Channels-last views for the kernels that process eight channels at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

CHANNEL_GROUP = 8
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def to_channels_last(x: Tensor) -> Tensor:
    """Return the 4D or 5D tensor `x` in channels-last memory format."""
    return x.contiguous(memory_format=_FORMATS[x.dim()])


def is_channels_last(x: Tensor) -> bool:
    """Return whether the 4D or 5D tensor `x` is contiguous in channels-last memory format."""
    return x.is_contiguous(memory_format=_FORMATS[x.dim()])


def empty_channels_last(
    template: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Return an empty channels-last tensor like `template`, unless `shape` or `dtype` is given."""
    shape = template.shape if shape is None else shape
    return torch.empty(shape, dtype=dtype or template.dtype, device=template.device, memory_format=_FORMATS[len(shape)])


def to_pixel_rows(x: Tensor) -> Tensor:
    """Return `x` [B,C,...] as [pixels,C]. A channels-last tensor or an aligned channel slice is not copied."""
    channels = x.shape[1]
    if is_channels_last(x):  # one view instead of two
        rows = x.as_strided((x.numel() // channels, channels), (channels, 1))
    else:
        rows = x.movedim(1, -1).flatten(0, -2)
    pixel_stride, channel_stride = rows.stride()
    is_aligned = channel_stride == 1 and pixel_stride % CHANNEL_GROUP == 0 and rows.data_ptr() % 16 == 0
    return rows if is_aligned else rows.new_empty(rows.shape).copy_(rows)


def to_nhwc(x: Tensor) -> Tensor:
    """Return `x` [B,C,H,W] as [B,H,W,C], with a uniform pixel stride."""
    rows = to_pixel_rows(x)
    batch_size, channels, height, width = x.shape
    pixel_stride = rows.stride(0)
    return rows.as_strided(
        (batch_size, height, width, channels), (height * width * pixel_stride, width * pixel_stride, pixel_stride, 1)
    )
