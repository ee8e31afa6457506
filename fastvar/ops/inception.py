"""An Inception module, with sibling branches fused into shared passes."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from fastvar.ops.conv_bn_relu import ConvBNReLU, convolve_without_bias, normalize_branches, project_branches
from fastvar.ops.dispatch import FusedModule
from fastvar.ops.pool import average_pool, max_pool

Pool = Literal["avg", "max"]


class Inception(FusedModule):
    """Maps [N,C,H,W] -> (the concatenated branches, the output of the double branch's first 3×3 convolution).

    Args:
        in_channels: C.
        channels: Output channels of the seven layers: 1×1; reduce, 3×3; reduce, 3×3, 3×3; the pool's projection. If the
            first and last are 0, the module has stride 2 and outputs its pooled input without a projection.
        pool: The type of the pooling branch.
    """

    def __init__(self, in_channels: int, channels: Sequence[int], pool: Pool) -> None:
        super().__init__()
        point, single_reduce, single, double_reduce, double_1, double_2, projection = channels
        self.pool, stride = pool, 1 if point else 2
        self.point = ConvBNReLU(in_channels, point, 1) if point else None
        self.single_reduce = ConvBNReLU(in_channels, single_reduce, 1)
        self.single = ConvBNReLU(single_reduce, single, 3, stride)
        self.double_reduce = ConvBNReLU(in_channels, double_reduce, 1)
        self.double_1 = ConvBNReLU(double_reduce, double_1, 3)
        self.double_2 = ConvBNReLU(double_1, double_2, 3, stride)
        self.pool_proj = ConvBNReLU(in_channels, projection, 1) if projection else None
        self.out_channels = point + single + double_2 + (projection or in_channels)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.fused:
            return self._forward_fused(x)
        middle = self.double_1(self.double_reduce(x))
        branches = [self.single(self.single_reduce(x)), self.double_2(middle)]
        if self.point is None or self.pool_proj is None:
            return torch.cat([*branches, max_pool(x, 2, 0, fused=False)], 1), middle
        pooled = average_pool(x, fused=False) if self.pool == "avg" else max_pool(x, 1, 1, fused=False)
        return torch.cat([self.point(x), *branches, self.pool_proj(pooled)], 1), middle

    def _forward_fused(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # An average commutes with the projection after it, which leaves far fewer channels to pool.
        pointwise_layers = [
            self.point,
            self.single_reduce,
            self.double_reduce,
            self.pool_proj if self.pool == "avg" else None,
        ]
        projected = project_branches(x, [layer for layer in pointwise_layers if layer is not None])
        single, double = normalize_branches(
            {layer: projected[layer] for layer in (self.single_reduce, self.double_reduce)}
        )
        middle = self.double_1(double)
        branch_outputs = {
            self.single: convolve_without_bias(single, self.single.conv),
            self.double_2: convolve_without_bias(middle, self.double_2.conv),
        }
        if self.point is None or self.pool_proj is None:
            return torch.cat([*normalize_branches(branch_outputs, concatenate=True), max_pool(x, 2, 0)], 1), middle
        if self.pool == "avg":
            pooled = average_pool(projected[self.pool_proj])
        else:
            pooled = convolve_without_bias(max_pool(x, 1, 1), self.pool_proj.conv)
        branch_outputs = {self.point: projected[self.point], **branch_outputs, self.pool_proj: pooled}
        return normalize_branches(branch_outputs, concatenate=True)[0], middle
