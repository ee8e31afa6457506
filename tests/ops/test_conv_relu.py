import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastvar.ops.conv_relu import ConvReLU, run_kernel, run_reference
from fastvar.ops.convolution_kernels import conv_relu_triton as kernels
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.core.tilings import CONV_RELU_TILINGS


@pytest.mark.parametrize(("kernel_size", "pool"), [(3, False), (3, True), (1, False)])
def test_layer_matches_convolution_relu_and_pool(kernel_size, pool):
    layer, x = ConvReLU(3, 12, kernel_size, pool), torch.randn(2, 3, 6, 7)
    expected = F.conv2d(x, layer.weight, layer.bias, padding=kernel_size // 2).relu()
    assert compute_relative_error(layer(x), F.max_pool2d(expected, 2) if pool else expected) < 1e-5


def check_kernels(device, dtype, candidate):
    generator = torch.Generator().manual_seed(0)
    for count, height, width, outputs in [(1, 1, 1, 8), (2, 5, 1, 24), (3, 9, 21, 64)]:
        images = torch.randint(-3, 4, (count, 3, height, 2 * width), generator=generator).to(device, dtype)[..., ::2]
        weight = torch.randint(-3, 4, (outputs, 3, 3, 3), generator=generator).to(device, torch.float32)
        leaves = [weight.requires_grad_(), (torch.arange(outputs, device=device) % 7 - 3.5).requires_grad_()]
        actual, expected = run_kernel(images, *leaves, candidate), run_reference(images.double(), *leaves)
        assert torch.equal(actual.double(), expected)
        output_gradient = torch.randint(-3, 4, actual.shape, generator=generator)
        assert all(
            map(torch.equal, *(torch.autograd.grad(out, leaves, output_gradient.to(out)) for out in (actual, expected)))
        )
    pixels, taps = images.movedim(1, -1), torch.randn(8, 28, device=device)
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(
        torch.ops.fastvar.rgb_conv_relu, (pixels, taps.requires_grad_(), candidate), test_utils=checks
    )


def test_kernels_match_reference_in_interpreter():
    """Runs in a subprocess, since Triton selects the interpreter on import. Each of 2 programs gets several tiles."""
    script = (
        "from tests.ops.test_conv_relu import CONV_RELU_TILINGS, check_kernels, torch\n"
        "torch._C._set_deterministic_algorithms(True)\n"
        "for name, tilings in list(CONV_RELU_TILINGS.items()):\n"
        "    CONV_RELU_TILINGS[name] = [tiling._replace(program_count=2) for tiling in tilings]\n"
        "    check_kernels('cpu', torch.float16, name)"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("candidate", CONV_RELU_TILINGS)
def test_kernels_match_reference_on_gpu(candidate, dtype):
    check_kernels("cuda", dtype, candidate)


@pytest.mark.parametrize("architecture", [80, 90, 120])
@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        pytest.param(name, tiling, marks=[pytest.mark.slow] * (index > 0))
        for index, tilings in enumerate(CONV_RELU_TILINGS.values())
        for name, tiling in zip(("forward_kernel", "backward_kernel"), tilings, strict=True)
    ],
)
def test_kernels_compile_to_matrix_instructions_without_spills(name, tiling, architecture, tmp_path):
    kernel, constants = getattr(kernels, name), kernels.get_constants(tiling, 64)
    types = dict.fromkeys(["images", "out", "gradient"], "*bf16") | dict.fromkeys(["taps", "partial_sums"], "*fp32")
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(signature) if name in types}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": tiling.warp_count})
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"], text=True
    )
    assert "mma" in compiled.asm["ptx"] and "STACK:0 " in usage and compiled.metadata.shared <= 99 * 1024


def test_cuda_branch_traces_with_fake_tensors():
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        out = ConvReLU(3, 64)(torch.empty(2, 3, 8, 8, dtype=torch.float16))
    assert (out.shape, out.dtype) == ((2, 64, 8, 8), torch.float16)
    assert out.is_contiguous(memory_format=torch.channels_last)
