"""CUDA streams, events and pinned memory. With `cuda_graph`, it is the package's only use of them.

PyTorch hands out streams round-robin from one pool for each priority. Only graph captures use the default priority,
so background work can never be given the stream that is being captured.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeAlias

import torch
from torch import Tensor

from fastvar.utils.errors import UserError

CudaStream: TypeAlias = torch.cuda.Stream
CudaEvent: TypeAlias = torch.cuda.Event


def resolve_device_index(device: torch.device | str) -> torch.device:
    """Return `device`, with an index if it is a GPU, since other threads have another current device."""
    device = torch.device(device)
    is_ambiguous = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_ambiguous else device


def create_background_stream(device: torch.device) -> CudaStream:
    """Return a stream of `device` that no graph capture uses. Raises UserError if the GPU cannot be opened."""
    try:
        return CudaStream(device, priority=-1)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"{device} could not be opened ({reason}). Stop other programs on it, or use --device cpu"
        ) from error


@cache
def get_capture_stream(device: torch.device) -> CudaStream:
    """Return the stream on which graphs are captured on `device`."""
    return CudaStream(device, priority=0)


def get_current_stream(device: torch.device) -> CudaStream:
    """Return this thread's current stream of `device`."""
    return torch.cuda.current_stream(device)


def get_default_stream(device: torch.device) -> CudaStream:
    """Return the default stream of `device`."""
    return torch.cuda.default_stream(device)


def set_thread_stream(stream: CudaStream) -> None:
    """Make `stream` and its device current for the rest of this thread."""
    torch.cuda.set_device(stream.device)
    torch.cuda.set_stream(stream)


@contextmanager
def use_stream(stream: CudaStream) -> Iterator[None]:
    """Make `stream` and its device current inside the block."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def record_event(device: torch.device, enable_timing: bool = False) -> CudaEvent:
    """Return an event recorded on the current stream of `device`. A wait for it sleeps instead of spinning."""
    event = CudaEvent(enable_timing=enable_timing, blocking=True)
    event.record(get_current_stream(device))
    return event


def wait_for_stream(device: torch.device) -> None:
    """Sleep until the current stream of `device` has finished its work so far. On the CPU, return at once."""
    if device.type == "cuda":
        record_event(device).synchronize()


def record_stream_use(tensor: Tensor, stream: CudaStream | None = None) -> None:
    """Keep the memory of a GPU `tensor` from being reused until `stream`, by default the current one, has read it."""
    if tensor.is_cuda:
        tensor.record_stream(stream or get_current_stream(tensor.device))


def allocate_host_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized host tensor for transfers to or from `device`. It is pinned if that is a GPU."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
