"""Combines the frame pairs that many threads submit into batches large enough to saturate a device."""

import os
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from fastvar.devices.capture_lock import use_gpu
from fastvar.devices.cuda_runtime import (
    allocate_host_tensor,
    create_background_stream,
    resolve_device_index,
    set_thread_stream,
    wait_for_stream,
)
from fastvar.ops.flow.flow_records import build_records
from fastvar.ops.tvl1.frames import quantize_flow
from fastvar.ops.tvl1.solver import solve_tvl1
from fastvar.utils.errors import UserError

FramePair = tuple[np.ndarray, np.ndarray]  # gray frames, uint8 [H,W]
IndexPair = tuple[int, int]  # their indices

BATCH_PIXELS = 256 * 340 * 256
THREAD_COUNT = 2  # batches in flight: the next uses the cores or multiprocessors that a slow last pair leaves idle


@dataclass
class SolverRequest:
    """Pairs of frames of one size to solve.

    Attributes:
        frames: Gray frames, uint8 [F, H, W].
        pairs: The indices in `frames` of each pair, int [P, 2].
        divisors: What each pair's flow is divided by, [P].
        bound: The displacement at which quantized flow saturates, in pixels.
        builds_records: Whether to set `records`.
        has_speed_map: Whether those hold speed maps.
        result: The quantized flow on the host, uint8 [P, 2, H, W].
        records: The same fields as records on the solver's device. They are complete when `result` is.
    """

    frames: np.ndarray
    pairs: np.ndarray
    divisors: np.ndarray
    bound: float
    builds_records: bool = False
    has_speed_map: bool = False
    result: Future[np.ndarray] = field(default_factory=Future)
    records: Tensor | None = None

    @property
    def batch_key(self) -> tuple[object, ...]:
        """Equal for requests that can be solved in one batch."""
        return self.frames.shape[1:], self.bound, self.builds_records, self.has_speed_map


class _Solver:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: deque[SolverRequest] = deque()
        self._lock = threading.Lock()
        self._thread_pool = ThreadPoolExecutor(THREAD_COUNT, "fastvar-flow")
        self._thread_state = threading.local()
        # A batch is filled to this size, and a call takes up to twice as much. Running out of memory lowers it.
        self._batch_pixels = BATCH_PIXELS

    def enqueue_request(self, request: SolverRequest) -> None:
        with self._lock:
            self._pending.append(request)
        self._thread_pool.submit(self._serve_batch)

    def _serve_batch(self) -> None:
        """Everything that can fail happens inside the `try`, so that every request gets a result."""
        if not (batch := self._take_batch()):
            return
        try:
            fields, records = self._solve_on_gpu(batch) if self._device.type == "cuda" else self._solve_batch(batch)
        except BaseException as error:
            if isinstance(error, torch.OutOfMemoryError):
                height, width = batch[0].frames.shape[1:]
                error = UserError(
                    f"{self._device} has too little free memory to solve optical flow at {width}x{height}. "
                    "Stop other programs on it, lower the frame size or train.batch_size, or use --device cpu"
                )
            for request in batch:
                request.result.set_exception(error)
            return
        ranges = pairwise(accumulate((len(request.pairs) for request in batch), initial=0))
        for request, (start, stop) in zip(batch, ranges, strict=True):
            request.records = None if records is None else records[start:stop]
            request.result.set_result(fields.numpy()[start:stop])

    def _take_batch(self) -> list[SolverRequest]:
        """Remove and return the oldest request, and those with its batch key that fit."""
        cpu_pair_count = 4 * torch.get_num_threads()  # this call also sets the new thread's OpenMP thread count
        with self._lock:
            if not self._pending:
                return []
            batch_key, pixel_count = self._pending[0].batch_key, self._pending[0].frames[0].size
            capacity = self._batch_pixels // pixel_count if self._device.type == "cuda" else cpu_pair_count
            batch: list[SolverRequest] = []
            for _ in range(len(self._pending)):
                request = self._pending.popleft()
                if request.batch_key != batch_key or (batch and capacity <= 0):
                    self._pending.append(request)
                elif request.result.set_running_or_notify_cancel():
                    batch.append(request)
                    capacity -= len(request.pairs)
            return batch

    def _solve_on_gpu(self, batch: list[SolverRequest]) -> tuple[Tensor, Tensor | None]:
        """Run `_solve_batch` on this thread's stream, so that training does not queue behind it."""
        with use_gpu():
            if not hasattr(self._thread_state, "stream"):
                stream = create_background_stream(self._device)
                set_thread_stream(stream)
                self._thread_state.stream = stream
            fields, records = self._solve_batch(batch)
            host_fields = allocate_host_tensor(fields.shape, torch.uint8, self._device)
            host_fields.copy_(fields, non_blocking=True)
            wait_for_stream(self._device)
            return host_fields, records

    def _solve_batch(self, batch: list[SolverRequest]) -> tuple[Tensor, Tensor | None]:
        """Return the quantized fields and, if requested, their records, both on the device."""
        frame_offsets = accumulate((len(request.frames) for request in batch), initial=0)
        pairs = self._upload_arrays([request.pairs + next(frame_offsets) for request in batch], torch.int64)
        divisors = self._upload_arrays([request.divisors for request in batch], torch.float32).view(-1, 1, 1, 1)
        frames = self._upload_arrays([request.frames for request in batch], torch.uint8)
        pixel_count, parts, start = frames[0].numel(), [], 0
        while start < len(pairs):
            stop = min(len(pairs), start + max(1, 2 * self._batch_pixels // pixel_count))
            try:
                parts.append(_solve_pairs(frames, pairs[start:stop], divisors[start:stop], batch[0].bound))
                start = stop
            except torch.OutOfMemoryError:
                if stop - start == 1:
                    raise
                self._batch_pixels = (stop - start) * pixel_count // 4
        fields = parts[0] if len(parts) == 1 else torch.cat(parts)
        return fields, build_records(fields, batch[0].has_speed_map) if batch[0].builds_records else None

    def _upload_arrays(self, arrays: list[np.ndarray], dtype: torch.dtype) -> Tensor:
        """Concatenate `arrays` on the device, through pinned memory."""
        shape = sum(map(len, arrays)), *arrays[0].shape[1:]
        staged = allocate_host_tensor(shape, dtype, self._device)
        np.concatenate(arrays, out=staged.numpy())
        return staged.to(self._device, non_blocking=True)


def _solve_pairs(frames: Tensor, pairs: Tensor, divisors: Tensor, bound: float) -> Tensor:
    first, second = (frames.index_select(0, indices) for indices in pairs.unbind(1))
    return quantize_flow(solve_tvl1(first, second).div_(divisors), bound)


# Keyed by process id too, since threads do not survive a fork.
_solvers: dict[tuple[int, torch.device], _Solver] = {}


def submit_request(request: SolverRequest, device: torch.device) -> SolverRequest:
    """Queue `request` for the solver of `device`, and return it."""
    key = os.getpid(), resolve_device_index(device)
    (_solvers.get(key) or _solvers.setdefault(key, _Solver(key[1]))).enqueue_request(request)
    return request


def submit_pairs(pairs: list[FramePair], bound: float, device: torch.device) -> Future[np.ndarray]:
    """Queue P `pairs` of one size on `device`. The result is their flow quantized to ±`bound`, uint8 [P, 2, H, W]."""
    frames: np.ndarray = np.array(pairs).reshape(-1, *pairs[0][0].shape)
    request = SolverRequest(frames, np.arange(len(frames)).reshape(-1, 2), np.ones(len(pairs)), bound)
    return submit_request(request, device).result
