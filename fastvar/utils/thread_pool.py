"""A thread pool whose blocked threads, such as one reading an unresponsive network disk, cannot prevent exit."""

import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Event, Thread, current_thread
from typing import Any, TypeVar

Result = TypeVar("Result")

CLOSE_TIMEOUT_SECONDS = 20.0  # for jobs that are running


def get_cpu_count() -> int:
    """Return the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0))


class DaemonThreadPool:
    """`thread_count` daemon threads called `name`.

    `close()` cancels the jobs that have not started. It also runs when the pool is garbage collected, and at exit.
    """

    def __init__(self, thread_count: int, name: str) -> None:
        self._queue: SimpleQueue = SimpleQueue()
        close_event = Event()
        threads = [
            Thread(target=_run_worker, args=(self._queue, close_event), name=name, daemon=True)
            for _ in range(thread_count)
        ]
        for thread in threads:
            thread.start()
        self.close = weakref.finalize(self, _close_pool, threads, self._queue, close_event)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Queue `function(*arguments)`, and return its future."""
        future: Future[Result] = Future()
        self._queue.put((future, function, arguments))
        return future


def _run_worker(queue: SimpleQueue, close_event: Event) -> None:
    while job := queue.get():
        if close_event.is_set():
            job[0].cancel()
        else:
            _run_job(*job)
        del job  # or an idle thread would keep a batch alive


def _run_job(future: Future, function: Callable[..., Any], arguments: tuple) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:
        future.set_exception(error)


def _close_pool(threads: list[Thread], queue: SimpleQueue, close_event: Event) -> None:
    close_event.set()
    for _ in threads:
        queue.put(None)
    deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
    for thread in threads:
        if thread is not current_thread():  # the garbage collector may run on any of them
            thread.join(max(0, deadline - time.monotonic()))
