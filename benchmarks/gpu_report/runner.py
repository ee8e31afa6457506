"""Runs stages in subprocesses: their preparations concurrently, and their measurements one at a time."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from benchmarks.gpu_report.stages import STAGES
from benchmarks.result_files import ROOT, read_json

WORKER_COMMAND = [sys.executable, "-u", "-m", "benchmarks.gpu_report.worker"]
POLL_SECONDS = 0.05
LOG_TAIL_LINES = 25


class StageProcess:
    """A stage's process group."""

    def __init__(self, name, work_directory, log_directory):
        self.name, self.work_directory, self.log_path = name, work_directory, log_directory / f"{name}.log"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*WORKER_COMMAND, name, str(work_directory)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))},
                start_new_session=True,
            )
        self._is_closed = False

    def is_preparing(self):
        return self.process.poll() is None and not (self.work_directory / f"{self.name}.ready").exists()

    def send_signal(self, number):
        if not self._is_closed:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def close(self):
        self.send_signal(signal.SIGKILL)
        self._is_closed = True
        self.process.wait()
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def measure(self, timeout_seconds):
        """Give the stage its turn, end it, and return its record. What it saved before a crash or timeout is kept."""
        start, failure = time.monotonic(), {}
        if self.is_preparing():
            failure = {"error": "the time limit was reached during its preparation"}
        elif timeout_seconds <= 0 and self.process.poll() is None:
            failure = {"skipped": "the time limit was reached"}
        else:
            try:
                self.process.communicate(b"\n", max(timeout_seconds, 1))
                if self.process.returncode:
                    failure = {"error": f"its process ended with status {self.process.returncode}"}
            except subprocess.TimeoutExpired:
                failure = {"error": f"timeout after {timeout_seconds:.0f} s"}
        self.close()
        record_path = self.work_directory / f"{self.name}.json"
        record = read_json(record_path) if record_path.exists() else {"measurements": {}}
        return record | failure | {"seconds": round(time.monotonic() - start, 1)}

    def read_log_tail(self):
        return "\n".join(self.log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:])


def list_errors(record):
    """Return the error messages of a stage and of its measurements."""
    return [entry["error"] for entry in (record, *record["measurements"].values()) if "error" in entry]


def run_stages(names, work_directory, log_directory, time_limit_seconds, concurrent, save_record):
    """Run the stages `names`, and call `save_record(name, record)` as each one ends.

    With `concurrent`, all stages prepare at once. Those still preparing after 40% of `time_limit_seconds` are suspended
    until the others have measured.
    """
    deadline = time.monotonic() + time_limit_seconds
    suspension_time = time.monotonic() + 0.4 * time_limit_seconds if concurrent else deadline

    def measure(stage):
        record = stage.measure(min(STAGES[stage.name].timeout_seconds, deadline - time.monotonic()))
        save_record(stage.name, record)
        if list_errors(record):
            print(stage.read_log_tail(), flush=True)

    for batch in [names] if concurrent else [[name] for name in names]:
        if time.monotonic() >= deadline:
            for name in batch:
                save_record(name, {"measurements": {}, "skipped": "the time limit was reached"})
            continue
        stages = []
        try:
            stages.extend(StageProcess(name, work_directory, log_directory) for name in batch)
            late_stages = _wait_for_preparation(stages, suspension_time)
            for stage in late_stages:
                stage.send_signal(signal.SIGSTOP)
            for stage in stages:
                if stage not in late_stages:
                    measure(stage)
            for stage in late_stages:
                stage.send_signal(signal.SIGCONT)
            _wait_for_preparation(late_stages, deadline)
            for stage in late_stages:
                measure(stage)
        finally:
            for stage in stages:
                stage.close()


def _wait_for_preparation(stages, deadline):
    """Return those of `stages` that are still preparing at `deadline`."""
    while (preparing := [stage for stage in stages if stage.is_preparing()]) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return preparing
