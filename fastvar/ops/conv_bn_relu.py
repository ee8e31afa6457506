"""Convolutions fused with their batch norms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastvar.ops.batch_norm.layer import BatchNorm, apply_batch_norms
from fastvar.ops.convolution import Conv2d, Conv3d, convolve, convolve_with_sums, select_epilogue_kernel
from fastvar.ops.dispatch import FusedModule


def convolve_without_bias(x: Tensor, conv: Conv2d | Conv3d) -> Tensor:
    """Return `conv(x)` without its bias, which the following batch norm applies."""
    return convolve(x, conv.weight, None, conv.stride, conv.padding, conv.fused)


def apply_conv_norm(
    x: Tensor,
    conv: Conv2d | Conv3d,
    norm: BatchNorm,
    residual: Tensor | None = None,
    relu: bool = True,
    pool_padding: int | None = None,
) -> Tensor:
    """Return relu(norm(conv(x)) + residual), after a 3×3 max pool of stride 2 if `pool_padding` is given."""
    if not conv.fused:
        return norm(conv(x), residual, relu, pool_padding=pool_padding)
    if not norm.training:
        if pool_padding is None and norm.supports_kernel:
            parameters = conv.bias, norm.weight, norm.bias
            kernel = select_epilogue_kernel(x, conv.weight, conv.stride, conv.padding, residual, parameters)
            if kernel is not None:
                return kernel(norm.create_epilogue(conv.bias, residual, relu))
        return norm(convolve_without_bias(x, conv), residual, relu, conv.bias, pool_padding=pool_padding)
    y, sums = convolve_with_sums(x, conv.weight, None, conv.stride, conv.padding)
    return norm(y, residual, relu, conv.bias, sums, pool_padding)


class ConvBNReLU(FusedModule):
    """A 2D convolution with padding `kernel_size // 2`, batch norm and ReLU."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, bias: bool = True
    ) -> None:
        super().__init__()
        self.conv = Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=bias)
        self.bn = BatchNorm(out_channels)

    def forward(self, x: Tensor, pool_padding: int | None = None) -> Tensor:
        return apply_conv_norm(x, self.conv, self.bn, pool_padding=pool_padding)


def project_branches(x: Tensor, layers: Sequence[ConvBNReLU]) -> dict[ConvBNReLU, Tensor]:
    """Return each layer's output for `x` [B,C,H,W] before its bias, from one merged 1×1 convolution."""
    weight = torch.cat([layer.conv.weight for layer in layers])
    parts = convolve(x, weight, None, (1, 1), (0, 0)).split([layer.conv.out_channels for layer in layers], 1)
    return dict(zip(layers, parts, strict=True))


def normalize_branches(conv_outputs: dict[ConvBNReLU, Tensor], concatenate: bool = False) -> list[Tensor]:
    """Apply each layer's bias, batch norm and ReLU to its entry in `conv_outputs` in one pass."""
    biases: list = [layer.conv.bias for layer in conv_outputs]
    return apply_batch_norms([layer.bn for layer in conv_outputs], list(conv_outputs.values()), biases, concatenate)
