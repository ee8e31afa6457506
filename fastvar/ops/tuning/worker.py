"""A worker process of the autotuner: the only place where an unchecked GPU kernel runs."""

import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import torch

from fastvar.devices.cuda_graph import CudaGraph, capture_graph
from fastvar.devices.cuda_runtime import get_capture_stream, record_event, set_thread_stream
from fastvar.ops.core.comparison import compute_gradients, list_outputs, measure_error
from fastvar.ops.dispatch import OPERATIONS, Operation
from fastvar.ops.tuning.signature import count_sample_elements, create_arguments
from fastvar.ops.tuning.tasks import BASELINE, Result, Task

BYTES_PER_ELEMENT = 48  # a kernel's tensors, and the float32 reference's tensors and intermediate results
MAX_MEMORY_BYTES = 12 << 30
TIMING_MILLISECONDS = 5  # for the replays of one measurement
MIN_REPLAY_COUNT, MAX_REPLAY_COUNT = 3, 12
_OUT_OF_MEMORY_MARKERS = ("out of memory", "out_of_memory", "alloc_failed", "allocation_failed")


def serve_tasks(connection: Connection, device: torch.device) -> None:
    """Send a result for the startup, then one for each task received."""
    try:
        worker = Worker(device)
    except Exception as error:
        connection.send(Result(_format_error(error)))
        return
    connection.send(Result())
    with suppress(EOFError):
        while True:
            connection.send(worker.run_task(connection.recv()))


class Worker:
    """Checks and times kernels on `device`, in the calling process."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.memory_bytes = MAX_MEMORY_BYTES
        self.last_graph: CudaGraph | None = None  # keeps alive a memory pool that the next capture reuses
        self.is_capturing = False
        torch.set_float32_matmul_precision("highest")
        if device.type == "cuda":
            set_thread_stream(get_capture_stream(device))
            self.memory_bytes = min(MAX_MEMORY_BYTES, torch.cuda.mem_get_info(device)[0] // 2)

    def run_task(self, task: Task) -> Result:
        """Return the result of `task`. An exception becomes its error message."""
        try:
            if task.operation not in OPERATIONS:
                import_module(task.module)
            operation = OPERATIONS[task.operation]
            torch.backends.cudnn.benchmark = False
            torch.backends.cudnn.allow_tf32 = task.signature is not None and task.signature.allow_tf32
            if task.kind == "verify":
                result = self._verify_examples(operation, task)
            elif task.kind == "compile":
                self._create_step(operation, task, batch_size=1)()
                result = Result()
            else:
                result = self._measure_candidate(operation, task)
            self._synchronize()
        except Exception as error:
            is_transient = isinstance(error, MemoryError) or any(
                marker in str(error).lower() for marker in _OUT_OF_MEMORY_MARKERS
            )
            result = Result(_format_error(error), is_transient=is_transient, is_fatal=not self._is_usable())
        holds_memory = self.device.type == "cuda" and not result.is_fatal
        if holds_memory and (result.is_transient or torch.cuda.memory_reserved() > self.memory_bytes):
            self.last_graph = None
            torch.cuda.empty_cache()
        return result

    def _verify_examples(self, operation: Operation, task: Task) -> Result:
        for example in (operation.example, *operation.more_examples, *operation.large_examples):
            arguments = example(torch.Generator().manual_seed(0), task.dtype)
            arguments = [
                x.detach().to(self.device).requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x
                for x in arguments
            ]
            if (error_message := self._check_candidate(operation, task, arguments)) is not None:
                return Result(error_message)
        return Result()

    def _check_candidate(self, operation: Operation, task: Task, arguments: list[Any]) -> str | None:
        def compute_expected(*arguments: Any) -> Any:
            torch.backends.cudnn.allow_tf32 = False  # until the end of the backward passes
            return operation.compute_expected(*arguments)

        allow_tf32 = torch.backends.cudnn.allow_tf32
        error = measure_error(operation.candidates[task.candidate], compute_expected, arguments, torch.float32)
        torch.backends.cudnn.allow_tf32 = allow_tf32
        return operation.describe_excess_error(error, task.dtype)

    def _measure_candidate(self, operation: Operation, task: Task) -> Result:
        assert operation.tuning is not None and task.signature is not None
        sample_bytes = count_sample_elements(task.signature) * operation.tuning.expansion * BYTES_PER_ELEMENT
        batch_size = max(1, min(task.batch_size, self.memory_bytes // sample_bytes))
        if task.candidate != BASELINE:
            arguments = create_arguments(task.signature, operation.tuning, batch_size, self.device)
            if (error_message := self._check_candidate(operation, task, arguments)) is not None:
                return Result(error_message)
            del arguments
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.benchmark_limit = operation.tuning.cudnn_plan_count
        milliseconds = self._time_step(self._create_step(operation, task, batch_size))
        return Result(milliseconds=milliseconds, timed_batch_size=batch_size)

    def _create_step(self, operation: Operation, task: Task, batch_size: int) -> Callable[[], None]:
        """Return a function that runs the candidate forward and backward on random arguments."""
        tuning = operation.tuning
        assert tuning is not None and task.signature is not None
        function = (operation.candidates | {BASELINE: tuning.baseline or operation.reference})[task.candidate]
        arguments = create_arguments(task.signature, tuning, batch_size, self.device)
        leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
        output_gradients: list[torch.Tensor] = []

        def run_step() -> None:
            outputs = [output for output in list_outputs(function(*arguments)) if output.requires_grad]
            if outputs and tuning.times_backward:
                if not output_gradients:
                    output_gradients.extend(torch.randn_like(output) for output in outputs)
                compute_gradients(outputs, leaves, output_gradients)

        return run_step

    def _time_step(self, run_step: Callable[[], None]) -> float:
        """Return the shortest of several runs in milliseconds, which discards those that another process delayed."""
        run_step()  # compiles, and lets cuDNN search
        if self.device.type != "cuda":
            return min(_time_on_host(run_step) for _ in range(MIN_REPLAY_COUNT))
        torch.cuda.synchronize()
        self.is_capturing = True
        # Not `capture_graphs`, which would empty the allocator's cache for each of a hundred captures.
        graph = capture_graph(run_step, None if self.last_graph is None else self.last_graph.pool())
        self.is_capturing, self.last_graph = False, graph
        estimate = max(_time_replays(graph, self.device, 1), 1e-3)
        return _time_replays(
            graph, self.device, max(MIN_REPLAY_COUNT, min(MAX_REPLAY_COUNT, int(TIMING_MILLISECONDS / estimate)))
        )

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _is_usable(self) -> bool:
        """Return False after a failed capture, or an error that poisons the context, such as an illegal address."""
        try:
            self._synchronize()
        except RuntimeError:
            return False
        return not self.is_capturing


def _time_replays(graph: CudaGraph, device: torch.device, replay_count: int) -> float:
    events = [record_event(device, enable_timing=True)]
    for _ in range(replay_count):
        graph.replay()
        events.append(record_event(device, enable_timing=True))
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events))


def _time_on_host(run_step: Callable[[], None]) -> float:
    start = time.perf_counter()
    run_step()
    return 1000 * (time.perf_counter() - start)


def _format_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
