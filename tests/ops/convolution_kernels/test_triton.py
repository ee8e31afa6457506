"""The GPU kernels of convolutions: interpreted, compiled, traced and, given a GPU, run."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fastvar.ops.convolution import convolve_with_sums
from fastvar.ops.convolution_kernels import conv3d_stats, conv3d_stats_triton, conv7x7, conv7x7_triton
from fastvar.ops.core.tilings import FIRST_CONVOLUTION_TILINGS, SAME_SIZE_TILINGS
from fastvar.ops.dispatch import TOLERANCES, Operation
from tests.ops.convolutions import compute_errors, compute_sums_error, make_conv_arguments
from tests.ops.triton_compiler import compile_without_spills

# The third has whole blocks in its first and last frames, which skip taps. The last is a slice of a wider tensor.
SAME_SIZE_CASES = [
    ((1, 16, 1, 1, 1), 16, (3, 3, 3)),
    ((2, 48, 3, 5, 7), 144, (3, 3, 3)),
    ((1, 16, 3, 16, 17), 32, (3, 3, 3)),
    ((3, 32, 9, 6), 48, (3, 3)),
    ((3, 80, 9, 6), 16, (1, 1)),
]
IMAGE_SHAPES = [(1, 3, 2, 2), (2, 3, 18, 34), (2, 10, 12, 6), (1, 20, 4, 10), (1, 1, 8, 8)]


def list_opcheck_tests(device):
    quick_tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
    return quick_tests if device == "cpu" else [*quick_tests, "test_aot_dispatch_dynamic"]


def check_conv3d_stats(device, dtype, max_error, candidate):
    for shape, outputs, kernel in SAME_SIZE_CASES:
        x, weight, bias = make_conv_arguments(shape, outputs, kernel, dtype, device)
        x = torch.cat([x, x * torch.nan], 1)[:, : shape[1]] if len(shape) == 4 else x
        assert (
            max(compute_errors(lambda *tensors: conv3d_stats.convolve(*tensors, candidate)[0], x, weight, bias))
            < max_error
        )
        y, sums = conv3d_stats.convolve(x, weight, None, candidate)
        assert compute_sums_error(sums, y) < max_error
    leaves = [tensor.requires_grad_() for tensor in (x, weight.to(dtype), bias)]
    torch.library.opcheck(
        torch.ops.fastvar.convolve_with_sums, [*leaves, candidate], test_utils=list_opcheck_tests(device)
    )


def check_conv7x7(device, dtype, max_error, candidate):
    for shape in IMAGE_SHAPES:
        images, weight, _ = make_conv_arguments(shape, 64, (7, 7), dtype, device)

        def reference(weight, images=images):
            return torch.conv2d(images.to(weight), weight, None, 2, 3)

        def run_kernel(weight, images=images):
            return conv7x7.convolve(images, weight, candidate)[0]

        assert max(compute_errors(run_kernel, weight, reference=reference)) < max_error
        y, sums = conv7x7.convolve(images, weight, candidate)
        assert compute_sums_error(sums, y) < max_error
    torch.library.opcheck(
        torch.ops.fastvar.first_convolution,
        (images, weight.requires_grad_(), candidate),
        test_utils=list_opcheck_tests(device),
    )


def interpret_kernels(candidate_count):
    """Skips bfloat16, which the interpreter multiplies incorrectly. With 4 programs, each processes several tiles."""
    conv7x7_triton.PROGRAM_COUNT = 4
    torch._C._set_deterministic_algorithms(True)
    for candidate in list(SAME_SIZE_TILINGS)[:candidate_count]:
        check_conv3d_stats("cpu", torch.float32, 1e-5, candidate)
    for candidate in list(FIRST_CONVOLUTION_TILINGS)[:candidate_count]:
        check_conv7x7("cpu", torch.float16, 5e-4, candidate)


@pytest.mark.parametrize("candidate_count", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_kernels_match_reference_in_interpreter(candidate_count):
    """Runs in a subprocess, since Triton selects the interpreter on import."""
    command = [sys.executable, "-c", f"from {__name__} import interpret_kernels; interpret_kernels({candidate_count})"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=Path(__file__).parents[3], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("candidate", SAME_SIZE_TILINGS)
def test_conv3d_stats_matches_reference_on_gpu(candidate, dtype):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_conv3d_stats("cuda", dtype, TOLERANCES[dtype], candidate)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("candidate", FIRST_CONVOLUTION_TILINGS)
def test_conv7x7_matches_reference_on_gpu(candidate, dtype):
    check_conv7x7("cuda", dtype, TOLERANCES[dtype], candidate)


@pytest.mark.parametrize(
    ("shape", "weight", "stride", "result"),
    [
        ((2, 96, 4, 28, 28), (128, 96, 3, 3, 3), 1, (2, 128, 4, 28, 28)),
        ((2, 3, 32, 32), (64, 3, 7, 7), 2, (2, 64, 16, 16)),
    ],
)
def test_cuda_branch_traces_with_fake_tensors(shape, weight, stride, result, monkeypatch):
    monkeypatch.setattr(Operation, "select_candidate", lambda operation, *_: next(iter(operation.candidates)))
    rank = len(shape) - 2
    with FakeTensorMode():
        x, taps = torch.empty(shape, device="cuda", dtype=torch.float16), torch.empty(weight, device="cuda")
        y, sums = convolve_with_sums(x, taps, None, (stride,) * rank, (weight[-1] // 2,) * rank)
    assert (y.shape, y.dtype, y.stride(1), sums.shape[1:]) == (result, torch.float16, 1, (2, result[1]))
    assert y.is_cuda and sums.is_cuda


def list_compile_cases():
    """Yield each kernel with the element types, tilings and constants that the models use."""
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    for (index, tiling), (name, dtype) in product(enumerate(SAME_SIZE_TILINGS.values()), dtypes.items()):
        constants = {"TIME_TAPS": 3, "KERNEL_SIZE": 3, "PRECISION": "tf32", "OUTPUTS": tiling.output_count}
        arguments = conv3d_stats_triton.convolve_kernel, name, conv3d_stats_triton.scale_depth(tiling, dtype), constants
        yield pytest.param(
            *arguments, id=f"stem{index}-{name}", marks=[pytest.mark.slow] * (index > 0 or name != "bf16")
        )
    kernels = conv7x7_triton.forward_kernel, conv7x7_triton.weight_gradient_kernel
    for index, tilings in enumerate(FIRST_CONVOLUTION_TILINGS.values()):
        for (kernel, tiling), (pair, align) in product(zip(kernels, tilings, strict=True), ((6, 2), (20, 4), (40, 8))):
            constants, marks = (
                {"PAIR": pair, "ALIGN": align, "OUTPUTS": 64},
                [pytest.mark.slow] * (index > 0 or pair > 6),
            )
            yield pytest.param(
                kernel, "bf16", tiling, constants, id=f"{kernel.__name__}{index}-{pair // 2}", marks=marks
            )


@pytest.mark.parametrize("architecture", [80, 90, 120])
@pytest.mark.parametrize(("kernel", "element", "tiling", "constants"), list(list_compile_cases()))
def test_kernels_compile_to_tensor_cores_without_spills(kernel, element, tiling, constants, architecture, tmp_path):
    constants = constants | {"PIXELS": tiling.pixel_count, "DEPTH": tiling.depth}
    types = dict.fromkeys(["x", "weight", "y", "images", "taps", "dy"], f"*{element}")
    types |= dict.fromkeys(["bias", "sums", "partial_sums"], "*fp32")
    compiled = compile_without_spills(
        kernel, types, constants, architecture, tmp_path, tiling.warp_count, tiling.stage_count
    )
    assert compiled.metadata.shared <= (227 if architecture == 90 else 99) * 1024
    assert ("wgmma" if architecture == 90 else "mma.sync") in compiled.asm["ptx"] and "cp.async" in compiled.asm["ptx"]
