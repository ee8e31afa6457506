"""Selects each operation's kernel on one device from stored results, and has the missing ones measured."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import torch

from fastvar.devices.cuda_runtime import resolve_device_index
from fastvar.ops.tuning.client import ServerProcess
from fastvar.ops.tuning.signature import Signature, TensorSpec, Tuning, format_dtype
from fastvar.ops.tuning.store import ResultStore, describe_environment, get_store_directory
from fastvar.ops.tuning.tasks import BASELINE, Request, Result, ResultKey, Task
from fastvar.utils.console import print_notice_once
from fastvar.utils.thread_pool import get_cpu_count

TASK_TIMEOUT_SECONDS = 90.0
WORKER_IDLE_SECONDS, SERVER_IDLE_SECONDS = 3.0, 60.0
MAX_WORKER_COUNT = 12
WORKER_MEMORY_BYTES = 3 << 30  # free GPU memory for each worker: several times what a CUDA context takes


class TunableOperation(Protocol):
    """The attributes of `dispatch.Operation` that selection reads."""

    @property
    def name(self) -> str: ...
    @property
    def module(self) -> str: ...
    @property
    def gpu_path(self) -> str: ...
    @property
    def tuning(self) -> Tuning | None: ...
    @property
    def candidates(self) -> Mapping[str, object]: ...
    @property
    def is_default_kernel(self) -> bool: ...


Call = tuple[TunableOperation, Signature, int]  # the last is the batch size
Choices = Mapping[tuple[str, str, int], str]  # (operation, signature, batch size) -> candidate or BASELINE


class KernelSelector:
    """The autotuner's state for `device`. It is thread-safe."""

    def __init__(self, device: torch.device, timeout_seconds: float = TASK_TIMEOUT_SECONDS) -> None:
        self.device, self.timeout_seconds = device, timeout_seconds
        self.store = ResultStore(get_store_directory(device))
        self._installed: dict[Signature, dict[int, str]] = {}  # by batch size
        self._verified: dict[tuple[str, torch.dtype], bool] = {}
        self._lock = threading.RLock()
        self._server: ServerProcess | None = None
        self._timers: list[threading.Timer] = []

    def select_candidate(self, operation: TunableOperation, signature: Signature, batch_size: int) -> str:
        """Return the choice for the nearest tuned batch size, or else the untuned choice. It never times anything."""
        if choices := self._installed.get(signature):
            return choices[min(choices, key=lambda tuned: max(tuned / batch_size, batch_size / tuned))]
        if operation.is_default_kernel and self.is_verified(operation, signature.dtype):
            return operation.gpu_path
        return BASELINE

    def is_verified(self, operation: TunableOperation, dtype: torch.dtype) -> bool:
        """Return whether the first candidate passes on the operation's examples, and has failed at no other shape."""
        if (is_verified := self._verified.get((operation.name, dtype))) is not None:
            return is_verified
        task = create_verify_task(operation, dtype)
        if task.key not in self.store.results:
            if self._is_in_capture_or_backward():
                print_notice_once(
                    f"The {operation.name} kernel is skipped in a graph capture or backward: it is unchecked."
                )
                return False
            self.run_tasks([task])
        failures = {
            key: result
            for key, result in self.store.results.items()
            if (key.operation, key.candidate) == (task.operation, task.candidate)
            and result.error_message is not None
            and (key == task.key or (key.signature.startswith(f"{format_dtype(dtype)}[") and not result.is_transient))
        }
        self._report_failures(failures)
        self._verified[operation.name, dtype] = not failures
        return not failures

    def tune_calls(
        self, calls: Sequence[Call], used_operations: Iterable[tuple[TunableOperation, torch.dtype]], preferred: Choices
    ) -> Choices:
        """Measure what is not stored, then install and return the choice for each of `calls`.

        Args:
            calls: The calls to tune.
            used: Operations to verify on their examples, for the calls that are not tuned.
            preferred: Choices to repeat, even if they are not the fastest. One that fails its check is not repeated.
        """
        tasks = [
            create_verify_task(operation, dtype) for operation, dtype in used_operations if operation.is_default_kernel
        ]
        tasks_by_call = [_create_measure_tasks(*call) for call in calls]
        # Baselines come first, since most need no compiler. Those that do come last among them.
        order = sorted(range(len(calls)), key=lambda index: not calls[index][0].is_default_kernel)
        tasks += [tasks_by_call[index][0] for index in order]
        tasks += [task for index in order for task in tasks_by_call[index][1:]]
        self.run_tasks(tasks, keep_workers=False)
        self._report_failures({task.key: self.store.results[task.key] for task in tasks})
        self._verified = {}
        choices = {}
        for (operation, signature, batch_size), call_tasks in zip(calls, tasks_by_call, strict=True):
            assert operation.tuning is not None
            results = {task.candidate: self.store.results[task.key] for task in call_tasks}
            call_key = call_tasks[0].key[:3]
            choice = preferred.get(call_key, "")
            if choice != BASELINE and (choice not in results or results[choice].error_message is not None):
                choice = select_fastest(results, operation.tuning.min_speedup)
            self._installed[signature] = self._installed.get(signature, {}) | {batch_size: choice}
            choices[call_key] = choice
        return choices

    def start_server(self) -> None:
        """Start the server and its workers in the background."""
        with self._lock:
            if self._server is None:
                try:
                    self._server = ServerProcess(self.device)
                except OSError:  # `run_tasks` tries again, and reports it
                    return
                self._server.start_workers(self._get_max_worker_count())
                self._schedule_shutdown(SERVER_IDLE_SECONDS)

    def run_tasks(self, tasks: Sequence[Task], keep_workers: bool = True, repeat: bool = False) -> None:
        """Add the results of `tasks` to the store. Those that it has already run again only with `repeat`."""

        def list_missing() -> list[Task]:
            return [task for task in dict.fromkeys(tasks) if repeat or task.key not in self.store.results]

        with self._lock:
            if list_missing():
                with self.store.lock_directory():
                    if missing := list_missing():
                        self._run_on_server(missing)
            elif not keep_workers:
                self.close()  # rather than wait for a server that may still be starting
            if self._server is not None:
                if not keep_workers:
                    self._server.stop_workers()
                self._schedule_shutdown(WORKER_IDLE_SECONDS)

    def close(self) -> None:
        """Stop the subprocesses. They start again when needed."""
        with self._lock:
            for timer in self._timers:
                timer.cancel()
            if self._server is not None:
                self._server.close()
                self._server = None

    def _run_on_server(self, tasks: list[Task]) -> None:
        all_tasks = _create_compile_tasks(tasks) + tasks
        parallel_count = sum(task.kind != "measure" for task in all_tasks)
        worker_count = parallel_count + any(task.kind == "measure" for task in tasks)
        request = Request(all_tasks, min(worker_count, self._get_max_worker_count()), self.timeout_seconds)
        results: dict[ResultKey, Result] = {}
        try:
            self._server = self._server or ServerProcess(self.device)
            for index, result in self._server.run_tasks(request):
                if all_tasks[index].kind != "compile":
                    results[all_tasks[index].key] = result
        except OSError as error:
            self.close()
            results = {task.key: Result(str(error), is_transient=True) for task in tasks} | results
        except BaseException:
            self.close()
            raise
        finally:
            self.store.add_results(results)

    def _get_max_worker_count(self) -> int:
        worker_count = min(MAX_WORKER_COUNT, get_cpu_count())
        if self.device.type == "cuda":
            total_bytes = torch.cuda.get_device_properties(self.device).total_memory
            free_bytes = total_bytes - torch.cuda.memory_reserved(self.device)  # needs no CUDA context
            worker_count = min(worker_count, free_bytes // WORKER_MEMORY_BYTES)
        return max(1, worker_count)

    def _schedule_shutdown(self, worker_idle_seconds: float) -> None:
        def stop_if_current(stop_server: bool) -> None:
            with self._lock:
                if threading.current_thread() in self._timers and self._server is not None:
                    self.close() if stop_server else self._server.stop_workers()

        for timer in self._timers:
            timer.cancel()
        self._timers = [
            threading.Timer(worker_idle_seconds, stop_if_current, [False]),
            threading.Timer(SERVER_IDLE_SECONDS, stop_if_current, [True]),
        ]
        for timer in self._timers:
            timer.daemon = True
            timer.start()

    def _is_in_capture_or_backward(self) -> bool:
        is_capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        return is_capturing or torch._C._current_graph_task_id() != -1

    def _report_failures(self, results: Mapping[ResultKey, Result]) -> None:
        """Print one notice for each kernel that failed."""
        messages = {
            (key.operation, key.candidate): result.error_message
            for key, result in results.items()
            if result.error_message is not None
        }
        device_name = describe_environment(self.device)["device"]
        for (operation, candidate), message in messages.items():
            if candidate == BASELINE:
                print_notice_once(f"The baseline of {operation} could not be timed on {device_name}: {message}")
            else:
                print_notice_once(f"The {operation} kernel ({candidate}) is not used on {device_name}: {message}")


def select_fastest(results: Mapping[str, Result], min_speedup: float) -> str:
    """Return the fastest candidate in `results` that beats `results[BASELINE]` by `min_speedup`, or else BASELINE."""
    # Per sample, since free memory limits the batch size of a measurement.
    times = {
        name: result.milliseconds / (result.timed_batch_size or 1)
        for name, result in results.items()
        if result.milliseconds is not None
    }
    if BASELINE not in times:
        return BASELINE
    fastest = min(times, key=times.__getitem__)
    return fastest if times[BASELINE] > min_speedup * times[fastest] else BASELINE


def create_verify_task(operation: TunableOperation, dtype: torch.dtype) -> Task:
    """Return the task that checks the first candidate of `operation` on its examples in `dtype`."""
    return Task("verify", operation.name, operation.module, next(iter(operation.candidates)), dtype)


def _create_measure_tasks(operation: TunableOperation, signature: Signature, batch_size: int) -> list[Task]:
    return [
        Task("measure", operation.name, operation.module, candidate, signature.dtype, signature, batch_size)
        for candidate in (BASELINE, *operation.candidates)
    ]


def _create_compile_tasks(tasks: list[Task]) -> list[Task]:
    """Return a `compile` task for each Triton kernel among `tasks`. Signatures that differ only in shape share one."""
    variants = {}
    for task in tasks:
        if task.signature is not None and task.candidate.startswith("triton"):
            options = [x.requires_grad if isinstance(x, TensorSpec) else repr(x) for x in task.signature.arguments]
            variants[task.operation, task.candidate, task.dtype, *options] = task._replace(kind="compile")
    return list(variants.values())


_selectors: dict[torch.device, KernelSelector] = {}
_selectors_lock = threading.Lock()


def get_selector(device: torch.device) -> KernelSelector:
    """Return this process's selector for `device`. A GPU without an index is the current one."""
    if (selector := _selectors.get(device)) is not None:
        return selector
    device = resolve_device_index(device)
    with _selectors_lock:
        if device not in _selectors:
            _selectors[device] = KernelSelector(device)
        return _selectors[device]
