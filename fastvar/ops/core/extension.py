"""Calls into the compiled extension."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch  # before the extension, which then shares torch's OpenMP runtime and thread count

from fastvar.ops.core.cuda_compiler import CudaCompiler, KernelImage, parse_kernel
from fastvar.utils.errors import CudaKernelError, UserError

ELEMENT_TYPES = {torch.float32: "float", torch.bfloat16: "bf16", torch.float16: "fp16"}


@cache
def load_library() -> ModuleType:
    """Return the module `fastvar._C`. Raises UserError if it is missing or was built from older sources."""
    try:
        module = import_module("fastvar._C")
        module.set_cuda_compiler(_compile_cuda_kernel)
    except (ImportError, AttributeError) as error:  # the latter from a build of older sources
        raise UserError(
            f"fastvar's compiled extension did not load ({error}). In a checkout, build it with `pip install -e .`"
        ) from error
    return module


@cache
def get_cpu_target() -> str:
    """Return the name of the widest build of the CPU kernels that this processor can run."""
    return load_library().list_cpu_targets()[-1]


def call(kernel_name: str, *arguments: object) -> int:
    """Run a kernel of `csrc` on the device of its first argument, on torch's current stream, without the GIL.

    Raises CudaKernelError if a CUDA kernel cannot be compiled, loaded or launched.
    """
    first_argument = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
    if not (isinstance(first_argument, torch.Tensor) and first_argument.is_cuda):
        return load_library().call(kernel_name, get_cpu_target(), -1, 0, arguments)
    device_index = first_argument.get_device()
    for argument in arguments:
        for item in argument if isinstance(argument, list) else (argument,):
            if isinstance(item, torch.Tensor) and item.get_device() != device_index:
                raise RuntimeError(f"{kernel_name}: expected every tensor on {first_argument.device}")
    return load_library().call(
        kernel_name, "cuda", device_index, torch._C._cuda_getCurrentRawStream(device_index), arguments
    )


@cache
def get_build_id() -> str:
    """Return a hash of the sources of the C++, CUDA and Triton kernels, as 16 hexadecimal digits."""
    digest = hashlib.sha256(load_library().get_sources().encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@cache
def get_cuda_compiler() -> CudaCompiler:
    """Return the compiler for the sources that the extension was built from."""
    kernels = [parse_kernel(*description) for description in load_library().list_cuda_kernels()]
    return CudaCompiler(json.loads(load_library().get_sources()), kernels)


def precompile_cuda_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Start compiling the CUDA kernels for `dtype` on the GPU `device` in threads, and return immediately."""
    major, minor = torch.cuda.get_device_capability(device)
    compiler = get_cuda_compiler()
    with suppress(CudaKernelError):  # the first launch reports it
        compiler.precompile_kernels(compiler.select_kernels(ELEMENT_TYPES.get(dtype)), 10 * major + minor)


def _compile_cuda_kernel(description: tuple[str, str, int], architecture: int) -> KernelImage:
    return get_cuda_compiler().get_image_with_prefetch(parse_kernel(*description), architecture)
