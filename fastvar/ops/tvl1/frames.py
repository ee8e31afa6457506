"""Pre- and post-processing of TV-L1, as in denseflow: resizing frames to grayscale, and quantizing flow."""

import numpy as np
import torch
from torch import Tensor

from fastvar.ops.core import extension


def resize_frame(image: np.ndarray, size: tuple[int, int], to_gray: bool = False) -> np.ndarray:
    """Resize `image`, uint8 [H,W,C], to `size` (w, h) as OpenCV's bilinear does. `to_gray` converts RGB to [h,w]."""
    out = np.empty((size[1], size[0], 1 if to_gray else image.shape[2]), np.uint8)
    extension.call("tvl1_resize_frame", np.ascontiguousarray(image), out)
    return out[..., 0] if to_gray else out


def quantize_flow(flow: Tensor, bound: float) -> Tensor:
    """Map `flow` from −`bound`…`bound` pixels to uint8 0…255. Zero motion becomes 128."""
    return flow.mul(127.5 / bound).add_(127.5).clamp_(0, 255).round_().to(torch.uint8)
