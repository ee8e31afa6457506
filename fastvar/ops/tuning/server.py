"""The autotuner's server process: it forks workers, gives them tasks, and replaces those that crash or hang.

It imports the libraries once and never opens the GPU, so a new worker costs only a CUDA context.
"""

import os
import resource
import signal
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait

import torch

from fastvar.ops.catalog import load_operations
from fastvar.ops.tuning.tasks import BASELINE, Request, Result, Task
from fastvar.ops.tuning.worker import serve_tasks

WORKER_STARTUP_TIMEOUT_SECONDS = 120


class _WorkerProcess:
    """The server's handle of one worker."""

    def __init__(self, device: torch.device, client: Connection) -> None:
        context = get_context("fork")
        self.connection, worker_connection = context.Pipe()

        def run_worker() -> None:
            client.close()  # so that the client notices if the server exits
            self.connection.close()
            serve_tasks(worker_connection, device)

        self.process = context.Process(target=run_worker, daemon=True)
        self.process.start()
        worker_connection.close()
        self.is_started = False
        self.task_index: int | None = None
        self.deadline = time.monotonic() + WORKER_STARTUP_TIMEOUT_SECONDS

    @property
    def is_idle(self) -> bool:
        return self.is_started and self.task_index is None

    def receive_result(self, timeout_seconds: float) -> Result | None:
        """Return the outcome of the startup or of the current task, or None if it is still running."""
        if not self.connection.poll():
            if time.monotonic() < self.deadline:
                return None
            return Result(f"it did not finish within {timeout_seconds:g} s", is_fatal=True)
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self.process.join(5)
            status = self.process.exitcode or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            # SIGKILL comes from outside, such as the kernel's out-of-memory killer.
            return Result(f"its process crashed ({cause})", is_transient=status == -signal.SIGKILL, is_fatal=True)


class _Scheduler:
    """Runs `measure` tasks on the first worker, and the others on the rest."""

    def __init__(self, client: Connection, device: torch.device) -> None:
        self.client, self.device = client, device
        self.workers: list[_WorkerProcess] = []
        self.stopped_workers: list[_WorkerProcess] = []
        self.unfinished: dict[int, Task] = {}

    def run_request(self, request: Request) -> None:
        self.workers += [self._start_worker() for _ in range(request.worker_count - len(self.workers))]
        self.unfinished = dict(enumerate(request.tasks))
        while self.unfinished:
            self._assign_tasks(request.timeout_seconds)
            active = [worker for worker in self.workers if not worker.is_idle]
            timeout = min(worker.deadline for worker in active) - time.monotonic()
            if self.client in wait([self.client, *(worker.connection for worker in active)], max(0, timeout)):
                raise EOFError("the client exited")
            for worker in active:
                if (result := worker.receive_result(request.timeout_seconds)) is not None:
                    self._handle_result(worker, result)

    def stop_workers(self) -> None:
        for worker in list(self.workers):
            self._stop_worker(worker)
        while self.stopped_workers:
            self.stopped_workers.pop().process.join(10)

    def _start_worker(self) -> _WorkerProcess:
        return _WorkerProcess(self.device, self.client)

    def _stop_worker(self, worker: _WorkerProcess) -> None:
        worker.process.kill()
        worker.connection.close()
        self.workers.remove(worker)
        self.stopped_workers.append(worker)

    def _assign_tasks(self, timeout_seconds: float) -> None:
        for worker in [worker for worker in reversed(self.workers) if worker.is_idle]:
            if (index := self._find_task(worker)) is not None:
                worker.task_index, worker.deadline = index, time.monotonic() + timeout_seconds
                with suppress(OSError):  # `receive_result` reports a dead worker
                    worker.connection.send(self.unfinished[index])
            elif worker is not self.workers[0]:
                self._stop_worker(worker)

    def _find_task(self, worker: _WorkerProcess) -> int | None:
        running = {other.task_index for other in self.workers}
        waiting = {index: task for index, task in self.unfinished.items() if index not in running}
        parallel = [index for index, task in waiting.items() if task.kind != "measure"]
        if worker is not self.workers[0] or (parallel and len(self.workers) == 1):
            return next(iter(parallel), None)
        compiling = {(task.operation, task.candidate) for task in self.unfinished.values() if task.kind != "measure"}
        ready = [index for index, task in waiting.items() if (task.operation, task.candidate) not in compiling]
        return next(iter(ready + parallel), None)

    def _handle_result(self, worker: _WorkerProcess, result: Result) -> None:
        if worker.task_index is None:
            worker.is_started = True
            if result.error_message is not None:
                self._stop_worker(worker)
            if not self.workers:
                failure = Result(f"no subprocess could open the device: {result.error_message}", is_transient=True)
                self._finish_tasks(list(self.unfinished), failure)
            return
        index, worker.task_index = worker.task_index, None
        task = self.unfinished[index]
        self._finish_tasks([index], result)
        is_defective = result.error_message is not None and (result.is_fatal or task.kind == "verify")
        if is_defective and not result.is_transient:
            # Each further signature could cost another timeout. A failed baseline leaves nothing to compare with.
            running = {other.task_index for other in self.workers}
            same_kernel = [
                other_index
                for other_index, other in self.unfinished.items()
                if (other.operation, other.dtype) == (task.operation, task.dtype)
                and task.candidate in (other.candidate, BASELINE)
                and other_index not in running
            ]
            self._finish_tasks(same_kernel, result)
        if result.is_fatal:
            position = self.workers.index(worker)
            self._stop_worker(worker)
            if self.unfinished:
                self.workers.insert(position, self._start_worker())

    def _finish_tasks(self, indices: list[int], result: Result) -> None:
        for index in indices:
            del self.unfinished[index]
            self.client.send((index, result))


def _import_libraries(device: torch.device) -> None:
    """Do once, before forking, what every worker would repeat."""
    load_operations()
    if device.type == "cuda":
        with suppress(Exception):  # a Triton candidate reports it
            import_module("triton.runtime.cache").triton_key()  # hashes Triton's library


def main(descriptor: str, device_name: str) -> None:
    """Serve requests from the socket `descriptor` until it closes. None in place of a request stops the workers."""
    client, device = Connection(int(descriptor)), torch.device(device_name)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crashed worker would dump gigabytes
    _import_libraries(device)
    scheduler = _Scheduler(client, device)
    with suppress(EOFError, ConnectionError):
        while True:
            if (request := client.recv()) is not None:
                scheduler.run_request(request)
            else:
                scheduler.stop_workers()
                client.send(None)
    os.killpg(os.getpid(), signal.SIGKILL)  # the group of this server: its workers, and compilers that they started
