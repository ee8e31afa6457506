"""NVRTC, the CUDA compiler library that torch ships, through ctypes."""

import ctypes
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import torch

from fastvar.utils.errors import CudaKernelError

# Where NVIDIA's wheels for CUDA 13 and CUDA 12, and self-contained torch wheels, keep the library.
WHEEL_DIRECTORIES = ("nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib", "torch/lib")
# Machine code for a Jetson GPU does not run on the later discrete GPUs of its generation.
JETSON_ARCHITECTURES = frozenset({53, 62, 72, 87, 101})


class Nvrtc:
    """One NVRTC library, given by path or soname. Its methods are thread-safe and release the GIL."""

    def __init__(self, path: str | Path) -> None:
        if Path(path).is_absolute():  # NVRTC opens its builtins by soname, and a wheel is not on the search path
            for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(str(path))
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        architectures = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", architectures)
        self.version = f"{major.value}.{minor.value}"
        # Since 12.9 NVRTC initializes the driver to use its cache, which would duplicate the caller's.
        self._options = ["--no-cache"] if (major.value, minor.value) >= (12, 9) else []
        self.architectures: list[int] = sorted(architectures)

    def select_target(self, architecture: int) -> str:
        """Return the target for a GPU (90 for sm_90): machine code if NVRTC knows the GPU's generation, else PTX."""
        excluded = JETSON_ARCHITECTURES - {architecture}
        compatible = [number for number in self.architectures if number <= architecture and number not in excluded]
        if not compatible:
            raise CudaKernelError(
                f"NVRTC {self.version} compiles for sm_{self.architectures[0]} and newer, "
                f"and this GPU is sm_{architecture}. Install a torch build for an older CUDA version."
            )
        return f"{'sm' if compatible[-1] // 10 == architecture // 10 else 'compute'}_{compatible[-1]}"

    def compile_program(
        self, source: str, headers: Mapping[str, str], expressions: Sequence[str], target: str, options: Sequence[str]
    ) -> tuple[bytes, list[str]]:
        """Compile `source`, which may include `headers` (text by path), for `target` (`sm_90` or `compute_90`).

        Returns the cubin or PTX, and the mangled name of each kernel in `expressions`, such as `scale<float>`.
        """
        program = ctypes.c_void_p()
        texts, paths = _create_string_array(list(headers.values())), _create_string_array(list(headers))
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"main.cu", len(headers), texts, paths)
        try:
            for expression in expressions:
                self._call("nvrtcAddNameExpression", program, expression.encode())
            flags = _create_string_array([f"--gpu-architecture={target}", *self._options, *options])
            if self._library.nvrtcCompileProgram(program, len(flags), flags):
                log = self._read_output(program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
                raise CudaKernelError(f"NVRTC {self.version} did not compile {expressions[0]} for {target}:\n{log}")
            code = self._read_output(program, "CUBIN" if target.startswith("sm_") else "PTX")
            return code, [self._get_symbol(program, expression) for expression in expressions]
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CudaKernelError(f"{function} failed: {self._library.nvrtcGetErrorString(status).decode()}")

    def _read_output(self, program: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, output)
        return output.raw

    def _get_symbol(self, program: ctypes.c_void_p, expression: str) -> str:
        symbol = ctypes.c_char_p()
        self._call("nvrtcGetLoweredName", program, expression.encode(), ctypes.byref(symbol))
        return (symbol.value or b"").decode()


def _create_string_array(strings: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(strings))(*(string.encode() for string in strings))


@cache
def load_nvrtc() -> Nvrtc:
    """Return the NVRTC of torch's CUDA major version, so a driver that runs torch also runs its output."""
    if torch.version.cuda is None:
        raise CudaKernelError(f"CUDA kernels need the NVRTC of a CUDA build of torch, not torch {torch.__version__}.")
    major = torch.version.cuda.split(".")[0]
    soname = f"libnvrtc.so.{major}"
    roots = [Path(torch.__file__).parents[1], *map(Path, sys.path)]
    paths = (root / directory.format(major=major) / soname for root in roots for directory in WHEEL_DIRECTORIES)
    try:
        return Nvrtc(next((path.absolute() for path in paths if path.exists()), soname))
    except OSError as error:
        package = "nvidia-cuda-nvrtc-cu12" if major == "12" else "nvidia-cuda-nvrtc"
        raise CudaKernelError(
            f"CUDA kernels need NVRTC, which did not load ({error}). "
            f"Install it with: pip install '{package}=={torch.version.cuda}.*'"
        ) from error
