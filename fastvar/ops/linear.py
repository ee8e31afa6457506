"""Linear layers that the CPU runs as 1×1 convolutions.

That kernel reads float32 weights without a cast, and has an epilogue. PyTorch would run a float32 product in MKL,
which is half as fast on AMD processors.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvar.ops.convolution import select_epilogue_kernel
from fastvar.ops.convolution_kernels.cpu import GELU, IDENTITY, Epilogue
from fastvar.ops.convolution_kernels.gemm import GEMM_CONV
from fastvar.ops.dispatch import FusedModule, get_compute_dtype

_POINTWISE = (1, 1), (0, 0)  # stride and padding


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return x·weightᵀ + bias. The parameters are cast to the dtype that `x` is computed in."""
    dtype = get_compute_dtype(x)
    return F.linear(x, weight.to(dtype), None if bias is None else bias.to(dtype))


class Linear(FusedModule, nn.Linear):
    """`nn.Linear` that uses the `gemm_conv` kernel where it supports the input. Its weight may be stored in 16 bits."""

    def forward(self, x: Tensor) -> Tensor:
        if self.fused and x.is_cpu and self.weight.is_cpu:
            pixels = x.to(get_compute_dtype(x)).reshape(-1, x.shape[-1], 1, 1)
            weight = _get_conv_weight(self)
            arguments = pixels, weight.to(torch.promote_types(weight.dtype, pixels.dtype)), self.bias, *_POINTWISE
            if GEMM_CONV.can_use_kernel(*arguments):
                return GEMM_CONV.kernel(*arguments).view(*x.shape[:-1], -1)
        return apply_linear(x, self.weight, self.bias)


def convert_linear_layers(network: nn.Module) -> None:
    """Change the class of every `nn.Linear` in `network` to `Linear`."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


def apply_residual_mlp(x: Tensor, first: Linear, second: Linear, gain: Tensor, residual: Tensor) -> Tensor:
    """Return residual + gain·second(gelu(first(x))) over the channels of `x` and `residual` [N,C,H,W]."""
    kernel = (
        select_epilogue_kernel(x, _get_conv_weight(first), *_POINTWISE, None, [first.bias]) if first.fused else None
    )
    if kernel is None:
        hidden = F.gelu(first(x.movedim(1, -1))).movedim(-1, 1)
    else:
        hidden = kernel(Epilogue(None, first.bias.float(), None, GELU))
        kernel = select_epilogue_kernel(hidden, _get_conv_weight(second), *_POINTWISE, residual, [gain, second.bias])
    if kernel is None:
        return residual + (gain * second(hidden.movedim(1, -1))).movedim(-1, 1)
    return kernel(Epilogue(gain.float(), gain.float() * second.bias, residual, IDENTITY))


def _get_conv_weight(layer: Linear) -> Tensor:
    return layer.weight[:, :, None, None]
