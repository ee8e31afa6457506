"""Allocates memory for flow records: on the GPU while it has capacity, then on the host."""

import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fastvar.devices.capture_lock import use_gpu
from fastvar.devices.cuda_runtime import (
    allocate_host_tensor,
    create_background_stream,
    get_default_stream,
    record_stream_use,
    use_stream,
)
from fastvar.utils.ranks import get_local_world_size

# Records are retained on a GPU only while this much of its memory stays free for training.
MIN_FREE_GPU_FRACTION = 0.4
MIN_FREE_GPU_BYTES = 3 << 30
HOST_FRACTION = 0.25  # of the available host memory, shared by the processes of one machine
SLAB_BYTES = 128 << 20  # a power of two, since PyTorch rounds pinned allocations up to one


def get_host_capacity() -> int:
    """Return the bytes of host memory that this process may fill with records."""
    available_bytes = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, IndexError):  # this figure includes the page cache
        available_bytes = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    for limit_path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            available_bytes = min(available_bytes, int(Path(limit_path).read_text()))
    return int(HOST_FRACTION * available_bytes / get_local_world_size())


def has_gpu_capacity(device: torch.device, byte_count: int) -> bool:
    """Return whether `device` can retain `byte_count` more bytes and still have memory for training."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return free_bytes - byte_count >= max(MIN_FREE_GPU_BYTES, MIN_FREE_GPU_FRACTION * total_bytes)


def allocate_slab(device: torch.device, byte_count: int) -> Tensor:
    """Return pinned memory that no kernel on `device` is still reading."""
    slab = allocate_host_tensor([byte_count], torch.uint8, device)
    get_default_stream(device).synchronize()  # the allocator reuses freed slabs without knowing their readers
    return slab


class HostMemory:
    """The record memory of a CPU device. Threads may share it."""

    def __init__(self) -> None:
        self.capacity_bytes = get_host_capacity()
        self.host_bytes = 0
        self._lock = threading.RLock()  # reentrant, because garbage collection can run `_release` inside it

    def place_records(self, records: Tensor, retain: bool) -> tuple[Tensor, bool]:
        """Return `records` in memory that the device can read, and whether they may be retained.

        A retained tensor counts against the capacity until it is garbage collected.
        """
        return records, retain and self._reserve(records)

    def _reserve(self, records: Tensor) -> bool:
        with self._lock:
            if self.host_bytes + records.nbytes > self.capacity_bytes:
                return False
            self.host_bytes += records.nbytes
        weakref.finalize(records, self._release, records.nbytes)
        return True

    def _release(self, byte_count: int) -> None:
        with self._lock:
            self.host_bytes -= byte_count


class GpuMemory(HostMemory):
    """The record memory of a GPU. It spills to pinned host memory, which kernels read in place over the bus."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._copy_stream = device, create_background_stream(device)
        self._slab = torch.empty(0, dtype=torch.uint8, device="cpu")  # the unused part of the last pinned allocation

    def place_records(self, records: Tensor, retain: bool) -> tuple[Tensor, bool]:
        """Like `HostMemory.place_records`, but `records` go to the GPU unless it lacks the capacity to retain them."""
        with use_gpu(), use_stream(self._copy_stream):
            is_retained = retain and has_gpu_capacity(self._device, records.nbytes)
            if retain and not is_retained and (pinned := self._allocate_pinned(records)) is not None:
                return pinned.copy_(records), True
            records = records.to(self._device)  # returns when the copy is complete
            record_stream_use(records, get_default_stream(self._device))
            return records, is_retained

    def _allocate_pinned(self, records: Tensor) -> Tensor | None:
        with self._lock:
            if self.host_bytes + records.nbytes > self.capacity_bytes:
                return None
            if len(self._slab) < records.nbytes:
                try:
                    self._slab = allocate_slab(self._device, max(SLAB_BYTES, records.nbytes))
                except RuntimeError:  # the system limits pinned memory
                    self.capacity_bytes = self.host_bytes
                    return None
            pinned, self._slab = self._slab[: records.nbytes].view(records.shape), self._slab[records.nbytes :]
            self._reserve(pinned)
            return pinned
