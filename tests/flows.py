"""Frames whose motion is known, and Middlebury's pairs."""

import numpy as np
import torch
from PIL import Image
from torch.nn import functional


def make_translating_frames(count, height, width, shift=(1, 0), seed=0):
    """uint8 [count,H,W]: a smooth texture that moves by `shift` = (right, down) whole pixels a frame."""
    margin = count * max(map(abs, shift))
    size = (height + 2 * margin, width + 2 * margin)
    coarse = torch.rand(1, 1, size[0] // 5 + 2, size[1] // 5 + 2, generator=torch.Generator().manual_seed(seed))
    texture = (255 * functional.interpolate(coarse, size, mode="bicubic")[0, 0]).clamp(0, 255).byte()
    corners = [(margin - index * shift[1], margin - index * shift[0]) for index in range(count)]
    return torch.stack([texture[top : top + height, left : left + width] for top, left in corners])


def expand_to_rgb(frames):
    """Return uint8 [N, H, W, 3] for gray `frames` [N, H, W]."""
    return frames[..., None].expand(-1, -1, -1, 3).contiguous()


def compute_endpoint_errors(flow, other):
    """Return the distances [..., H, W] between the vectors of two flows [..., 2, H, W]."""
    return (flow.cpu() - other.cpu()).norm(dim=-3)


def read_middlebury_pair(directory):
    """Return two gray frames, and the ground-truth flow [2,H,W] with NaN where it is unknown."""
    frames = np.stack([np.array(Image.open(directory / f"frame{number}.png").convert("L")) for number in (10, 11)])
    ground_truth = np.fromfile(directory / "flow10.flo", np.float32, offset=12).reshape(*frames.shape[1:], 2)
    return torch.from_numpy(frames), torch.from_numpy(np.where(abs(ground_truth) > 1e9, np.nan, ground_truth)).permute(
        2, 0, 1
    )
