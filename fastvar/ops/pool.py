"""3×3 pools on [B,C,H,W].

The average has stride 1 and counts its zero padding. The maximum has stride 1 or 2; it rounds the output size up
when unpadded, as Caffe does. It saves one byte per output for backward, and gives NaN for a window that overflowed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvar.ops.core import extension
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.core.memory_format import CHANNEL_GROUP, empty_channels_last, to_nhwc
from fastvar.ops.dispatch import Operation
from fastvar.ops.tuning.signature import Tuning


def average_pool_reference(x: Tensor) -> Tensor:
    """`average_pool` in PyTorch operators."""
    return F.avg_pool2d(x, 3, stride=1, padding=1)


def max_pool_reference(x: Tensor, stride: int, padding: int) -> Tensor:
    """`max_pool` in PyTorch operators."""
    return F.max_pool2d(x, 3, stride, padding, ceil_mode=padding == 0)


@custom_op("fastvar::average_pool", mutates_args=())
def _average_pool(x: Tensor) -> Tensor:
    out = empty_channels_last(x)
    extension.call("average_pool", to_nhwc(x), to_nhwc(out))
    return out


_average_pool.register_fake(lambda x: empty_channels_last(x))
_average_pool.register_autograd(lambda ctx, gradient: _average_pool(gradient))  # it is its own transpose


def _allocate_outputs(x: Tensor, scale: Tensor | None, stride: int, padding: int) -> tuple[Tensor, Tensor]:
    total_padding = 2 * padding if padding else stride - 1
    shape = (*x.shape[:2], *((size + total_padding - 3) // stride + 1 for size in x.shape[2:]))
    return empty_channels_last(x, shape), empty_channels_last(x, shape, dtype=torch.uint8)


@custom_op("fastvar::max_pool", mutates_args=())
def max_pool_with_indices(x: Tensor, scale: Tensor | None, stride: int, padding: int) -> tuple[Tensor, Tensor]:
    """Return the `x` of each window whose x·scale[channel] is largest, and its uint8 index in the window."""
    out, argmax_indices = _allocate_outputs(x, scale, stride, padding)
    extension.call("max_pool_forward", to_nhwc(x), scale, stride, padding, to_nhwc(out), to_nhwc(argmax_indices))
    return out, argmax_indices


@custom_op("fastvar::max_pool_backward", mutates_args=())
def max_pool_backward(
    gradient: Tensor,
    argmax_indices: Tensor,
    shape: list[int],
    stride: int,
    padding: int,
    x: Tensor | None,
    affine: Tensor | None,
) -> Tensor:
    """Return the max pool's input gradient, of `shape`, plus affine[0]·x + affine[1] by channel if given."""
    dx = empty_channels_last(gradient, shape)
    affine_arguments = (None, None, None) if x is None or affine is None else (to_nhwc(x), *affine)
    sources = to_nhwc(gradient), to_nhwc(argmax_indices), *affine_arguments
    extension.call("max_pool_backward", *sources, stride, padding, to_nhwc(dx))
    return dx


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, _, stride, padding = inputs
    ctx.geometry = list(x.shape), stride, padding
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, gradient: Tensor, _: None) -> tuple:
    return max_pool_backward(gradient, *ctx.saved_tensors, *ctx.geometry, None, None), None, None, None


max_pool_with_indices.register_fake(_allocate_outputs)
max_pool_with_indices.register_autograd(_compute_gradients, setup_context=_setup_context)
max_pool_backward.register_fake(lambda gradient, argmax_indices, shape, *_: empty_channels_last(gradient, shape))


def _supports_inputs(x: Tensor, *_: int) -> bool:
    return x.shape[1] % CHANNEL_GROUP == 0


def _create_input(generator: torch.Generator, dtype: torch.dtype) -> Tensor:
    return torch.randn(2, 24, 10, 7, generator=generator).to(dtype).requires_grad_()


AVERAGE_POOL = Operation(
    "average_pool",
    _average_pool,
    average_pool_reference,
    lambda *options: [_create_input(*options)],
    supports_inputs=_supports_inputs,
    tuning=Tuning(),
)
MAX_POOL = Operation(
    "max_pool",
    lambda x, stride, padding: max_pool_with_indices(x, None, stride, padding)[0],
    max_pool_reference,
    lambda *options: [_create_input(*options), 2, 0],
    more_examples=(lambda *options: [_create_input(*options), 1, 1], lambda *options: [_create_input(*options), 2, 1]),
    supports_inputs=_supports_inputs,
    tuning=Tuning(),
)


def average_pool(x: Tensor, fused: bool = True) -> Tensor:
    """Return the 3×3 average of `x` [B,C,H,W], with stride 1 and padding 1."""
    return AVERAGE_POOL(x, fused=fused)


def max_pool(x: Tensor, stride: int, padding: int, fused: bool = True) -> Tensor:
    """Return the 3×3 maximum of `x` [B,C,H,W], with `stride` 1 or 2 and `padding` 0 or 1."""
    return MAX_POOL(x, stride, padding, fused=fused)
