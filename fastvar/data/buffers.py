"""Host memory for batches, and their copy to the device."""

import math
import weakref

import numpy as np
import torch
from torch import Tensor

from fastvar.devices.cuda_runtime import (
    allocate_host_tensor,
    create_background_stream,
    get_current_stream,
    record_stream_use,
    use_stream,
)

MAX_FREE_BUFFERS = 8


class HostBufferPool:
    """Allocates host tensors of `dtype` for `device`. Page faults cost more than augmentation, so memory is reused."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._copy_stream = create_background_stream(device) if device.type == "cuda" else None
        self.free_buffers: list[np.ndarray] = []

    def allocate_tensor(self, shape: tuple[int, ...]) -> Tensor:
        """Return an uninitialized tensor of `shape`, pinned for a GPU. Its memory is reused once it has no view."""
        byte_count = math.prod(shape) * self.dtype.itemsize
        if self._copy_stream or not byte_count:  # torch reuses pinned memory itself
            return allocate_host_tensor(shape, self.dtype, self.device)
        buffer = self.free_buffers.pop() if self.free_buffers else None
        if buffer is None or len(buffer) < byte_count:
            buffer = torch.empty(byte_count, dtype=torch.uint8, device="cpu").numpy()  # torch aligns it to a cache line
        view = buffer[:byte_count]  # kept alive by the tensor's storage, and so by every view of it
        weakref.finalize(view, self._release_buffer, self.free_buffers, buffer)
        return torch.from_numpy(view).view(self.dtype).view(shape)

    @staticmethod
    def _release_buffer(free_buffers: list[np.ndarray], buffer: np.ndarray) -> None:
        if len(free_buffers) < MAX_FREE_BUFFERS:
            free_buffers.append(buffer)

    def copy_to_device(self, batch: Tensor) -> Tensor:
        """Return `batch` on the device. The copy has its own CUDA stream, so that it overlaps the previous step."""
        if not self._copy_stream:
            return batch.to(self.device)
        consumer_stream = get_current_stream(self.device)
        with use_stream(self._copy_stream):
            device_batch = batch.to(self.device, non_blocking=True)
        consumer_stream.wait_stream(self._copy_stream)
        record_stream_use(device_batch)
        return device_batch
