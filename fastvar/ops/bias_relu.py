"""Bias, ReLU and an optional 2×2 max pool in one pass. The backward pass also sums the bias gradient.

With the pool, backward saves one byte for each pooled value instead of the full-size activation.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvar.ops.core import extension
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.core.packing import pad_channels, to_aligned
from fastvar.ops.dispatch import Operation
from fastvar.ops.tuning.signature import Tuning


def run_reference(x: Tensor, bias: Tensor, pool: bool) -> Tensor:
    """`bias_relu` in PyTorch operators."""
    y = F.relu(x + bias.to(x.dtype)[:, None, None])
    return F.max_pool2d(y, 2) if pool else y


def run_kernel(x: Tensor, bias: Tensor, pool: bool) -> Tensor:
    """`bias_relu` in the compiled kernel, with the channels padded to a multiple of 8."""
    _, channels, height, width = x.shape
    if pool and (height % 2 or width % 2):
        x = x[:, :, : height // 2 * 2, : width // 2 * 2]
    y = _forward(pad_channels(x.movedim(1, -1)), pad_channels(bias.float()), pool)[0].movedim(-1, 1)
    return y[:, :channels] if channels % 8 else y


def _allocate_outputs(x: Tensor, bias: Tensor, pool: bool) -> tuple[Tensor, Tensor]:
    batch_size, height, width, channels = x.shape
    out = x.new_empty((batch_size, height // 2, width // 2, channels) if pool else x.shape)
    return out, x.new_empty(out.shape if pool else 0, dtype=torch.uint8)


@custom_op("fastvar::bias_relu", mutates_args=())
def _forward(x: Tensor, bias: Tensor, pool: bool) -> tuple[Tensor, Tensor]:
    out, argmax_indices = _allocate_outputs(x, bias, pool)
    extension.call("bias_relu_forward", to_aligned(x), to_aligned(bias), out, argmax_indices if pool else None)
    return out, argmax_indices


def _allocate_gradients(gradient: Tensor, saved: Tensor, pool: bool) -> tuple[Tensor, Tensor]:
    batch_size, height, width, channels = gradient.shape
    dx = gradient.new_empty((batch_size, 2 * height, 2 * width, channels) if pool else gradient.shape)
    return dx, gradient.new_empty(channels, dtype=torch.float32)


@custom_op("fastvar::bias_relu_backward", mutates_args=())
def _backward(gradient: Tensor, saved: Tensor, pool: bool) -> tuple[Tensor, Tensor]:
    dx, d_bias = _allocate_gradients(gradient, saved, pool)
    partial_sums = d_bias.new_empty(extension.call("bias_relu_task_count", gradient), len(d_bias))
    extension.call("bias_relu_backward", to_aligned(gradient), to_aligned(saved), pool, dx, partial_sums)
    return dx, torch.sum(partial_sums, 0, out=d_bias)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: tuple[Tensor, Tensor]) -> None:
    out, argmax_indices = output
    ctx.pool = inputs[2]
    ctx.save_for_backward(argmax_indices if ctx.pool else out)
    ctx.set_materialize_grads(False)  # or autograd would allocate a gradient for argmax_indices


def _compute_gradients(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    return (None, None, None) if gradient is None else (*_backward(gradient, ctx.saved_tensors[0], ctx.pool), None)


_forward.register_fake(_allocate_outputs)
_backward.register_fake(_allocate_gradients)
_forward.register_autograd(_compute_gradients, setup_context=_setup_context)


def _create_example(pool: bool, generator: torch.Generator, dtype: torch.dtype) -> list[Any]:
    x = torch.randn(3, 24, 10, 14, generator=generator).to(dtype)
    return [x.requires_grad_(), torch.randn(24, generator=generator).requires_grad_(), pool]


_TUNING = Tuning(parameter_indices=(1,))
BIAS_RELU = Operation("bias_relu", run_kernel, run_reference, partial(_create_example, False), tuning=_TUNING)
BIAS_RELU_POOL = Operation("bias_relu_pool", run_kernel, run_reference, partial(_create_example, True), tuning=_TUNING)


def bias_relu(x: Tensor, bias: Tensor, pool: bool = False, fused: bool = True) -> Tensor:
    """Return relu(x + bias) for `x` [N,C,H,W] and `bias` [C], after a 2×2 max pool if `pool`."""
    return (BIAS_RELU_POOL if pool else BIAS_RELU)(x, bias, pool, fused=fused)
