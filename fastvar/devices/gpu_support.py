"""Which GPUs the installed torch can use, why it cannot use the others, and which torch build can."""

import os
import re
import warnings
from dataclasses import dataclass

import torch

from fastvar.devices.nvml import Driver, Gpu, query_driver
from fastvar.utils.dependencies import format_pip_command, get_installed_version


@dataclass(frozen=True)
class TorchBuild:
    """A published CUDA build of torch. `last_release` is the last (major, minor) known to have it, if it has ended."""

    name: str
    min_driver: tuple[int, int]  # a CUDA version
    architectures: range
    last_release: tuple[int, int] | None = None


# In order of preference.
TORCH_BUILDS = (
    TorchBuild("cu130", (13, 0), range(75, 130)),
    TorchBuild("cu126", (12, 0), range(50, 100)),
    TorchBuild("cu128", (12, 8), range(100, 130), last_release=(2, 11)),
)


def list_usable_gpus() -> list[int]:
    """Returns the CUDA indices of the GPUs that torch can run code on. Creates no CUDA context."""
    return [index for index, gpu in enumerate(_list_visible_gpus()) if _has_torch_code(gpu.architecture)]


def get_gpu_problem(index: int | None = None) -> str | None:
    """Returns why torch cannot use a GPU that the driver reports, with the fix, or None.

    `index` is the CUDA index of the GPU to explain. Without it, the first GPU that torch cannot use is explained.
    """
    if visible_gpus := _list_visible_gpus():
        candidates = visible_gpus if index is None else visible_gpus[index : index + 1]
        gpu = next((gpu for gpu in candidates if not _has_torch_code(gpu.architecture)), None)
        if gpu is None:
            return None
        return _format_problem(gpu, f"has no code for sm_{gpu.architecture}", _suggest_fix(gpu, query_driver()))
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or (driver := query_driver()) is None:
        return None
    gpu = max(driver.gpus, key=lambda gpu: gpu.architecture)
    if torch.version.cuda is None:
        return _format_problem(gpu, "is built without CUDA", _suggest_fix(gpu, driver))
    if int(torch.version.cuda.split(".")[0]) > driver.cuda_version[0]:
        reason = "needs a driver for CUDA {}, and this one supports {}.{}".format(
            torch.version.cuda, *driver.cuda_version
        )
        return _format_problem(gpu, reason, _suggest_fix(gpu, driver))
    fix = "Check CUDA_VISIBLE_DEVICES, and that libcuda.so.1 matches the driver that nvidia-smi shows."
    return _format_problem(gpu, "could not initialize CUDA", fix)


def _list_visible_gpus() -> list[Gpu]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's warnings about the cases that get_gpu_problem explains
        if not torch.cuda.is_available():
            return []
        properties = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return [Gpu(gpu.name, 10 * gpu.major + gpu.minor) for gpu in properties]


def _has_torch_code(architecture: int) -> bool:
    """Machine code runs on later GPUs of its generation, and PTX on every later GPU."""
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(
        int(number) <= architecture and (kind == "compute" or int(number) // 10 == architecture // 10)
        for kind, number in targets
    )


def _format_problem(gpu: Gpu, reason: str, fix: str) -> str:
    return f"The {gpu.name} cannot be used: torch {torch.__version__} {reason}. {fix}"


def _suggest_fix(gpu: Gpu, driver: Driver | None) -> str:
    builds = [build for build in TORCH_BUILDS if gpu.architecture in build.architectures]
    if not builds:
        return f"No torch build known to fastvar supports sm_{gpu.architecture}."
    for build in builds:
        if driver is None or driver.cuda_version >= build.min_driver:
            return f"To use it, run: {_format_install_command(build)}"
    return "Update the NVIDIA driver to one for CUDA {}.{} or newer.".format(*builds[0].min_driver)


def _format_install_command(build: TorchBuild) -> str:
    """The local version (`+cu126`) makes pip replace another build of the same release."""
    major, minor, patch = map(int, re.findall(r"\d+", torch.__version__)[:3])
    if build.last_release and (major, minor) > build.last_release:
        (major, minor), patch = build.last_release, 0
    requirements = [f"torch=={major}.{minor}.{patch}+{build.name}"]
    if get_installed_version("torchvision"):  # must match torch; 0.26.x goes with 2.11.x
        requirements.append(f"torchvision==0.{minor + 15}.{patch}+{build.name}")
    return format_pip_command(requirements, build.name)
