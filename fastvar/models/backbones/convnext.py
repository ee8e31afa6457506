"""ConvNeXt (Liu et al., 2022) on the fused layers, with the parameter names of timm's feature extractor."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvar.models.backbones.base import Backbone, Branch, keep_tap
from fastvar.ops.convolution import Conv2d
from fastvar.ops.depthwise_norm import EPSILON, KERNEL_SIZE, depthwise_norm
from fastvar.ops.dispatch import FusedModule
from fastvar.ops.linear import Linear, apply_residual_mlp

# The blocks of the third stage, and the channels of the first.
CONVNEXTS = {"convnext_tiny": (9, 96), "convnext_small": (27, 96), "convnext_base": (27, 128)}


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of maps [N,C,H,W]."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.movedim(1, -1), self.normalized_shape, self.weight, self.bias, self.eps).movedim(-1, 1)


class Mlp(nn.Module):
    """The two linear layers of a `Block`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = Linear(channels, 4 * channels), Linear(4 * channels, channels)


class Block(FusedModule):
    """A residual block on maps [N,C,H,W]: depthwise convolution, layer norm and MLP."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((channels,), 1e-6))
        self.conv_dw = nn.Conv2d(channels, channels, KERNEL_SIZE, padding=KERNEL_SIZE // 2, groups=channels)
        self.norm = ChannelNorm(channels)
        self.mlp = Mlp(channels)

    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.conv_dw, self.norm
        assert conv.bias is not None
        normalized = depthwise_norm(x, conv.weight, conv.bias, norm.weight, norm.bias, self.fused)
        return apply_residual_mlp(normalized, self.mlp.fc1, self.mlp.fc2, self.gamma, x)


def _create_stage(channels: int, depth: int, has_downsample: bool) -> nn.Sequential:
    stage = nn.Sequential()
    if has_downsample:
        stage.add_module("downsample", nn.Sequential(ChannelNorm(channels // 2), Conv2d(channels // 2, channels, 2, 2)))
    stage.add_module("blocks", nn.Sequential(*(Block(channels) for _ in range(depth))))
    return stage


class ConvNeXt(Backbone):
    """The ConvNeXt `name`, a key of `CONVNEXTS`, with its tap at a `tap_stride` of 8 or 16."""

    def __init__(self, name: str, in_channels: int = 3, tap_stride: int = 8) -> None:
        super().__init__()
        depth, width = CONVNEXTS[name]
        self.net = nn.ModuleDict({"stem_0": Conv2d(in_channels, width, 4, 4), "stem_1": ChannelNorm(width)})
        for level, blocks in enumerate((3, 3, depth, 3)):
            self.net[f"stages_{level}"] = _create_stage(width << level, blocks, has_downsample=level > 0)
        self.tap = {8: "stages_1", 16: "stages_2"}[tap_stride]
        self.tap_channels, self.channels = width * tap_stride // 4, width * 8

    def forward(self, images: Tensor, branch: Branch = keep_tap) -> tuple[Tensor, Tensor]:
        maps = tap = images
        for name, layer in self.net.items():
            maps = layer(maps)
            if name == self.tap:
                tap = branch(maps)
        return tap, maps


def convert_hub_keys(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the hub's `weights` with this module's keys: `stages.0.blocks` becomes `net.stages_0.blocks`."""
    return {re.sub(r"^(stem|stages)\.", r"net.\1_", key): tensor for key, tensor in weights.items()}
