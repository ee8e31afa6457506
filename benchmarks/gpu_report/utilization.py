"""GPU utilization as the driver reports it."""

import ctypes
import statistics
import threading
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

from benchmarks.environment import call_nvml

SAMPLE_SECONDS = 0.1


def get_gpu_uuid():
    """Return the NVML UUID of PyTorch's first GPU, or None without one."""
    import torch

    return f"GPU-{torch.cuda.get_device_properties(0).uuid}" if torch.cuda.is_available() else None


class UtilizationSample(NamedTuple):
    time: float  # of time.monotonic
    gpu_busy: float  # the fraction of the time in which a kernel ran
    nvdec_busy: float | None  # None if the driver does not report it


@contextmanager
def sample_utilization(gpu_uuid):
    """Yield a list that receives a `UtilizationSample` every SAMPLE_SECONDS. Without a GPU or NVML, it stays empty."""
    samples, stop = [], threading.Event()

    def sample():
        handle, rates = ctypes.c_void_p(), (ctypes.c_uint * 2)()
        decoder_percent, period = ctypes.c_uint(), ctypes.c_uint()
        with suppress(OSError):
            call_nvml("nvmlDeviceGetHandleByUUID", gpu_uuid.encode(), ctypes.byref(handle))
            while not stop.wait(SAMPLE_SECONDS):
                call_nvml("nvmlDeviceGetUtilizationRates", handle, rates)
                nvdec_busy = None
                with suppress(OSError):
                    call_nvml("nvmlDeviceGetDecoderUtilization", handle, *map(ctypes.byref, (decoder_percent, period)))
                    nvdec_busy = decoder_percent.value / 100
                samples.append(UtilizationSample(time.monotonic(), rates[0] / 100, nvdec_busy))

    if gpu_uuid:
        threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()


def average_utilization(samples):
    """Return the means of `samples` as "nvml_gpu_busy" and "nvml_nvdec_busy". One without any sample is left out."""
    series = {key: [getattr(sample, key) for sample in samples] for key in ("gpu_busy", "nvdec_busy")}
    return {f"nvml_{key}": statistics.mean(values) for key, values in series.items() if values and None not in values}
