"""The batches that a loader yields."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastvar.devices.cuda_runtime import allocate_host_tensor
from fastvar.structures.samples import Problem


@dataclass(frozen=True)
class DeferredClips:
    """Clips that the consumer renders, so that rendering can be part of the training step's CUDA graph.

    Attributes:
        plans: One row for each clip, on the device that renders.
        render: Maps `plans`, or a copy of any of its rows, to clips [B, N, C, H, W]. It must not synchronize with the
            host, and everything else that it reads must stay at a fixed address. A captured graph is replayed only
            while consecutive batches have an equal `render`.
    """

    plans: Tensor
    render: Callable[[Tensor], Tensor]


def render_clips(clips: Tensor | DeferredClips) -> Tensor:
    """Return `clips` as a tensor [B, N, C, H, W]."""
    return clips.render(clips.plans) if isinstance(clips, DeferredClips) else clips


@dataclass
class Batch:
    """The clips of B videos.

    Attributes:
        source: The clips, or the plans that render them.
        labels: int64 [B], on the clips' device.
        indices: The B videos' indices in the loader's samples.
        skipped: The other videos of the batch, which could not be read.
    """

    source: Tensor | DeferredClips
    labels: Tensor
    indices: list[int]
    skipped: list[Problem]

    @property
    def clips(self) -> Tensor:
        """[B · views, N, C, H, W], channels last in memory; a video's views are adjacent."""
        self.source = render_clips(self.source)
        return self.source


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` on the current stream, without waiting for it."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda" and array.size:
        tensor = allocate_host_tensor(tensor.shape, tensor.dtype, device).copy_(tensor)
    return tensor.to(device, non_blocking=True)
