"""Stores the autotuner's results in the cache, by GPU, driver, library versions and build."""

import ctypes
import fcntl
import hashlib
import json
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from fastvar.ops.core import extension
from fastvar.ops.tuning.tasks import Result, ResultKey
from fastvar.utils.dependencies import get_installed_version
from fastvar.utils.files import get_cache_directory, replace_atomically

_STORED_FIELDS = ("error_message", "milliseconds", "timed_batch_size")


@cache
def describe_environment(device: torch.device) -> dict[str, str]:
    """Return everything that a result on `device` depends on."""
    is_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if is_gpu else extension.get_cpu_target(),
        "driver": _get_driver_version() if is_gpu else "none",
        "torch": str(torch.__version__),
        "triton": get_installed_version("triton") or get_installed_version("pytorch-triton") or "none",
        "build": extension.get_build_id(),
    }


def _get_driver_version() -> str:
    with suppress(OSError, AttributeError):
        nvml, text = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(96)
        if nvml.nvmlInit_v2() == 0 and nvml.nvmlSystemGetDriverVersion(text, len(text)) == 0:
            return text.value.decode()
    cuda_version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda_version))
    return f"CUDA {cuda_version.value}"


def get_store_directory(device: torch.device) -> Path:
    """Return the cache directory for results that hold on `device`, with this driver and this build."""
    environment = json.dumps(describe_environment(device))
    return get_cache_directory() / "kernels" / hashlib.sha256(environment.encode()).hexdigest()[:16]


class ResultStore:
    """The results in `directory`. Each write is a new file, so concurrent processes lose none; the newest wins."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.results: dict[ResultKey, Result] = {}
        self._loaded_paths: set[Path] = set()
        self.load_results()

    def load_results(self) -> None:
        """Read the files that have appeared since the last call. A corrupt file is ignored."""
        for path in sorted(set(self.directory.glob("results-*.json")) - self._loaded_paths):
            self._loaded_paths.add(path)
            with suppress(OSError, ValueError, TypeError, KeyError):
                self.results = self.results | {
                    ResultKey(*(row[name] for name in ResultKey._fields)): Result(*(row[n] for n in _STORED_FIELDS))
                    for row in json.loads(path.read_bytes())
                }

    def add_results(self, results: Mapping[ResultKey, Result]) -> None:
        """Transient failures, and all results if the cache is read-only, last only as long as this object."""
        self.results = self.results | dict(results)  # not in place: other threads iterate without a lock
        if rows := format_results({key: result for key, result in results.items() if not result.is_transient}):
            path = self.directory / f"results-{time.time_ns():020}-{uuid.uuid4().hex[:8]}.json"
            with suppress(OSError), replace_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(rows))
            self._loaded_paths.add(path)

    def delete_results(self) -> None:
        """Delete all results, in memory and on disk."""
        self.results = {}
        for path in self.directory.glob("results-*.json"):
            path.unlink(missing_ok=True)

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Exclude other processes, which would repeat the work and disturb the timings, and load what they stored."""
        with ExitStack() as stack:
            with suppress(OSError):  # a read-only cache, or a file system without locks
                self.directory.mkdir(parents=True, exist_ok=True)
                lock_file = stack.enter_context((self.directory / "lock").open("w"))
                fcntl.flock(lock_file, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, lock_file, fcntl.LOCK_UN)  # closing is not enough after a fork
            self.load_results()
            yield


def format_results(results: Mapping[ResultKey, Result]) -> list[dict[str, object]]:
    """Return one JSON object for each result."""
    return [key._asdict() | {name: getattr(result, name) for name in _STORED_FIELDS} for key, result in results.items()]
