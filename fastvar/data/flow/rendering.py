"""Turns clip plans and the store's records into clips."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastvar.config.data import DataConfig
from fastvar.data.batch import DeferredClips, upload_array
from fastvar.data.flow.sampler import FlowClipPlans
from fastvar.devices.cuda_runtime import get_current_stream, get_default_stream, record_stream_use
from fastvar.ops.flow.flow_render import RENDER_FLOW, RenderSettings
from fastvar.optical_flow.store import FlowStore, list_record_addresses
from fastvar.structures.normalization import Normalization


@dataclass(frozen=True)
class DeferredFlowClips(DeferredClips):
    """Holds the `blocks` that its plans address, so that they outlive the loader."""

    blocks: Sequence[Tensor] = ()


class FlowRenderer:
    """The `render` function of one loader's batches."""

    def __init__(self, store: FlowStore, config: DataConfig, normalization: Normalization, dtype: torch.dtype) -> None:
        self._store = store
        region_scale = min(config.resize) / min(config.crop_size) if config.scales else 1.0
        (mean_x, mean_y), (std_x, std_y) = (
            np.broadcast_to(values, 2).tolist() for values in (normalization.mean, normalization.std)
        )
        focus_scale = region_scale if config.uses_motion_crop else 0.0
        self._settings = RenderSettings(config.crop_size, focus_scale, (mean_x, mean_y), (std_x, std_y), dtype)

    @cached_property
    def uses_kernel(self) -> bool:
        """Only the kernel reads records in place, so only with it can rendering be deferred."""
        return RENDER_FLOW.can_use_kernel(self._store.anchor)

    def __call__(self, plans: Tensor) -> Tensor:
        """Map `plans` [B, N, L + 7] to clips [B, N, 2L, H, W], channels last in memory."""
        return _view_as_clips(RENDER_FLOW.kernel(self._store.anchor, plans.flatten(0, 1), self._settings), plans)

    def upload_plans(self, plans: FlowClipPlans, addresses: np.ndarray, blocks: Iterable[Tensor]) -> Tensor:
        """Return the input of `__call__` for records at `addresses` [B, N, L], in `blocks`, on the current stream."""
        device = self._store.device
        if device.type == "cuda" and get_current_stream(device) != get_default_stream(device):
            for block in blocks:  # the store has recorded the default stream
                record_stream_use(block)
        return upload_array(plans.pack(addresses - self._store.anchor.data_ptr()), device)

    def create_clips(self, plans: FlowClipPlans, addresses: np.ndarray, blocks: list[Tensor]) -> Tensor | DeferredClips:
        """Return the clips of `plans`, whose records are at `addresses` [B, N, L] in `blocks`."""
        if self.uses_kernel:
            return DeferredFlowClips(self.upload_plans(plans, addresses, blocks), self, blocks)
        memory, offsets = _gather_records(addresses, blocks, self._store.device)
        packed = upload_array(plans.pack(offsets), self._store.device)
        return _view_as_clips(RENDER_FLOW.reference(memory, packed.flatten(0, 1), self._settings), packed)


def _gather_records(addresses: np.ndarray, blocks: list[Tensor], device: torch.device) -> tuple[Tensor, np.ndarray]:
    """Copy the records at `addresses` into one tensor. Return it and their offsets in it."""
    chunks, offsets, byte_count = [torch.empty(0, dtype=torch.uint8, device=device)], np.zeros_like(addresses), 0
    for block in blocks:
        block_addresses = list_record_addresses(block)
        is_inside = (addresses >= block_addresses[0]) & (addresses <= block_addresses[-1])
        if is_inside.any():
            rows, inverse = np.unique(
                (addresses[is_inside] - block_addresses[0]) // block.shape[1], return_inverse=True
            )
            chunks.append(block[rows].flatten().to(device))
            offsets[is_inside] = byte_count + inverse * block.shape[1]
            byte_count += len(chunks[-1])
    return torch.cat(chunks), offsets


def _view_as_clips(stacks: Tensor, plans: Tensor) -> Tensor:
    return stacks.view(*plans.shape[:2], *stacks.shape[1:]).permute(0, 1, 4, 2, 3)
