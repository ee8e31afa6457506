"""The simulated hardware and its injected faults, which reach subprocesses through one environment variable."""

import json
import os
from dataclasses import dataclass

VARIABLE = "FASTVAR_SIMULATOR"


@dataclass
class Settings:
    """The simulator's settings.

    Attributes:
        log_path: Every process appends a line of JSON with its operation counts, and one for each violation.
        library_path: The CUDA sources, built for the emulator.
        architecture: 90 for sm_90.
        driver_version: The newest CUDA version that the driver supports. Below torch's, CUDA does not initialize.
        is_busy: Another process holds the GPU in exclusive mode.
        nvdec_min_side: The smallest frame side in pixels that NVDEC decodes.
        nvdec_reported_min_side: The same, as the driver reports it.
        emulates_tvl1: Otherwise the CPU kernel replaces the CUDA kernel, whose emulation takes a second for each pair.
        runs_autotuner: Otherwise every kernel passes unchecked, and the CUDA kernels beat their baselines.
    """

    log_path: str
    library_path: str
    architecture: int = 90
    driver_version: tuple[int, int] = (99, 0)
    memory_bytes: int = 16 << 30
    is_busy: bool = False
    nvdec_min_side: int = 16
    nvdec_reported_min_side: int = 16
    emulates_tvl1: bool = False
    runs_autotuner: bool = False


def read_settings():
    return Settings(**json.loads(os.environ[VARIABLE]))
