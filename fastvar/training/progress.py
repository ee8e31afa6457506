"""Training progress output: a progress bar or plain lines, metrics.jsonl and TensorBoard."""

import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fastvar.devices.cuda_runtime import record_event
from fastvar.runs.run_directory import RunDirectory
from fastvar.training.time_estimate import TimeEstimator
from fastvar.utils.console import print_notice
from fastvar.utils.progress_bar import ProgressBar, open_progress_bar

_LINE_INTERVAL_SECONDS = 30  # between lines within an epoch, when there is no progress bar


def get_process_age_seconds() -> float:
    """Return the wall time since this process started, which includes Python's own start-up and imports."""
    start_ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf("SC_CLK_TCK")


class StepTimer:
    """Accumulates the time that the device spends in steps. The rest of an epoch is spent waiting for data."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0
        self._device, self._on_gpu = device, device.type == "cuda"
        self._pending_intervals: deque[tuple[Any, Any]] = deque()

    @contextmanager
    def time_step(self) -> Iterator[None]:
        """Time the enclosed step on the device."""
        start = self._record_timestamp()
        yield
        self._pending_intervals.append((start, self._record_timestamp()))
        self.collect_timings(2 if self._on_gpu else 0)  # the host stays ahead, so that the GPU never idles

    def collect_timings(self, max_pending_count: int = 0) -> None:
        """Add the steps' times to `seconds`, waiting for all but the last `max_pending_count`."""
        while len(self._pending_intervals) > max_pending_count:
            start, end = self._pending_intervals.popleft()
            if self._on_gpu:
                end.synchronize()
            self.seconds += start.elapsed_time(end) / 1000 if self._on_gpu else end - start

    def _record_timestamp(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return record_event(self._device, enable_timing=True)


class ProgressReporter:
    """Reports the training of `stream_name`: `epoch_count` epochs of `batch_count` batches, continuing `history`."""

    def __init__(
        self,
        run: RunDirectory,
        stream_name: str,
        history: list[dict[str, Any]],
        epoch_count: int,
        batch_count: int,
        status_without_loss: str,
        on_epoch: Callable[[dict[str, Any]], object],
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._run, self._stream_name, self._epoch_count, self._batch_count = run, stream_name, epoch_count, batch_count
        self._status_without_loss, self._on_epoch = status_without_loss, on_epoch
        self._bar: ProgressBar | None = None
        self._stream_names = list(run.read_config().streams)
        self._estimator = TimeEstimator(stream_name, self._stream_names, epoch_count, batch_count)
        self._last_line_time = time.monotonic()

        # Epochs after the checkpoint are about to be trained again, so both logs restart from it.
        self._other_rows = [row for row in run.read_metrics() if row["stream"] != stream_name]
        self._write_metrics(history)
        shutil.rmtree(run.tensorboard / stream_name, ignore_errors=True)
        self._summary_writer = SummaryWriter(str(run.tensorboard / stream_name))
        for row in history:
            self._write_scalars(row)

    def __enter__(self) -> "ProgressReporter":
        self._bar = open_progress_bar(self._stream_name, self._epoch_count * self._batch_count)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.close()
        self._summary_writer.close()

    def show_progress(self, row: dict[str, Any]) -> None:
        """Show the metrics of the current epoch so far."""
        time_left = self._estimator.estimate_time_left(row)
        status = f"{self._format_loss(row)}  {_format_speed(row)}  {time_left} left"
        if self._bar:
            title = f"{self._stream_name} {row['epoch']}/{self._epoch_count}"
            self._bar.update(title, row["steps"], status)
        elif time.monotonic() - self._last_line_time > _LINE_INTERVAL_SECONDS:
            self._print_line(row, f"batch {(row['steps'] - 1) % self._batch_count + 1}/{self._batch_count}  {status}")

    def record_epoch(self, history: list[dict[str, Any]]) -> None:
        """Store and print the epoch that has just ended, the last in `history`, and pass it to `on_epoch`."""
        row = history[-1]
        self._write_metrics(history)
        self._write_scalars(row)
        time_left = self._estimator.estimate_time_left(row)
        validation = "" if row["val_top1"] is None else f"  val top-1 {row['val_top1']:.1%}"
        self._print_line(row, f"{self._format_loss(row)}{validation}  {_format_speed(row)}  {time_left} left")
        self._on_epoch(row)

    def _print_line(self, row: dict[str, Any], text: str) -> None:
        self._last_line_time = time.monotonic()
        print_notice(f"{self._stream_name} epoch {row['epoch']}/{self._epoch_count}  {text}")

    def _write_metrics(self, history: list[dict[str, Any]]) -> None:
        rows = [*self._other_rows, *history]
        self._run.write_metrics(row for name in self._stream_names for row in rows if row["stream"] == name)

    def _write_scalars(self, row: dict[str, Any]) -> None:
        for key, value in row.items():
            if isinstance(value, float):
                self._summary_writer.add_scalar(key, value, row["epoch"])

    def _format_loss(self, row: dict[str, Any]) -> str:
        if row["train_loss"] is None:
            return self._status_without_loss
        return f"loss {row['train_loss']:.3f}  top-1 {row['train_top1']:.1%}"


def _format_speed(row: dict[str, Any]) -> str:
    return f"{row['videos_per_second']:.1f} videos/s  data wait {row['waiting_seconds'] / row['train_seconds']:.0%}"
