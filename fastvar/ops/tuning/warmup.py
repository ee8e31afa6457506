"""Starts a GPU kernel's compilation and first-use check early, so that they overlap a command's other start-up work."""

import threading

import torch

from fastvar.ops.core import extension
from fastvar.ops.dispatch import Operation, are_kernels_enabled


def start_compilation(device: torch.device, *dtypes: torch.dtype) -> None:
    """Compile the uncached CUDA kernels for `dtypes` in the background. It does nothing on the CPU."""
    if device.type == "cuda" and are_kernels_enabled():
        for dtype in dict.fromkeys(dtypes):
            extension.precompile_cuda_kernels(device, dtype)


def start_verification(device: torch.device, *operations: Operation) -> None:
    """Run the first-use checks of `operations`, in order, in the background. It does nothing on the CPU."""

    def verify_operations() -> None:
        for operation in operations:
            operation.get_code_path(device)

    if device.type == "cuda" and are_kernels_enabled():
        threading.Thread(target=verify_operations, name="kernel-verification", daemon=True).start()
