"""The hardware and software that results come from."""

import ctypes
import os
import platform
import re
import subprocess
import tomllib
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.result_files import ROOT

PACKAGES = ("fastvar", "torch", "triton", "av", "nvidia-dali-cuda120", "nvidia-dali-cuda130")
BASELINE_PACKAGES = ("torchcodec", "torchvision", "timm", "decord", "opencv-contrib-python-headless")


def describe_environment(packages=PACKAGES):
    """Return the GPU (None without one), CPU, driver and versions of `packages`. It creates no CUDA context."""
    import torch

    versions = {"python": platform.python_version()}
    for package in packages:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    # The metadata of an editable install keeps the version that it was installed at.
    with suppress(FileNotFoundError):
        versions["fastvar"] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    versions["torch"] = torch.__version__
    cpu_name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    environment = {
        "gpu": None,
        "cpu": cpu_name[1] if cpu_name else platform.machine(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "cpu_count": len(os.sched_getaffinity(0)),
        "versions": versions,
    }
    if torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(0)
        versions["cudnn"] = str(torch.backends.cudnn.version())
        environment |= {"gpu": properties.name, "gpu_memory_bytes": properties.total_memory, "driver": None}
        with suppress(OSError):
            driver_version = ctypes.create_string_buffer(80)
            call_nvml("nvmlSystemGetDriverVersion", driver_version, len(driver_version))
            environment["driver"] = driver_version.value.decode()
    return environment


def describe_origin():
    """Return the date and the commit of measurements that start now."""
    return {"date": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"), "commit": _get_commit()}


def _get_commit():
    """Return the checkout's commit, with "-dirty" if tracked files differ from it, or None without git."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def call_nvml(function_name, *arguments):
    library = ctypes.CDLL("libnvidia-ml.so.1")
    if status := library.nvmlInit_v2() or getattr(library, function_name)(*arguments):
        raise OSError(f"{function_name} failed with NVML status {status}")
