"""Estimates a stream's training time from the pace of its steps."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from fastvar.utils.console import print_notice

_MEASUREMENT_SECONDS = 5.0  # of steps after the first update, before the estimate is printed


class TimeEstimator:
    """Estimates the time of `epoch_count` epochs of `batch_count` steps, and prints the first usable estimate.

    `stream_names` are the run's streams in training order, of which this one is `stream_name`.
    """

    def __init__(self, stream_name: str, stream_names: Sequence[str], epoch_count: int, batch_count: int) -> None:
        self._stream_name, self._later_names = stream_name, stream_names[stream_names.index(stream_name) + 1 :]
        self._batch_count, self._total_step_count = batch_count, epoch_count * batch_count
        self._start_time = time.monotonic()
        self._first_update: tuple[float, int] | None = None
        self._is_printed = False

    def estimate_time_left(self, row: dict[str, Any]) -> timedelta:
        """Return the time that remains after the metrics `row`, which has `validation_seconds` if it ends an epoch."""
        now, step_count = time.monotonic(), row["steps"]
        self._first_update = first_time, first_step = self._first_update or (now, step_count)
        if step_count > first_step:  # the first steps include the warm-up
            seconds_per_step = (now - first_time) / (step_count - first_step)
        else:
            epoch_seconds = row["train_seconds"] + row.get("validation_seconds", 0)
            seconds_per_step = epoch_seconds / ((step_count - 1) % self._batch_count + 1)
        seconds_left = seconds_per_step * (self._total_step_count - step_count)
        if not self._is_printed and (now - first_time >= _MEASUREMENT_SECONDS or "validation_seconds" in row):
            self._is_printed = True
            total = timedelta(seconds=max(1, round(now - self._start_time + seconds_left)))
            later = f"; then {' and '.join(self._later_names)}" if self._later_names else ""
            print_notice(f"Time estimate for {self._stream_name}: {total}{later}.")
        return timedelta(seconds=round(seconds_left))
