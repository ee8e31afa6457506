"""MCN's 3D network: the last three stages of a 3D ResNet-18, with pre-activation as in ECO.

Each block returns its residual sum, and that sum after batch norm and ReLU.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from fastvar.models.backbones.base import scale_channels
from fastvar.ops.batch_norm.layer import BatchNorm
from fastvar.ops.conv_bn_relu import apply_conv_norm
from fastvar.ops.convolution import Conv3d
from fastvar.ops.stem3d import stem3d


class Stem3D(nn.Module):
    """The first 3D layer: frame maps [B·N,C,H,W] -> a sum and its activation, each [B,`out_channels`,N,H,W]."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv2 = Conv3d(in_channels, out_channels, 3, padding=1)
        self.bn = BatchNorm(out_channels)

    def forward(self, frames: Tensor, segment_count: int) -> tuple[Tensor, Tensor]:
        return stem3d(frames, segment_count, self.conv2, self.bn)


class Block3D(nn.Module):
    """A residual block. With a `stride` of 2, `shortcut` is "pad" or "conv"."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, shortcut: str = "pad") -> None:
        super().__init__()
        self.stride = stride
        self.conv1 = Conv3d(in_channels, out_channels, 3, stride, 1)
        self.bn1 = BatchNorm(out_channels)
        self.conv2 = Conv3d(out_channels, out_channels, 3, padding=1)
        self.bn = BatchNorm(out_channels)
        self.down = Conv3d(in_channels, out_channels, 3, stride, 1) if stride > 1 and shortcut == "conv" else None

    def forward(self, residual_sum: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        residual_sum = self.conv2(apply_conv_norm(activation, self.conv1, self.bn1)) + (
            residual_sum if self.stride == 1 else self._compute_strided_shortcut(activation)
        )
        return residual_sum, self.bn(residual_sum)

    def _compute_strided_shortcut(self, activation: Tensor) -> Tensor:
        if self.down is not None:
            return self.down(activation)
        # With channels on the last axis, the padded copy and its gradient stay channels-last.
        subsampled = activation.permute(0, 2, 3, 4, 1)[:, ::2, ::2, ::2]
        return F.pad(subsampled, (0, self.conv2.out_channels - activation.shape[1])).permute(0, 4, 1, 2, 3)


class ResNet3D(nn.Module):
    """Frame maps [B·N,C,H,W] -> [B,512,N/4,H/4,W/4]."""

    def __init__(self, in_channels: int, shortcut: str, width: float = 1.0) -> None:
        super().__init__()
        stage3_channels, stage4_channels, self.channels = (
            scale_channels(channels, width) for channels in (128, 256, 512)
        )
        self.res3a = Stem3D(in_channels, stage3_channels)
        self.res3b = Block3D(stage3_channels, stage3_channels)
        self.res4a = Block3D(stage3_channels, stage4_channels, 2, shortcut)
        self.res4b = Block3D(stage4_channels, stage4_channels)
        self.res5a = Block3D(stage4_channels, self.channels, 2, shortcut)
        self.res5b = Block3D(self.channels, self.channels)

    def forward(self, frames: Tensor, segment_count: int) -> Tensor:
        residual_sum, activation = self.res3a(frames, segment_count)
        for block in (self.res3b, self.res4a, self.res4b, self.res5a, self.res5b):
            residual_sum, activation = block(residual_sum, activation)
        return activation
