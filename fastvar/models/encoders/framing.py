"""Prepares clips inside the network: a square crop around their motion, and normalized brightness.

It uses only tensor operations without host synchronization, so that it runs in a CUDA graph and exports to ONNX.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastvar.devices.selection import use_autocast
from fastvar.structures.normalization import Normalization

MIN_SIDE = 32
PREVIEW_STRIDE = 4  # levels and motion are measured on means of this many pixels a side, which suppresses noise
_CLIPPED_FRACTION = 0.005  # of the values, at each end of the range
_MAX_BLACK_LEVEL, _MAX_GAIN = 1 / 8, 16
_TARGET_MEAN, _MIN_GAMMA = 0.3, 0.5
_MOTION_THRESHOLD = 0.1  # of the strongest motion
_CROP_DEVIATIONS = 4.0  # the crop's side, in standard deviations of the motion's position
_MIN_CROP_FRACTION = 0.35  # of the short side


class MotionFraming(nn.Module):
    """Normalized clips [B,N,3,H,W] -> [B,N,3,`side`,`side`]. All frames of a clip get one crop and one tone curve."""

    def __init__(self, side: int, normalization: Normalization) -> None:
        super().__init__()
        self.side = side
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.tensor(normalization.mean).view(-1, 1, 1) / 255, persistent=False)
        self.register_buffer("std", torch.tensor(normalization.std).view(-1, 1, 1) / 255, persistent=False)

    def extra_repr(self) -> str:
        return f"side={self.side}"

    @torch.no_grad()
    def forward(self, clips: Tensor) -> Tensor:
        with use_autocast(clips.device, torch.float32):
            clips = clips.float()
            preview = F.avg_pool2d(clips.flatten(0, 1), min(PREVIEW_STRIDE, *clips.shape[-2:])).unflatten(
                0, clips.shape[:2]
            )
            preview = preview * self.std + self.mean
            curve = fit_tone_curve(preview)
            box = find_motion_box(apply_tone_curve(preview, *curve), clips.shape[-2:])
            pixels = apply_tone_curve(crop_clips(clips, *box, self.side) * self.std + self.mean, *curve)
            return (pixels - self.mean) / self.std


def create_framing(side: int, normalization: Normalization) -> nn.Module:
    """Return a `MotionFraming`, or the identity if `side` is 0."""
    return MotionFraming(side, normalization) if side else nn.Identity()


def fit_tone_curve(pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the black level, gain and gamma [B,1,1,1,1] that give `pixels` [B,N,3,H,W] the range of a lit scene."""
    values = pixels.flatten(1)
    count = max(1, int(values.shape[1] * _CLIPPED_FRACTION))
    black = values.topk(count, largest=False).values[:, -1:].clamp(max=_MAX_BLACK_LEVEL)
    gain = 1 / (values.topk(count).values[:, -1:] - black).clamp(min=1 / _MAX_GAIN)
    mean = ((values - black) * gain).clamp(0, 1).mean(1, keepdim=True).clamp(1e-3, 0.99)
    gamma = (math.log(_TARGET_MEAN) / mean.log()).clamp(_MIN_GAMMA, 1.0)  # ONNX export needs bounds of one type
    return black.view(-1, 1, 1, 1, 1), gain.view(-1, 1, 1, 1, 1), gamma.view(-1, 1, 1, 1, 1)


def apply_tone_curve(pixels: Tensor, black: Tensor, gain: Tensor, gamma: Tensor) -> Tensor:
    """Return `pixels`, which range from 0 to 1, mapped by the result of `fit_tone_curve`."""
    return ((pixels - black) * gain).clamp(0, 1) ** gamma


def find_motion_box(preview: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the top, left and side [B] of a square around the motion, in pixels of a frame of `size` (H, W).

    Motion is the change between the frames of `preview` [B,N,3,h,w] above its median over positions, so flicker and
    sensor noise are none. A clip without motion, or with camera motion, gets about the largest central square.
    """
    changes = preview[:, 1:] - preview[:, :-1] if preview.shape[1] > 1 else torch.zeros_like(preview)
    energy = (changes - changes.mean((3, 4), keepdim=True)).square().mean((1, 2))
    motion = F.avg_pool2d(energy[:, None], min(2, *energy.shape[1:]))[:, 0].sqrt()
    median = motion.flatten(1).topk(max(1, motion.shape[1] * motion.shape[2] // 2)).values[:, -1]
    motion = motion - median.view(-1, 1, 1)
    motion = (motion - _MOTION_THRESHOLD * motion.amax((1, 2), keepdim=True)).clamp(min=0) + 1e-5
    motion = motion / motion.sum(2, keepdim=True).sum(1, keepdim=True)  # one CUDA reduction depends on alignment
    centers, deviations = [], []
    for weights, length in zip((motion.sum(2), motion.sum(1)), size, strict=True):
        positions = _list_centers(weights.shape[1], weights) * (length / weights.shape[1])
        centers.append((weights * positions).sum(1))
        deviations.append((weights * (positions - centers[-1][:, None]).square()).sum(1).sqrt())
    side = (_CROP_DEVIATIONS * torch.maximum(*deviations)).clamp(_MIN_CROP_FRACTION * min(size), float(min(size)))
    top, left = (
        torch.minimum((center - side / 2).clamp(min=0), length - side)
        for center, length in zip(centers, size, strict=True)
    )
    return top, left, side


def crop_clips(clips: Tensor, top: Tensor, left: Tensor, side: Tensor, output_side: int) -> Tensor:
    """Return each clip's square of `clips` [B,N,C,H,W], resized to `output_side` with antialiasing."""

    def compute_weights(start: Tensor, length: int) -> Tensor:
        step = (side / output_side)[:, None, None]
        positions = start[:, None, None] + _list_centers(output_side, clips)[:, None] * step
        weights = (1 - (positions - _list_centers(length, clips)).abs() / step.clamp(min=1)).clamp(min=0)
        return weights / weights.sum(2, keepdim=True)

    height, width = clips.shape[-2:]
    columns = clips.flatten(1, 3) @ compute_weights(left, width).transpose(1, 2)
    cropped = compute_weights(top, height)[:, None] @ columns.unflatten(1, (-1, height))
    return cropped.unflatten(1, clips.shape[1:3])


def _list_centers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device, dtype=like.dtype) + 0.5
