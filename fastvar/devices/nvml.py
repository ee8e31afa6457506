"""The GPUs that the NVIDIA driver reports through NVML, whether or not torch can use them."""

import ctypes
from dataclasses import dataclass

NAME_BUFFER_BYTES = 96


@dataclass(frozen=True)
class Gpu:
    """`architecture` is the compute capability as in sm_90, so 90."""

    name: str
    architecture: int


@dataclass(frozen=True)
class Driver:
    """`cuda_version` is the newest (major, minor) CUDA version that the driver supports."""

    cuda_version: tuple[int, int]
    gpus: tuple[Gpu, ...]


def query_driver(library_name: str = "libnvidia-ml.so.1") -> Driver | None:
    """Returns the driver and the GPUs that this process may access, or None if there are none. Creates no context."""
    try:
        nvml = ctypes.CDLL(library_name)
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    try:
        version, count = ctypes.c_int(), ctypes.c_uint()
        if nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(version)) or nvml.nvmlDeviceGetCount_v2(
            ctypes.byref(count)
        ):
            return None
        gpus = tuple(gpu for index in range(count.value) if (gpu := _query_gpu(nvml, index)))
        return Driver((version.value // 1000, version.value % 1000 // 10), gpus) if gpus else None
    finally:
        nvml.nvmlShutdown()


def _query_gpu(nvml: ctypes.CDLL, index: int) -> Gpu | None:
    handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(NAME_BUFFER_BYTES)
    has_failed = (
        nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        or nvml.nvmlDeviceGetName(handle, name, NAME_BUFFER_BYTES)
        or nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
    )
    return None if has_failed else Gpu(name.value.decode(errors="replace"), 10 * major.value + minor.value)
