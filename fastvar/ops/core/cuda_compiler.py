"""Compiles the device code of `csrc` at first use, and caches it on disk by source, architecture and NVRTC version."""

import hashlib
import json
import os
import re
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastvar.ops.core.nvrtc import load_nvrtc
from fastvar.utils.errors import CudaKernelError
from fastvar.utils.files import get_cache_directory, replace_atomically
from fastvar.utils.thread_pool import get_cpu_count

# Constructors that only the host calls have no annotation; NVRTC accepts them as unused device functions.
OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
MAX_THREAD_COUNT = 8
THREAD_NAME = "fastvar-nvrtc"
DIGEST_BYTES = hashlib.sha256().digest_size


class CudaKernel(NamedTuple):
    """One instantiation of a `__global__` function."""

    source: str  # path relative to csrc
    expression: str  # qualified name with template arguments
    layout: int  # the host's value of hash_parameter_layout

    @property
    def element_type(self) -> str | None:
        """`float`, `bf16` or `fp16`, if the kernel is instantiated for one."""
        match = re.search(r"\b(float|bf16|fp16)\b", self.expression)
        return match[0] if match else None


class KernelImage(NamedTuple):
    """A cubin or PTX, and the mangled name of a kernel in it."""

    code: bytes
    symbol: str


def parse_kernel(source: str, tag_name: str, layout: int) -> CudaKernel:
    """Convert the extension's description of a kernel. `tag_name` is like `KernelTag<&(void scale<float>(int))>`."""
    text = re.sub(r"^[^&]*&\(?(void )?", "", tag_name.replace("(anonymous namespace)::", ""))
    depth = 0
    for index, character in enumerate(text):
        if depth == 0 and character in "()>":
            return CudaKernel(source, text[:index].strip(), layout)
        depth += (character == "<") - (character == ">")
    raise CudaKernelError(f"cannot find a kernel name in {tag_name!r}")


class CudaCompiler:
    """Compile `kernels` from `sources`, the text of each file by its path. It is thread-safe.

    Each instantiation of a template is a program of its own, so a run compiles only the element types that it uses.
    """

    def __init__(self, sources: Mapping[str, str], kernels: Iterable[CudaKernel]) -> None:
        self.kernels = sorted(kernels)
        self._sources = sources
        self._source_hash = hashlib.sha256(json.dumps([sources, OPTIONS], sort_keys=True).encode()).hexdigest()[:16]
        self._programs: dict[Path, dict[str, KernelImage]] = {}
        self._locks: dict[Path, threading.Lock] = {}
        self._queue: deque[tuple[CudaKernel, int]] = deque()
        self._thread_slots = threading.Semaphore(max(1, min(MAX_THREAD_COUNT, get_cpu_count() - 1)))

    def get_image(self, kernel: CudaKernel, architecture: int) -> KernelImage:
        """Return `kernel` for a GPU (90 for sm_90), from memory, from the disk cache or from NVRTC."""
        program, path = self._get_program(kernel), self._get_cache_path(kernel, architecture)
        with self._locks.setdefault(path, threading.Lock()):
            if path not in self._programs:
                self._programs[path] = _read_images(path) or self._compile_program(program, architecture, path)
        return self._programs[path][kernel.expression]

    def get_image_with_prefetch(self, kernel: CudaKernel, architecture: int) -> KernelImage:
        """Like `get_image`. On a cache miss, threads compile the other kernels of that source and element type."""
        if not self._is_cached(kernel, architecture):
            related = [other for other in self.select_kernels(kernel.element_type) if other.source == kernel.source]
            self.precompile_kernels([other for other in related if other != kernel], architecture)
        return self.get_image(kernel, architecture)

    def select_kernels(self, element_type: str | None) -> list[CudaKernel]:
        """Return the kernels that are instantiated for `element_type`, and those that have no element type."""
        return [kernel for kernel in self.kernels if kernel.element_type in (element_type, None)]

    def precompile_kernels(self, kernels: Iterable[CudaKernel], architecture: int) -> None:
        """Start compiling `kernels` in threads, and return immediately. An error is raised at the kernel's launch."""
        for kernel in kernels:
            if not self._is_cached(kernel, architecture):
                self._queue.append((kernel, architecture))
                if self._thread_slots.acquire(blocking=False):
                    # Not a daemon: exiting while NVRTC runs would destroy its static objects under it.
                    threading.Thread(target=self._compile_queued_kernels, name=THREAD_NAME, daemon=False).start()

    def _compile_queued_kernels(self) -> None:
        try:
            with suppress(IndexError):  # the queue is empty
                while threading.main_thread().is_alive():
                    with suppress(CudaKernelError):
                        self.get_image(*self._queue.popleft())
        finally:
            self._thread_slots.release()

    def _get_program(self, kernel: CudaKernel) -> list[CudaKernel]:
        """Return the kernels that are compiled with `kernel`. NVRTC emits all non-template kernels of a source."""
        if "<" in kernel.expression:
            return [kernel]
        return [other for other in self.kernels if other.source == kernel.source and "<" not in other.expression]

    def _get_cache_path(self, kernel: CudaKernel, architecture: int) -> Path:
        program_hash = hashlib.sha256(repr(self._get_program(kernel)).encode()).hexdigest()[:16]
        directory = f"{self._source_hash}-sm_{architecture}-nvrtc{load_nvrtc().version}"
        return get_cache_directory() / "cuda" / directory / f"{Path(kernel.source).parent}-{program_hash}"

    def _is_cached(self, kernel: CudaKernel, architecture: int) -> bool:
        path = self._get_cache_path(kernel, architecture)
        return path in self._locks or os.access(path, os.R_OK)

    def _compile_program(self, program: list[CudaKernel], architecture: int, path: Path) -> dict[str, KernelImage]:
        lines = [f'#include "{program[0].source}"', '#include "common/parameter_layout.h"']
        lines += [
            f"static_assert(fastvar::hash_parameter_layout(decltype(&{kernel.expression}){{}}) == {kernel.layout}ul, "
            '"the host and the device lay out the parameters differently");'
            for kernel in program
        ]
        nvrtc, expressions = load_nvrtc(), [kernel.expression for kernel in program]
        target = nvrtc.select_target(architecture)
        code, symbols = nvrtc.compile_program("\n".join(lines), self._sources, expressions, target, OPTIONS)
        images = {name: KernelImage(code, symbol) for name, symbol in zip(expressions, symbols, strict=True)}
        _write_images(path, images)
        return images


def _write_images(path: Path, images: dict[str, KernelImage]) -> None:
    """Write a SHA-256 digest, a JSON line of symbols and the code that `images` share, if the cache is writable."""
    symbols = {expression: image.symbol for expression, image in images.items()}
    payload = json.dumps(symbols).encode() + b"\n" + next(iter(images.values())).code
    with suppress(OSError), replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)


def _read_images(path: Path) -> dict[str, KernelImage] | None:
    """Return what `_write_images` wrote, or None if the file is missing or corrupt."""
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    digest, payload = contents[:DIGEST_BYTES], contents[DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != digest:
        return None
    symbols, _, code = payload.partition(b"\n")
    return {expression: KernelImage(code, symbol) for expression, symbol in json.loads(symbols).items()}
