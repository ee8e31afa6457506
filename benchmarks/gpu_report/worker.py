"""The process of one stage: `python -m benchmarks.gpu_report.worker NAME WORK_DIRECTORY`.

A stage first prepares, concurrently with other stages: it compiles, tunes and generates inputs. Then it calls
`wait_for_turn`, and measures while no other stage runs.
"""

import fcntl
import os
import sys
import time
import traceback
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from benchmarks.gpu_report.stages import STAGES
from benchmarks.result_files import read_json, write_json


class StageSkipped(Exception):
    """An input of the stage is missing. The message says which."""


class StageContext:
    """A stage's options, and its interface to the runner and to the other stages."""

    def __init__(self, name, work_directory):
        self.name, self.work_directory = name, work_directory
        options = read_json(work_directory / "options.json")
        self.tiny, self._results_path = options["tiny"], Path(options["results_path"])
        self._record = {"measurements": {}}
        self._lock_file = (work_directory / "gpu.lock").open("w")
        self._start_time, self._lock_wait_seconds = time.monotonic(), 0.0

    def get_active_seconds(self):
        """Return the seconds since this process started, without those spent waiting for `lock_gpu`."""
        return time.monotonic() - self._start_time - self._lock_wait_seconds

    @contextmanager
    def lock_gpu(self, after_compile=False):
        """Keep other stages' preparation off the GPU, since cuDNN, Inductor and fastvar choose kernels by timing them.

        The lock is released while torch.compile traces and generates code. With `after_compile`, for a block that
        begins by compiling, it is first taken when that ends, so that compiling does not wait for other stages.
        """
        from torch._dynamo.callback import CallbackTrigger, callback_handler

        def set_lock(operation):
            start = time.monotonic()
            fcntl.flock(self._lock_file, operation)
            self._lock_wait_seconds += time.monotonic() - start

        def create_callback(operation):
            triggers = (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD)
            return lambda arguments: set_lock(operation) if arguments.callback_trigger in triggers else None

        on_start = callback_handler.register_start_callback(create_callback(fcntl.LOCK_UN))
        on_end = callback_handler.register_end_callback(create_callback(fcntl.LOCK_EX))
        if not after_compile:
            set_lock(fcntl.LOCK_EX)
        try:
            yield
        finally:
            release_gpu_memory()
            set_lock(fcntl.LOCK_UN)
            callback_handler.remove_start_callback(on_start)
            callback_handler.remove_end_callback(on_end)

    def wait_for_turn(self):
        """End the preparation, and return when this stage may measure."""
        self.update(preparation_seconds=round(self.get_active_seconds(), 1))
        (self.work_directory / f"{self.name}.ready").touch()
        if not sys.stdin.readline():
            os._exit(1)  # the runner has ended

    def read_results(self):
        """Return the results file as the earlier stages left it."""
        return read_json(self._results_path)

    @contextmanager
    def measure(self, name):
        """Yield a dictionary that is saved as the measurement `name`. An exception replaces it by an error."""
        values = {}
        try:
            yield values
        except Exception as error:
            traceback.print_exc()
            print(f"Discarded from {name}: {values}")
            values = {"error": describe_error(error)}
        self._record["measurements"][name] = values
        self.update()

    def update(self, **fields):
        self._record |= fields
        write_json(self.work_directory / f"{self.name}.json", self._record)


def release_gpu_memory():
    import gc

    import torch

    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def describe_error(error):
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def run_stage(name, work_directory):
    context, stage = StageContext(name, work_directory), STAGES[name]
    module_name, function_name = stage.function.split(".")
    try:
        getattr(import_module(f"benchmarks.gpu_report.{module_name}"), function_name)(context, *stage.arguments)
    except StageSkipped as reason:
        context.update(skipped=str(reason))
    except Exception as error:
        traceback.print_exc()
        context.update(error=describe_error(error))


if __name__ == "__main__":
    # Through the imported module, so that the stages and `run_stage` share one StageSkipped class.
    import_module("benchmarks.gpu_report.worker").run_stage(sys.argv[1], Path(sys.argv[2]))
    os._exit(0)  # a normal exit would wait for DALI's prefetched batches and the compiler's worker processes
