"""Queries the NVIDIA driver for the frame sizes that NVDEC decodes."""

import ctypes
from functools import cache
from typing import NamedTuple

from fastvar.devices.capture_lock import use_gpu

CODEC_IDS = {"mpeg4": 2, "h264": 4, "hevc": 8, "vp9": 10}  # cudaVideoCodec
_CHROMA_420 = 1  # cudaVideoChromaFormat
_NV12_FORMAT_BIT = 1  # the only output format that DALI reads


class DriverError(Exception):
    """NVDEC is unavailable, or does not decode a codec."""


class DecoderLimits(NamedTuple):
    """The coded frame sizes that NVDEC accepts, in pixels and in macroblocks of 16×16 pixels."""

    min_width: int
    min_height: int
    max_width: int
    max_height: int
    max_macroblocks: int

    def accepts_size(self, width: int, height: int) -> bool:
        """Return whether a coded frame of `width` × `height` pixels is within the limits."""
        return (
            self.min_width <= width <= self.max_width
            and self.min_height <= height <= self.max_height
            and width * height // 256 <= self.max_macroblocks
        )


class _Capabilities(ctypes.Structure):
    """CUVIDDECODECAPS."""

    _fields_ = (
        ("codec", ctypes.c_int),
        ("chroma_format", ctypes.c_int),
        ("bit_depth_minus_8", ctypes.c_uint),
        ("reserved_inputs", ctypes.c_uint * 3),
        ("is_supported", ctypes.c_ubyte),
        ("engine_count", ctypes.c_ubyte),
        ("output_formats", ctypes.c_ushort),
        ("max_width", ctypes.c_uint),
        ("max_height", ctypes.c_uint),
        ("max_macroblocks", ctypes.c_uint),
        ("min_width", ctypes.c_ushort),
        ("min_height", ctypes.c_ushort),
        ("reserved_outputs", ctypes.c_uint * 11),
    )


def query_limits(device_index: int, codec: str, bit_depth: int) -> DecoderLimits:
    """Return the limits for 4:2:0 frames of `codec` on CUDA device `device_index`. Raises DriverError."""
    cuda, cuvid = _load_libraries()
    capabilities = _Capabilities(CODEC_IDS[codec], _CHROMA_420, bit_depth - 8)
    device, context = ctypes.c_int(), ctypes.c_void_p()
    with use_gpu():
        _call_driver(cuda, "cuInit", 0)
        _call_driver(cuda, "cuDeviceGet", ctypes.byref(device), device_index)
        _call_driver(cuda, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)  # torch and DALI keep it too
        _call_driver(cuda, "cuCtxPushCurrent_v2", context)
        try:
            _call_driver(cuvid, "cuvidGetDecoderCaps", ctypes.byref(capabilities))
        finally:
            _call_driver(cuda, "cuCtxPopCurrent_v2", ctypes.byref(context))
    if not (capabilities.is_supported and capabilities.output_formats & _NV12_FORMAT_BIT):
        raise DriverError("this GPU does not decode it")
    return DecoderLimits(*(getattr(capabilities, name) for name in DecoderLimits._fields))


@cache
def find_library_error() -> str | None:
    """Return why the driver's video library does not load, or None if it does."""
    try:
        _load_libraries()
    except DriverError as error:
        return str(error)
    return None


def _load_libraries() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    try:
        return ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvcuvid.so.1")
    except OSError as error:
        raise DriverError(f"{error}. In a container, add `video` to NVIDIA_DRIVER_CAPABILITIES") from error


def _call_driver(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := getattr(library, name)(*arguments):
        raise DriverError(f"{name} returned error {status}")
