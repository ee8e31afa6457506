"""Builds, caches and runs the DALI pipelines of this process."""

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from fastvar.data.dali.graph import PipelineSettings, collate_inputs, define_pipeline
from fastvar.data.dali.inputs import ClipInputs
from fastvar.devices.capture_lock import pause_loaders, use_gpu
from fastvar.devices.cuda_runtime import (
    CudaStream,
    create_background_stream,
    get_current_stream,
    use_stream,
    wait_for_stream,
)

MAX_IDLE_PIPELINES = 12
BUFFERED_FRAME_COUNT = 8  # that DALI's decoder allocates for each clip, and decodes before it returns a frame

_definition_lock = threading.Lock()  # DALI rewrites a conditional graph's source through state that threads share
_idle_lock = threading.Lock()
_idle_pipelines: list[tuple[PipelineSettings, Any]] = []  # the least recently used comes first
_device_errors: dict[torch.device, str] = {}
_is_exiting = threading.Event()

# A forked child drops what the other threads held, and DALI would then deadlock on threads that it does not have.
_live_pipelines: WeakSet[Any] = WeakSet()
_pipelines_at_fork: list[list[Any]] = []
os.register_at_fork(
    before=lambda: _pipelines_at_fork.append(list(_live_pipelines)),
    after_in_parent=_pipelines_at_fork.pop,
    after_in_child=_idle_pipelines.clear,
)


class PipelineError(Exception):
    """DALI could not be imported, or could not build or run a pipeline."""


@cache
def import_dali() -> Any:
    """Return the `nvidia.dali` module. Raises PipelineError."""
    try:
        import nvidia.dali
    except (ImportError, OSError) as error:
        raise PipelineError(str(error)) from error
    atexit.register(_stop_running)  # runs before DALI's own handler, which shuts down pipelines that are in use
    return nvidia.dali


def count_padding_frames(device: torch.device) -> int:
    """Return the `padding_frame_count` of `remux_clip` that DALI's decoder needs on `device`.

    On a GPU, DALI 2.4 copies each frame out of its buffer asynchronously, and frees the buffer after a clip's last
    copy without a synchronization. Another pipeline can then overwrite a frame before it is copied. The decoder does
    synchronize after each picture that it decodes, so padding that exceeds the buffer completes all real copies.
    """
    if device.type != "cuda":
        return 0
    with suppress(PipelineError):  # running a pipeline reports it
        if tuple(map(int, import_dali().__version__.split(".")[:2])) >= (2, 5):
            return 0
    return BUFFERED_FRAME_COUNT + 1


def get_device_error(device: torch.device) -> str | None:
    """Return why DALI is no longer used on `device`, or None."""
    return _device_errors.get(device)


def record_device_error(device: torch.device, reason: str) -> str:
    """Stop using DALI on `device`. Return the first reason that was recorded."""
    return _device_errors.setdefault(device, reason)


@contextmanager
def use_output_stream(device: torch.device) -> Iterator[None]:
    """Make current the stream on which the outputs of pipelines are allocated and written, and hold `use_gpu`."""
    with use_gpu():
        if device.type != "cuda":
            yield
            return
        with use_stream(_get_output_stream(device)):
            yield


def run_pipeline(settings: PipelineSettings, samples: Sequence[ClipInputs], out: Tensor) -> float:
    """Fill the contiguous `out` [samples, views, N, H, W, 3], which may have any floating-point type, and wait.

    Returns:
        The seconds that the run took, without building the pipeline or waiting for a graph capture.

    Raises:
        PipelineError: Any sample failed. DALI does not tell which.
    """
    settings = replace(settings, has_decoder=any(sample.is_encoded for sample in samples))
    with use_output_stream(settings.device):
        if _is_exiting.is_set():
            raise SystemExit
        try:
            return _run_idle_pipeline(settings, samples, out)
        except Exception as error:  # DALI maps its C++ exceptions to most of the built-in types
            reason = _summarize_error(error)
    # The failed pipeline was referenced only by the traceback, so it has been destroyed within `use_gpu`.
    raise PipelineError(reason)


def _run_idle_pipeline(settings: PipelineSettings, samples: Sequence[ClipInputs], out: Tensor) -> float:
    pipeline = _take_pipeline(settings)
    start = time.perf_counter()
    staging = out if out.dtype == settings.output_dtype else torch.empty_like(out, dtype=settings.output_dtype)
    stream = ctypes.c_void_p(get_current_stream(out.device).cuda_stream) if out.is_cuda else None
    (clips,) = pipeline.run(stream, **collate_inputs(samples, settings))
    if clips.shape() != [tuple(out[0].flatten(0, 1).shape)] * len(out):
        raise RuntimeError(f"expected clips of shape {list(out.shape)}, not {clips.shape()}")
    # Not DLPack: freeing such a tensor makes DALI synchronize the device, which breaks a CUDA graph capture.
    destination = ctypes.c_void_p(staging.data_ptr())
    if out.is_cuda:
        clips.copy_to_external(destination, stream, non_blocking=True)  # a blocking copy would hold the GIL
    else:
        clips.copy_to_external(destination)
    if staging is not out:
        out.copy_(staging)
    wait_for_stream(out.device)
    with _idle_lock:
        _idle_pipelines.append((settings, pipeline))
        evicted = [_idle_pipelines.pop(0) for _ in range(len(_idle_pipelines) - MAX_IDLE_PIPELINES)]
    evicted.clear()
    return time.perf_counter() - start


def _take_pipeline(settings: PipelineSettings) -> Any:
    with _idle_lock:
        for index in reversed(range(len(_idle_pipelines))):
            if _idle_pipelines[index][0] == settings:
                return _idle_pipelines.pop(index)[1]
    with _definition_lock:
        pipeline = define_pipeline(import_dali(), settings)
        pipeline.build()
        _live_pipelines.add(pipeline)
    return pipeline


@cache
def _get_output_stream(device: torch.device) -> CudaStream:
    return create_background_stream(device)


def _stop_running() -> None:
    _is_exiting.set()
    with pause_loaders():  # waits for the runs in progress
        _idle_pipelines.clear()


def _summarize_error(error: Exception) -> str:
    """DALI's messages wrap the cause in a stack trace."""
    lines = [line.strip() for line in str(error).rpartition("encountered:")[2].splitlines()]
    return next(filter(None, lines), type(error).__name__)
