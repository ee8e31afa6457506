"""A size-preserving convolution that accumulates a batch norm's statistics as it writes its output.

It is a candidate for MCN's 3D stem and the 3×3×3 layers after it. On a GPU, forward is Triton's and backward cuDNN's.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastvar.ops.convolution_kernels.tuning import (
    MIN_SPEEDUP,
    append_reference_statistics,
    append_statistics,
    create_exact_tensor,
)
from fastvar.ops.convolution_kernels.winograd import WINOGRAD
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.core.memory_format import empty_channels_last, to_channels_last, to_pixel_rows
from fastvar.ops.core.tilings import SAME_SIZE_TILINGS
from fastvar.ops.dispatch import Operation
from fastvar.ops.tuning.signature import Tuning


def _supports_inputs(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    out_channels, in_channels, *kernel_size = weight.shape
    return x.shape[1] == in_channels and in_channels % 16 == 0 and out_channels % 16 == 0 and kernel_size == [3, 3, 3]


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, candidate: str) -> tuple[Tensor, Tensor]:
    """Return the output for the tiling `candidate`, and partial sums [parts,2,K] of it and its squares."""
    return _forward(x, weight.to(x.dtype), bias, candidate)


@custom_op("fastvar::convolve_with_sums", mutates_args=())
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, candidate: str) -> tuple[Tensor, Tensor]:
    from fastvar.ops.convolution_kernels import conv3d_stats_triton

    y, sums = _allocate_outputs(x, weight, bias, candidate)
    operands = to_pixel_rows(x), to_channels_last(weight), None if bias is None else bias.contiguous()
    conv3d_stats_triton.run_forward(*operands, y, sums, SAME_SIZE_TILINGS[candidate])
    return y, sums


def _allocate_outputs(x: Tensor, weight: Tensor, bias: Tensor | None, candidate: str) -> tuple[Tensor, Tensor]:
    y = empty_channels_last(x, (x.shape[0], weight.shape[0], *x.shape[2:]))
    part_count = -(-x.numel() // (x.shape[1] * SAME_SIZE_TILINGS[candidate].pixel_count))
    return y, x.new_empty((part_count, 2, weight.shape[0]), dtype=torch.float32)


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.has_bias = inputs[2] is not None
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    ones, padding = [1] * (x.dim() - 2), [size // 2 for size in weight.shape[2:]]
    geometry = ones, padding, ones, False, [0] * len(ones), 1
    output_mask = [*ctx.needs_input_grad[:2], ctx.has_bias and ctx.needs_input_grad[2]]
    gradients = torch.ops.aten.convolution_backward(
        to_channels_last(dy), to_channels_last(x), weight, [len(weight)], *geometry, output_mask
    )
    return *gradients, None


_forward.register_fake(_allocate_outputs)
_forward.register_autograd(_compute_gradients, setup_context=_setup_context)


def _convolve_with_pytorch(clip: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.conv3d(clip, weight.to(clip.dtype), None if bias is None else bias.to(clip.dtype), padding=1)


def _run_candidate(candidate: str, clip: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    if clip.is_cuda:
        return append_statistics(*convolve(clip, weight, bias, candidate))
    return append_statistics(*WINOGRAD.convolve(clip, weight, bias, (1, 1, 1), (1, 1, 1), True))


def _create_example(generator: torch.Generator, dtype: torch.dtype) -> list[Tensor]:
    shapes = [(2, 32, 3, 9, 10), (128, 32, 3, 3, 3), (128,)]
    clip, weight, bias = (create_exact_tensor(shape, generator) for shape in shapes)
    return [tensor.requires_grad_() for tensor in (clip.to(dtype), weight, bias)]


_CANDIDATES = {name: partial(_run_candidate, name) for name in SAME_SIZE_TILINGS}
STEM3D = Operation(
    "stem3d",
    next(iter(_CANDIDATES.values())),
    lambda *arguments: append_reference_statistics(_convolve_with_pytorch(*arguments)),
    _create_example,
    gpu_path="triton",
    supports_inputs=_supports_inputs,
    tuning=Tuning(
        _CANDIDATES,
        baseline=lambda *arguments: append_statistics(_convolve_with_pytorch(*arguments), None),
        min_speedup=MIN_SPEEDUP,
        times_backward=False,
        parameter_indices=(1, 2),
        expansion=2,
    ),
)
