"""The 7×7 stride-2 convolution at the start of BN-Inception and ResNet, on a GPU: cuDNN is slow with few channels."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvar.ops.convolution_kernels.tuning import (
    MIN_SPEEDUP,
    append_reference_statistics,
    append_statistics,
    create_exact_tensor,
)
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.core.memory_format import empty_channels_last, to_channels_last
from fastvar.ops.core.tilings import FIRST_CONVOLUTION_TILINGS
from fastvar.ops.dispatch import HALF_TOLERANCES, Operation
from fastvar.ops.tuning.signature import Tuning

OUT_CHANNELS = 64
GEOMETRY = (2, 2, 3, 3)  # strides, then paddings


def _supports_inputs(images: Tensor, weight: Tensor, with_sums: bool) -> bool:
    has_even_size = images.shape[2] % 2 == 0 and images.shape[3] % 2 == 0
    return weight.shape == (OUT_CHANNELS, images.shape[1], 7, 7) and has_even_size and not images.requires_grad


def convolve(images: Tensor, weight: Tensor, candidate: str) -> tuple[Tensor, Tensor]:
    """Return the output [B,64,H/2,W/2] for the tiling `candidate`, and partial sums [parts,2,64] of it and its squares.

    `images` [B,C,H,W] gets no gradient.
    """
    return _forward(to_channels_last(images), weight, candidate)


@custom_op("fastvar::first_convolution", mutates_args=())
def _forward(images: Tensor, weight: Tensor, candidate: str) -> tuple[Tensor, Tensor]:
    from fastvar.ops.convolution_kernels import conv7x7_triton

    y, sums = _allocate_outputs(images, weight, candidate)
    taps = F.pad(weight.to(images.dtype).movedim(1, -1), (0, 0, 1, 0)).contiguous()
    conv7x7_triton.run_forward(to_channels_last(images), taps, y, sums, FIRST_CONVOLUTION_TILINGS[candidate][0])
    return y, sums


@custom_op("fastvar::first_convolution_weight_gradient", mutates_args=())
def _compute_weight_gradient(images: Tensor, dy: Tensor, candidate: str) -> Tensor:
    from fastvar.ops.convolution_kernels import conv7x7_triton

    tiling = FIRST_CONVOLUTION_TILINGS[candidate][1]
    partial_sums = conv7x7_triton.compute_weight_gradient(to_channels_last(images), to_channels_last(dy), tiling)
    return partial_sums[:, :, :, 1:].sum(0).movedim(-1, 1)


def _allocate_outputs(images: Tensor, weight: Tensor, candidate: str) -> tuple[Tensor, Tensor]:
    batch_size, _, height, width = images.shape
    y = empty_channels_last(images, (batch_size, OUT_CHANNELS, height // 2, width // 2))
    part_count = -(-y.numel() // (OUT_CHANNELS * FIRST_CONVOLUTION_TILINGS[candidate][0].pixel_count))
    return y, images.new_empty((part_count, 2, OUT_CHANNELS), dtype=torch.float32)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: tuple[Tensor, Tensor]) -> None:
    images, _, ctx.candidate = inputs
    ctx.save_for_backward(images)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


_forward.register_fake(_allocate_outputs)
_forward.register_autograd(
    lambda ctx, dy, _: (None, _compute_weight_gradient(*ctx.saved_tensors, dy, ctx.candidate), None),
    setup_context=_setup_context,
)
_compute_weight_gradient.register_fake(
    lambda images, *_: empty_channels_last(images, (OUT_CHANNELS, images.shape[1], 7, 7), dtype=torch.float32)
)


def _convolve_with_pytorch(images: Tensor, weight: Tensor) -> Tensor:
    return torch.conv2d(to_channels_last(images), weight.to(images.dtype), None, 2, 3)


def _run_reference(images: Tensor, weight: Tensor, with_sums: bool) -> list[Tensor]:
    y = _convolve_with_pytorch(images, weight)
    return append_reference_statistics(y) if with_sums else [y]


def _run_baseline(images: Tensor, weight: Tensor, with_sums: bool) -> list[Tensor]:
    y = _convolve_with_pytorch(images, weight)
    return append_statistics(y, None) if with_sums else [y]


def _run_candidate(candidate: str, images: Tensor, weight: Tensor, with_sums: bool) -> list[Tensor]:
    y, sums = convolve(images, weight, candidate)
    return append_statistics(y, sums) if with_sums else [y]


def _create_example(channels: int, generator: torch.Generator, dtype: torch.dtype) -> list[Any]:
    images, weight = (
        create_exact_tensor(shape, generator) for shape in [(2, channels, 18, 22), (OUT_CHANNELS, channels, 7, 7)]
    )
    return [images.to(dtype), weight.requires_grad_(), True]


_CANDIDATES = {name: partial(_run_candidate, name) for name in FIRST_CONVOLUTION_TILINGS}
CONV7X7 = Operation(
    "first_convolution",
    next(iter(_CANDIDATES.values())),
    _run_reference,
    partial(_create_example, 3),
    HALF_TOLERANCES,
    gpu_path="triton",
    devices=("cuda",),
    more_examples=(
        partial(_create_example, 10),
        partial(_create_example, 20),
    ),  # each channel count is compiled separately
    supports_inputs=_supports_inputs,
    tuning=Tuning(_CANDIDATES, _run_baseline, MIN_SPEEDUP, parameter_indices=(1,), expansion=6),
)
