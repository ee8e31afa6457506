"""Runs the jobs of `fastvar flow` concurrently, so that the solver never waits for a video to open."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from functools import partial
from queue import SimpleQueue

import torch

from fastvar.denseflow.jobs import ExtractionJob
from fastvar.denseflow.worker_processes import WorkerProcess
from fastvar.denseflow.writer import ExtractionResult, FlowWriter
from fastvar.optical_flow.batch_solver import submit_pairs
from fastvar.utils.thread_pool import get_cpu_count

MIN_JOBS_FOR_PROCESSES = 24  # their flow on a GPU takes about as long as starting an interpreter
MAX_PROCESS_COUNT = 16
GPU_MAX_PENDING_CHUNKS = 48  # one batch for each solver thread, and one that is being filled


def get_worker_process_count(jobs: list[ExtractionJob], device: torch.device) -> int:
    """Return the number of processes that decode and encode for `jobs` on `device`, or 0 to use threads."""
    uses_processes = device.type == "cuda" and len(jobs) >= MIN_JOBS_FOR_PROCESSES
    return min(get_cpu_count(), MAX_PROCESS_COUNT) if uses_processes else 0


def extract_flow(
    jobs: list[ExtractionJob], device: torch.device, report_progress: Callable[[float], object]
) -> Generator[ExtractionResult, None, None]:
    """Run `jobs` on `device`, and yield each result on completion. `report_progress` receives increments, in videos."""
    idle_writers: SimpleQueue[FlowWriter | WorkerProcess] = SimpleQueue()
    stop_event = threading.Event()

    def run_job(job: ExtractionJob) -> ExtractionResult:
        def report_or_cancel(fraction: float) -> None:
            if stop_event.is_set():
                raise CancelledError
            reported_fractions.append(fraction)
            report_progress(fraction)

        reported_fractions: list[float] = []
        report_or_cancel(0)
        writer = idle_writers.get()
        try:
            return writer.run_job(job, report_or_cancel)
        finally:
            report_progress(1 - sum(reported_fractions))
            idle_writers.put(writer)

    with ExitStack() as stack:
        for writer in _create_writers(jobs, device, stack):
            idle_writers.put(writer)
        pool = ThreadPoolExecutor(idle_writers.qsize(), "fastvar-read")
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(stop_event.set)
        for future in as_completed([pool.submit(run_job, job) for job in jobs]):
            yield future.result()


def _create_writers(
    jobs: list[ExtractionJob], device: torch.device, stack: ExitStack
) -> list[FlowWriter] | list[WorkerProcess]:
    """Return one entry for each video that may be open at a time. `stack` closes them."""
    if process_count := get_worker_process_count(jobs, device):
        return [stack.enter_context(closing(WorkerProcess(device))) for _ in range(process_count)]
    cpu_count, is_gpu = get_cpu_count(), device.type == "cuda"
    max_pending_chunks = GPU_MAX_PENDING_CHUNKS if is_gpu else 2 + cpu_count
    writer = FlowWriter(partial(submit_pairs, device=device), min(cpu_count, 6), max_pending_chunks)
    return [stack.enter_context(closing(writer))] * (4 if is_gpu else 2 + cpu_count // 16)
