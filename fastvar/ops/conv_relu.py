"""VGG's layer: a 3×3 or 1×1 convolution, its bias, ReLU and an optional max pool.

On a GPU, RGB input has a Triton kernel, since cuDNN underuses the tensor cores with three channels.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvar.ops.bias_relu import BIAS_RELU, bias_relu
from fastvar.ops.convolution import Conv2d, convolve, select_epilogue_kernel
from fastvar.ops.convolution_kernels.cpu import RELU, Epilogue
from fastvar.ops.convolution_kernels.tuning import MIN_SPEEDUP, create_exact_tensor
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.core.memory_format import to_channels_last
from fastvar.ops.core.recompute import set_recompute_fn
from fastvar.ops.core.tilings import CONV_RELU_TILINGS
from fastvar.ops.dispatch import HALF_TOLERANCES, Operation, get_compute_dtype
from fastvar.ops.tuning.signature import Tuning


class ConvReLU(Conv2d):
    """A size-preserving 2D convolution and ReLU, followed by a 2×2 max pool if `pool`."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, pool: bool = False) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        if self.fused and not self.pool:
            x = x.to(get_compute_dtype(x))
            if (candidate := RGB_CONV_RELU.select_candidate(x, self.weight, self.bias)) is not None:
                run_layer = partial(run_kernel, x, self.weight, self.bias, candidate)
                y = run_layer()
                set_recompute_fn(y, run_layer)  # VGG's largest activation is also its cheapest to compute
                return y
            kernel = select_epilogue_kernel(x, self.weight, self.stride, self.padding, parameters=[self.bias])
            if kernel is not None:
                return kernel(Epilogue(None, self.bias.float(), None, RELU))
        y = convolve(x, self.weight, None, self.stride, self.padding, self.fused)
        return bias_relu(y, self.bias, self.pool, self.fused)


def _supports_inputs(images: Tensor, weight: Tensor, bias: Tensor) -> bool:
    return images.shape[1] == 3 and weight.shape[1:] == (3, 3, 3) and len(weight) <= 128 and not images.requires_grad


def run_reference(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return relu(conv2d(images, weight, bias)) for `images` [B,3,H,W] and `weight` [K,3,3,3]."""
    return F.relu(F.conv2d(images, weight.to(images.dtype), bias.to(images.dtype), padding=1))


def _run_baseline(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return BIAS_RELU.kernel(F.conv2d(to_channels_last(images), weight.to(images.dtype), padding=1), bias, False)


def run_kernel(images: Tensor, weight: Tensor, bias: Tensor, candidate: str) -> Tensor:
    """`run_reference` as one matrix product with the tiling `candidate`, without a gradient for `images`.

    The bias is a 28th tap, whose input is 1.
    """
    taps = torch.cat([weight.movedim(1, -1).flatten(1), bias[:, None]], dim=1).float()
    return _forward(images.movedim(1, -1), taps, candidate).movedim(-1, 1)


@custom_op("fastvar::rgb_conv_relu", mutates_args=())
def _forward(images: Tensor, taps: Tensor, candidate: str) -> Tensor:
    from fastvar.ops.convolution_kernels import conv_relu_triton

    return conv_relu_triton.run_forward(images.contiguous(), taps.contiguous(), CONV_RELU_TILINGS[candidate][0])


@custom_op("fastvar::rgb_conv_relu_backward", mutates_args=())
def _backward(gradient: Tensor, images: Tensor, taps: Tensor, candidate: str) -> Tensor:
    from fastvar.ops.convolution_kernels import conv_relu_triton

    tiling = CONV_RELU_TILINGS[candidate][1]
    return conv_relu_triton.run_backward(gradient.contiguous(), images.contiguous(), taps.contiguous(), tiling)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    *tensors, ctx.candidate = inputs
    ctx.save_for_backward(*tensors)


_forward.register_fake(lambda images, taps, _: images.new_empty(*images.shape[:3], taps.shape[0]))
_backward.register_fake(lambda gradient, images, taps, _: taps.new_empty(taps.shape))
_forward.register_autograd(
    lambda ctx, gradient: (None, _backward(gradient, *ctx.saved_tensors, ctx.candidate), None),
    setup_context=_setup_context,
)


def _create_example(generator: torch.Generator, dtype: torch.dtype) -> list[Any]:
    images, weight, bias = (create_exact_tensor(shape, generator) for shape in [(3, 3, 13, 18), (64, 3, 3, 3), (64,)])
    return [images.to(dtype), weight.requires_grad_(), bias.requires_grad_()]


_CANDIDATES = {name: partial(run_kernel, candidate=name) for name in CONV_RELU_TILINGS}
RGB_CONV_RELU = Operation(
    "rgb_conv_relu",
    next(iter(_CANDIDATES.values())),
    run_reference,
    _create_example,
    HALF_TOLERANCES,
    gpu_path="triton",
    devices=("cuda",),
    supports_inputs=_supports_inputs,
    tuning=Tuning(_CANDIDATES, _run_baseline, MIN_SPEEDUP, parameter_indices=(1, 2), expansion=22),
)
