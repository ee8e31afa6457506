"""Captures GPU work as CUDA graphs, and replays it without Python."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import torch

from fastvar.devices.capture_lock import pause_loaders
from fastvar.devices.cuda_runtime import get_capture_stream, use_stream
from fastvar.utils.console import print_notice_once

CudaGraph: TypeAlias = torch.cuda.CUDAGraph

EAGER_CALL_COUNT = 2  # of one input shape before its capture: kernels compile and libraries select their algorithms


def get_free_bytes(device: torch.device) -> int:
    """Return the GPU memory that this process can still allocate, including PyTorch's unused cached blocks."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def capture_graphs(
    functions: Sequence[Callable[[], object]], device: torch.device, description: str, pool: Any = None
) -> list[CudaGraph] | None:
    """Capture each function as one graph, without running it.

    Args:
        functions: They launch work on `device`. Their graphs share a memory pool, and must be replayed in this order.
        device: A GPU, with its index.
        description: Names the work in the notice that a failure prints.
        pool: The memory pool of earlier graphs whose temporary tensors these may overwrite.

    Returns:
        The graphs, or None if the work cannot be captured. It can then still be run eagerly.
    """
    pool = pool or torch.cuda.graph_pool_handle()
    with pause_loaders(), _suspend_garbage_collection(), torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph's pool cannot use the blocks that eager calls have cached
        generator = torch.cuda.default_generators[device.index]
        generator_state = generator.clone_state()
        try:
            with use_stream(get_capture_stream(device)):
                return [capture_graph(function, pool) for function in functions]
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
        # An invalidated capture leaves the allocator and the random number generator in their capture modes.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
        generator.graphsafe_set_state(generator_state)
    print_notice_once(f"{description} runs without a CUDA graph, and so more slowly: {reason}")
    return None


def capture_graph(function: Callable[[], object], pool: Any) -> CudaGraph:
    """Capture `function` on the current stream, into the memory `pool` or a new one. Raises RuntimeError."""
    graph = CudaGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads may go on allocating and copying
    try:
        function()
    except BaseException:
        with suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
    return graph


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Freeing an earlier graph or a DALI pipeline during a capture would invalidate it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
