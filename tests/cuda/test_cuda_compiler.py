import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastvar.ops.core import cuda_compiler, extension
from fastvar.ops.core.cuda_compiler import CudaCompiler, CudaKernel, parse_kernel
from fastvar.ops.core.nvrtc import load_nvrtc
from fastvar.utils.errors import CudaKernelError

SOURCE = """
#include "common/gpu.cuh"
namespace { template <class T, int N> __global__ void fill(T* x) { x[N] = fastvar::from_float<T>(1); } }
"""
POINTER_LAYOUT = (1 * 1000003 + 8) * 1000003 + 8
KERNELS = [
    CudaKernel("fill/cuda.cu", f"fill<{arguments}>", POINTER_LAYOUT)
    for arguments in ("float, 0", "float, 1", "fastvar::bf16, 0")
]


def create_compiler(source=SOURCE):
    return CudaCompiler(json.loads(extension.load_library().get_sources()) | {"fill/cuda.cu": source}, KERNELS)


@pytest.fixture
def compiled(nvrtc, monkeypatch, tmp_path):
    """The expressions that NVRTC has compiled in this test, which starts with an empty cache."""
    expressions, compile_program = [], nvrtc.compile_program

    def record_call(source, headers, names, *rest):
        expressions.extend(names)
        return compile_program(source, headers, names, *rest)

    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(nvrtc, "compile_program", record_call)
    return expressions


@pytest.mark.parametrize(
    ("tag_name", "expression"),
    [
        ("fastvar::KernelTag<&(anonymous namespace)::work>", "work"),
        ("fastvar::KernelTag<&(a::(anonymous namespace)::work(a::Job<int>))>", "a::work"),
        (
            "fastvar::KernelTag<&(void a::f<a::(anonymous namespace)::B<float>, (a::E)2>(int))>",
            "a::f<a::B<float>, (a::E)2>",
        ),
    ],
)
def test_tag_names_are_parsed(tag_name, expression):
    assert parse_kernel("a/cuda.cu", tag_name, 1).expression == expression


def test_the_disk_cache_is_keyed_by_source_architecture_and_nvrtc_version(compiled, nvrtc, monkeypatch):
    image = create_compiler().get_image(KERNELS[0], 90)
    assert image.code.startswith(b"\x7fELF") and image.symbol.encode() in image.code
    assert create_compiler().get_image(KERNELS[0], 90) == image and len(compiled) == 1
    create_compiler().get_image(KERNELS[0], 80)
    create_compiler(SOURCE + "\n").get_image(KERNELS[0], 90)
    monkeypatch.setattr(nvrtc, "version", "99.0")
    create_compiler().get_image(KERNELS[0], 90)
    assert len(compiled) == 4


def test_a_corrupt_cache_file_is_replaced(compiled, tmp_path):
    create_compiler().get_image(KERNELS[0], 90)
    (path,) = tmp_path.glob("cache/cuda/*/*")
    path.write_bytes(path.read_bytes()[:-100])
    for _ in range(2):
        create_compiler().get_image(KERNELS[0], 90)
    assert len(compiled) == 2


def test_threads_share_one_compilation_when_the_cache_is_not_writable(compiled, tmp_path):
    (tmp_path / "cache").touch()
    compiler = create_compiler()
    with ThreadPoolExecutor(4) as pool:
        images = set(pool.map(lambda _: compiler.get_image(KERNELS[0], 90), range(4)))
    assert len(images) == len(compiled) == 1


def test_a_cache_miss_prefetches_the_kernels_of_the_same_element_type(compiled):
    create_compiler().get_image_with_prefetch(KERNELS[0], 90)
    for thread in threading.enumerate():
        if thread.name == cuda_compiler.THREAD_NAME:
            thread.join()
    assert sorted(compiled) == ["fill<float, 0>", "fill<float, 1>"]


def test_a_parameter_layout_mismatch_is_a_compile_error(compiled):
    with pytest.raises(CudaKernelError, match="lay out the parameters differently"):
        create_compiler(SOURCE.replace("T* x", "T* x, int extra")).get_image(KERNELS[0], 90)


def test_targets_for_gpus_that_nvrtc_does_not_list(compiled, nvrtc, monkeypatch):
    monkeypatch.setattr(nvrtc, "architectures", [75, 80, 86, 90])
    assert [nvrtc.select_target(number) for number in (75, 89, 120)] == ["sm_75", "sm_86", "compute_90"]
    assert b".target sm_90" in create_compiler().get_image(KERNELS[0], 120).code
    with pytest.raises(CudaKernelError, match="sm_75 and newer, and this GPU is sm_70"):
        create_compiler().get_image(KERNELS[0], 70)


def test_select_target_uses_jetson_code_only_on_that_jetson(nvrtc, monkeypatch):
    monkeypatch.setattr(nvrtc, "architectures", [80, 86, 87, 89, 90, 100, 101, 120])  # the newest of NVRTC 12.8
    assert [nvrtc.select_target(number) for number in (87, 101, 103, 121)] == ["sm_87", "sm_101", "sm_100", "sm_120"]


@pytest.mark.parametrize(("version", "message"), [(None, "CUDA build of torch"), ("99.1", r"nvrtc==99\.1\.\*")])
def test_a_missing_nvrtc_is_named(monkeypatch, version, message):
    monkeypatch.setattr(torch.version, "cuda", version)
    with pytest.raises(CudaKernelError, match=message):
        load_nvrtc.__wrapped__()
