"""MDF's motion path: at each of five levels, MD3DCNN and a residual module that also reads the previous level."""

from functools import partial

import torch
from torch import Tensor, nn

from fastvar.models.backbones.vgg import initialize_layer
from fastvar.ops.batch_norm.layer import BatchNorm
from fastvar.ops.conv_bn_relu import apply_conv_norm
from fastvar.ops.conv_relu import ConvReLU
from fastvar.ops.convolution import Conv2d
from fastvar.ops.core.recompute import set_recompute_fn
from fastvar.ops.dispatch import FusedModule
from fastvar.ops.md3d import MD3DCNN
from fastvar.ops.strided_shortcut import split_strided_shortcut


def view_as_clips(frames: Tensor, length: int) -> Tensor:
    """View channels-last `frames` [B·T,C,H,W] as [B,C,T,H,W], where T is `length`."""
    return frames.unflatten(0, (-1, length)).transpose(1, 2)


def view_as_frames(clips: Tensor) -> Tensor:
    """View channels-last `clips` [B,C,T,H,W] as [B·T,C,H,W]."""
    return clips.transpose(1, 2).flatten(0, 1)


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions with batch norms, added to a given shortcut."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = initialize_layer(Conv2d(in_channels, out_channels, 3, stride, 1, bias=False))
        self.norm1 = BatchNorm(out_channels)
        self.conv2 = initialize_layer(Conv2d(out_channels, out_channels, 3, 1, 1, bias=False))
        self.norm2 = BatchNorm(out_channels)

    def forward(self, x: Tensor, shortcut: Tensor) -> Tensor:
        return apply_conv_norm(apply_conv_norm(x, self.conv1, self.norm1), self.conv2, self.norm2, shortcut)


class MotionLevel(FusedModule):
    """A backbone map for each frame, and the previous level's output for each step -> this level's output."""

    def __init__(self, tap_channels: int, channels: int, stride: int, is_first: bool, spatial: bool) -> None:
        super().__init__()
        self.stride = stride
        needs_reduction = tap_channels > channels
        self.reduction = (
            initialize_layer(ConvReLU(tap_channels, channels, kernel_size=1)) if needs_reduction else nn.Identity()
        )
        self.md3d = MD3DCNN(min(tap_channels, channels), spatial)
        in_channels = self.md3d.out_channels + (0 if is_first else channels)
        self.shortcut = initialize_layer(Conv2d(in_channels, channels, 1, bias=False))
        self.shortcut_norm = BatchNorm(channels)
        self.block1 = ResidualBlock(in_channels, channels, stride)
        self.block2 = None if is_first else ResidualBlock(channels, channels)

    def forward(self, tap: Tensor, previous: Tensor | None, frame_count: int) -> Tensor:
        features = self.reduction(tap)
        x, subsampled = split_strided_shortcut(
            self._compute_motion(features, previous, frame_count), self.stride, self.fused
        )
        if self.fused and self.stride > 1:  # these maps are three or four times the size of their inputs
            saved_inputs = features.detach().to(x.dtype), None if previous is None else previous.detach()
            set_recompute_fn(x, partial(self._compute_motion, *saved_inputs, frame_count))
        x = self.block1(x, apply_conv_norm(subsampled, self.shortcut, self.shortcut_norm, relu=False))
        return x if self.block2 is None else self.block2(x, x)

    @torch.no_grad()
    def init_near_identity(self) -> None:
        """Scale the weights so that the previous level's output passes through almost unchanged."""
        for block in filter(None, (self.block1, self.block2)):
            nn.init.constant_(block.norm2.weight, 0.1)
        if self.block2 is not None:
            self.shortcut.weight.mul_(0.03)
            nn.init.dirac_(self.shortcut.weight[:, self.md3d.out_channels :])

    def _compute_motion(self, features: Tensor, previous: Tensor | None, frame_count: int) -> Tensor:
        appended = None if previous is None else view_as_clips(previous, frame_count - 1)
        return view_as_frames(self.md3d(view_as_clips(features, frame_count), appended))
