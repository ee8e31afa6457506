"""The stem of MCN's 3D network: frames are viewed as a clip, then a 3×3×3 convolution, batch norm and ReLU.

Channels-last frames [B·N,C,H,W] have the memory layout of the channels-last clip [B,C,N,H,W], so nothing is copied.
The convolution sums its output and its squares, which replaces the batch norm's statistics pass.
"""

from torch import Tensor

from fastvar.ops.batch_norm.layer import BatchNorm
from fastvar.ops.convolution import Conv3d, convolve_with_sums


def stem3d(frames: Tensor, segments: int, conv: Conv3d, norm: BatchNorm) -> tuple[Tensor, Tensor]:
    """Return u = conv(clip) and relu(norm(u)), both [B,K,N,H,W], for `frames` [B·N,C,H,W] with N = `segments`."""
    clip = frames.unflatten(0, (-1, segments)).transpose(1, 2)
    u, sums = convolve_with_sums(clip, conv.weight, conv.bias, conv.stride, conv.padding, conv.fused)
    return u, norm(u, sums=sums)
