"""The installed versions and devices, and a check of each kernel on them."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from fastvar.data.dali.agreement import find_decoder_errors
from fastvar.devices.gpu_support import get_gpu_problem, list_usable_gpus
from fastvar.ops import autotune
from fastvar.ops.catalog import load_operations
from fastvar.ops.core import extension

PACKAGES = ("fastvar", "torch", "triton", "av", "nvidia-dali-cuda120", "nvidia-dali-cuda130", "timm")


def run_diagnostics(reset: bool = False) -> dict[str, Any]:
    """Return the JSON object of `fastvar check`. `reset` first deletes the autotuner's stored results."""
    gpus = [torch.device("cuda", index) for index in list_usable_gpus()]
    devices = {str(gpu): torch.cuda.get_device_name(gpu) for gpu in gpus}
    devices["cpu"] = f"{platform.machine()}, {extension.get_cpu_target()}, {torch.get_num_threads()} threads"
    for gpu in gpus if reset else ():
        autotune.delete_results(gpu)
    return {
        "versions": _get_versions(),
        "devices": devices,
        "gpu_problem": get_gpu_problem(),
        "operations": [row for device in devices for row in _check_device(torch.device(device))],
        "tuning": [{"device": str(gpu)} | row for gpu in gpus for row in autotune.list_timings(gpu)],
    }


def _get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions


def _check_device(device: torch.device) -> list[dict[str, Any]]:
    def create_row(name: str, path: str, error_message: str | None, is_required: bool = True) -> dict[str, Any]:
        row = {"name": name, "device": str(device), "path": path}
        return row | {"ok": error_message is None, "fault": error_message, "required": is_required}

    operations, is_gpu = load_operations(), device.type == "cuda"
    if is_gpu:
        error_messages = autotune.verify_operations(device)
    else:
        error_messages = {
            name: operation.verify_examples(device)
            for name, operation in operations.items()
            if operation.list_dtypes(device)
        }
    rows = []
    for name, error_message in error_messages.items():
        is_tuned_only = is_gpu and not operations[name].is_default_kernel and error_message is None
        path = operations[name].gpu_path if is_tuned_only else operations[name].get_code_path(device)
        rows.append(create_row(name, path, error_message))
    decoder = "nvdec" if is_gpu else "dali"
    for codec, error_message in find_decoder_errors(device).items():
        # Many GPUs and containers have no NVDEC, and then the CPU decodes.
        rows.append(create_row(f"decode_{codec}", "pyav" if error_message else decoder, error_message, not is_gpu))
    return rows
