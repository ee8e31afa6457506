"""The threads that read an epoch's batches."""

from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from functools import cached_property
from threading import Lock
from typing import Any

from fastvar.config.data import DataConfig
from fastvar.utils.errors import VideoError
from fastvar.utils.ranks import get_local_world_size
from fastvar.utils.thread_pool import DaemonThreadPool, Result, get_cpu_count

MAX_WORKER_COUNT = 32


def compute_worker_count(config: DataConfig, world_size: int = 1) -> int:
    """Return `config.workers`, or if that is 0, the CPU count divided among the processes on this machine."""
    local_world_size = get_local_world_size(world_size)
    return config.workers or min(MAX_WORKER_COUNT, max(1, get_cpu_count() // local_world_size))


class WorkerPools:
    """`worker_count` threads for jobs on single videos, and a pool for the batch jobs that wait for them.

    Each pool starts with its first job, so an epoch that submits none costs nothing.
    """

    def __init__(self, worker_count: int, pending_batch_count: int) -> None:
        self._worker_count, self._batch_thread_count = worker_count, min(pending_batch_count, MAX_WORKER_COUNT)
        self._is_closing, self._lock = False, Lock()

    @cached_property
    def _video_pool(self) -> DaemonThreadPool:
        return DaemonThreadPool(self._worker_count, "fastvar-decode")

    @cached_property
    def _batch_pool(self) -> DaemonThreadPool:
        return DaemonThreadPool(self._batch_thread_count, "fastvar-batch")

    def submit_video_job(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Schedule `function(*arguments)`, which must not wait for another job."""
        with self._lock:
            if self._is_closing:
                raise CancelledError
            return self._video_pool.submit(function, *arguments)

    def submit_batch_job(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Schedule `function(*arguments)`, which may call `map_videos`."""
        return self._batch_pool.submit(function, *arguments)

    def map_videos(self, function: Callable[[int], Result], keys: Iterable[int]) -> dict[int, Result | VideoError]:
        """Call `function` on all `keys` in parallel, and wait. A VideoError is returned, not raised."""
        futures = {key: self.submit_video_job(_catch_video_error, function, key) for key in keys}
        return {key: future.result() for key, future in futures.items()}

    def close(self) -> None:
        """Cancel the jobs that have not started, and wait for the others."""
        with self._lock:
            self._is_closing = True
        for name in ("_video_pool", "_batch_pool"):
            if pool := vars(self).get(name):
                pool.close()


def _catch_video_error(function: Callable[[int], Result], key: int) -> Result | VideoError:
    try:
        return function(key)
    except VideoError as error:
        return error
