"""The first half of a ConvNeXt block: a 7×7 depthwise convolution, then a layer norm over the channels.

The kernel is for the CPU, and has no gradient.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvar.ops.convolution_kernels.gemm import CHANNEL_MULTIPLE
from fastvar.ops.core import extension
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.dispatch import Operation, needs_gradient

KERNEL_SIZE = 7
EPSILON = 1e-6


def run_reference(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`depthwise_norm` in PyTorch operators."""
    pixels = F.conv2d(x, weight, bias, padding=KERNEL_SIZE // 2, groups=len(weight)).movedim(1, -1)
    return F.layer_norm(pixels, scale.shape, scale, shift, EPSILON).movedim(-1, 1)


def run_kernel(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`depthwise_norm` in the compiled kernel."""
    return _forward(x.movedim(1, -1), weight[:, 0].movedim(0, -1), bias, scale, shift).movedim(-1, 1)


@custom_op("fastvar::depthwise_norm", mutates_args=())
def _forward(x: Tensor, taps: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    parameters = (tensor.float().contiguous() for tensor in (taps, bias, scale, shift))
    extension.call("depthwise_norm", x.contiguous(), *parameters, EPSILON, out)
    return out


_forward.register_fake(lambda x, *_: x.new_empty(x.shape))


def _create_example(generator: torch.Generator, dtype: torch.dtype) -> list[Tensor]:
    x, *parameters = (
        torch.randn(shape, generator=generator)
        for shape in [(2, 48, 9, 13), (48, 1, KERNEL_SIZE, KERNEL_SIZE), *[(48,)] * 3]
    )
    return [x.to(dtype), *parameters]


def _supports_inputs(x: Tensor, weight: Tensor, *vectors: Tensor) -> bool:
    return x.shape[1] == len(weight) and len(weight) % CHANNEL_MULTIPLE == 0 and not needs_gradient(x, weight, *vectors)


DEPTHWISE_NORM = Operation(
    "depthwise_norm", run_kernel, run_reference, _create_example, devices=("cpu",), supports_inputs=_supports_inputs
)


def depthwise_norm(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor, fused: bool = True) -> Tensor:
    """Convolve `x` [N,C,H,W] with `weight` [C,1,7,7] and `bias` [C], then normalize with `scale` and `shift` [C]."""
    return DEPTHWISE_NORM(x, weight, bias, scale, shift, fused=fused)
