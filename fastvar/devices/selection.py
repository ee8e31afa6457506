"""Selects the device and the compute dtype, and configures autocast and malloc."""

import ctypes
from contextlib import suppress

import torch

from fastvar.devices import cpu_features
from fastvar.devices.gpu_support import get_gpu_problem, list_usable_gpus
from fastvar.utils.console import print_notice_once
from fastvar.utils.errors import UserError
from fastvar.utils.ranks import get_local_rank, get_world_size


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Returns `resolve_device(name)`. A GPU's context is created here, so that a busy GPU raises UserError."""
    device = resolve_device(name)
    if device.type == "cuda":
        try:
            torch.cuda.mem_get_info(device)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise UserError(
                f"{device} could not be opened ({reason}). Another process may have filled its memory or hold it in "
                "exclusive mode; see nvidia-smi. Wait for that process, or choose another --device."
            ) from error
    return device


def select_process_device(name: str | None, *, can_share_gpu: bool = False) -> torch.device:
    """Return `select_device(name)`, with the GPU of this process's local rank if there are several processes.

    Args:
        name: The value of `--device`.
        can_share_gpu: Whether processes may use one GPU together, which NCCL does not allow. Local ranks then wrap
            around the GPUs, and an index in `name` takes precedence.
    """
    device = resolve_device(name)
    if device.type != "cuda" or get_world_size() == 1 or (can_share_gpu and ":" in (name or "")):
        return select_device(device)
    return select_device(f"cuda:{get_local_rank() % torch.cuda.device_count() if can_share_gpu else get_local_rank()}")


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """Returns the device for `auto` (or None), `cpu`, `cuda` or `cuda:N`, without creating a CUDA context.

    `auto` is a GPU if torch can use one, else the CPU. A GPU always comes with its index.
    """
    if name in (None, "auto"):
        name = "cuda" if list_usable_gpus() else "cpu"
        if name == "cpu" and get_local_rank() == 0 and (problem := get_gpu_problem()):
            print_notice_once(f"Running on the CPU. {problem}")
    device_type, colon, index_text = str(name).partition(":")
    if device_type not in ("cpu", "cuda") or (colon and not index_text.isdecimal()):
        raise UserError(f"--device must be cpu, cuda or cuda:N, not {str(name)!r}")
    if device_type == "cpu":
        return torch.device("cpu")
    usable_indices, index = list_usable_gpus(), int(index_text) if colon else None
    if index is None and usable_indices:
        index = torch.cuda.current_device() if torch.cuda.current_device() in usable_indices else usable_indices[0]
    if index not in usable_indices:
        problem = get_gpu_problem(index) or f"PyTorch sees {len(usable_indices)} GPUs"
        raise UserError(f"--device {name} is not available: {problem}")
    return torch.device("cuda", index)


def validate_gpu_count(gpu_count: int) -> None:
    """Raises UserError unless torch can use the GPUs with indices 0 to `gpu_count` − 1."""
    usable_indices = list_usable_gpus()
    for index in range(gpu_count):
        if index not in usable_indices:
            if problem := get_gpu_problem(index):
                raise UserError(f"--gpus {gpu_count} is not available: {problem}")
            raise UserError(f"--gpus {gpu_count} is more than the {len(usable_indices)} that PyTorch sees")


def select_dtype(device: torch.device, amp: bool) -> torch.dtype:
    """Returns float32, or with `amp` the 16-bit dtype that `device` has instructions for."""
    if not amp:
        return torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if cpu_features.HAS_AVX512_BF16 or cpu_features.HAS_AMX:
        return torch.bfloat16
    print_notice_once("This processor has no bf16 instructions, so --amp would be slower; using fp32.")
    return torch.float32


def use_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Returns autocast to `dtype`, disabled for float32. It caches no casts, which would outlive a graph capture."""
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed, cache_enabled=False)


def disable_malloc_trimming() -> None:
    """Makes glibc reuse large blocks, where it would unmap each one and fault its pages in again a step later.

    This affects the whole process, so only commands call it.
    """
    trim_threshold, mmap_max = -1, -4
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)
