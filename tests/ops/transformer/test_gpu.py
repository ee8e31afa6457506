"""The GPU kernels of the transformer layers: interpreted, compiled, traced and, given a GPU, run."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fastvar.devices.cuda_graph import capture_graphs
from fastvar.ops.core.comparison import compute_relative_error, list_outputs
from fastvar.ops.dispatch import HALF_TOLERANCES, set_kernels
from fastvar.ops.transformer import gpu_triton
from fastvar.ops.transformer.gpu import ADD_LAYER_NORM, LINEAR_ACTIVATION, ROTARY
from fastvar.ops.transformer.layers import TransformerBlock, apply_blocks
from tests.ops.triton_compiler import compile_without_spills


def check_kernels(device):
    """Widths that are not powers of two, inputs that are not contiguous, and a mean far larger than the deviation."""
    torch.manual_seed(0)
    for head_count, head_width in [(1, 2), (3, 10), (7, 80)]:
        width = head_count * head_width
        x, update = 100 + torch.randn(3, 2, width).transpose(0, 1), torch.randn(2, 3, width).half()
        cases = [
            (ADD_LAYER_NORM, [x, update, *torch.randn(2, width), 0.1, torch.float16]),
            (ADD_LAYER_NORM, [x, None, *torch.randn(2, width).half(), 1e-6, torch.float32]),
            (ROTARY, [torch.randn(2, 3, 3, head_count, head_width).half(), *torch.randn(2, 3, head_width)]),
            (LINEAR_ACTIVATION, [update, torch.randn(344, width).half(), torch.randn(344), "quick_gelu"]),
        ]
        for operation, arguments in cases:
            assert operation.measure_kernel_error(arguments, device) < 1e-3, (operation.name, width)


def interpret_kernels():
    torch._C._set_deterministic_algorithms(True)  # makes torch.empty fill with NaN
    check_kernels("cpu")


def test_kernels_match_reference_in_interpreter():
    """Runs in a subprocess, since Triton selects the interpreter on import."""
    command = [sys.executable, "-c", "import tests.ops.transformer.test_gpu as m; m.interpret_kernels()"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=Path(__file__).parents[3], check=True)


@pytest.mark.gpu
def test_kernels_match_reference_on_gpu():
    check_kernels("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "activation"), [(torch.float16, "gelu"), (torch.float16, "quick_gelu"), (torch.bfloat16, "gelu_tanh")]
)
def test_blocks_use_kernels_without_tuning_and_replay_in_graph(dtype, activation, monkeypatch):
    launches = Counter()

    def count_launch(kernel, *arguments, launch_kernel=gpu_triton._launch_kernel):
        launches[kernel.__name__] += 1
        launch_kernel(kernel, *arguments)

    monkeypatch.setattr(gpu_triton, "_launch_kernel", count_launch)
    torch.manual_seed(0)
    blocks = torch.nn.ModuleList(TransformerBlock(64, 2, 96, activation) for _ in range(2)).requires_grad_(False)
    x, angles = 0.1 * torch.randn(2, 2, 7, 64), 6 * torch.rand(7, 32)
    expected = apply_blocks(blocks, x[1], (angles.cos(), angles.sin()))
    blocks, tokens, rotary, outputs = blocks.cuda(), x[0].cuda(), (angles.cos().cuda(), angles.sin().cuda()), []

    def run_blocks():
        with torch.autocast("cuda", dtype, cache_enabled=False):
            outputs.append(apply_blocks(blocks, tokens, rotary))

    run_blocks()
    quick_gelu_count = 2 * (activation == "quick_gelu")
    assert launches == Counter(add_layer_norm_kernel=4, rotary_kernel=2, quick_gelu_kernel=quick_gelu_count)
    (graph,) = capture_graphs([run_blocks], tokens.device, "the blocks")
    tokens.copy_(x[1])
    graph.replay()
    assert outputs[-1].dtype == torch.float32
    assert compute_relative_error(outputs[-1].cpu(), expected) < HALF_TOLERANCES[dtype]

    launches.clear()
    set_kernels(blocks, "reference")
    run_blocks()
    assert not launches and compute_relative_error(outputs[-1].cpu(), expected) < HALF_TOLERANCES[dtype]


@pytest.mark.gpu
def test_gradients_on_gpu_match_cpu():
    torch.manual_seed(0)
    block, x, rotary = TransformerBlock(32, 2, 64), torch.randn(2, 5, 32), torch.randn(2, 5, 16)
    expected = torch.autograd.grad(block(x, tuple(rotary)).square().sum(), list(block.parameters()))
    with torch.autocast("cuda", torch.float16):
        loss = block.cuda()(x.cuda(), tuple(rotary.cuda())).square().sum()
    for actual, gradient in zip(torch.autograd.grad(loss, list(block.parameters())), expected, strict=True):
        assert compute_relative_error(actual.cpu(), gradient) < 1e-2


@pytest.mark.parametrize(
    ("operation", "shapes"),
    [(ADD_LAYER_NORM, [(2, 5, 768)] * 2), (ROTARY, [(2, 5, 2, 12, 64)]), (LINEAR_ACTIVATION, [(2, 5, 200)])],
    ids=["add_layer_norm", "rotary", "linear_activation"],
)
def test_kernels_trace_with_fake_tensors(operation, shapes):
    arguments = operation.example(torch.Generator(), torch.float16)
    with FakeTensorMode():
        fakes = [torch.empty(x.shape, dtype=x.dtype, device="cuda") if torch.is_tensor(x) else x for x in arguments]
        outputs = list_outputs(operation.kernel(*fakes))
    assert [(y.shape, y.dtype, y.is_cuda) for y in outputs] == [(shape, torch.float16, True) for shape in shapes]


@pytest.mark.parametrize("architecture", [90, *(pytest.param(number, marks=pytest.mark.slow) for number in (80, 120))])
@pytest.mark.parametrize(
    ("name", "constants"),
    [
        ("add_layer_norm_kernel", {"WIDTH": 1024}),
        ("add_layer_norm_kernel", {"WIDTH": 768, "update": None, "total": None}),
        ("rotary_kernel", {"WIDTH": 1024, "HEAD_WIDTH": 64}),
        ("quick_gelu_kernel", {}),
    ],
)
def test_kernels_compile_to_vector_accesses_without_spills(name, constants, architecture, tmp_path):
    types = dict.fromkeys(["scale", "shift", "total", "cos", "sin"], "*fp32") | {"eps": "fp32"}
    types |= dict.fromkeys(["update", "out", "qkv"], "*fp16") | {"x": "*fp32" if "norm" in name else "*fp16"}
    constants = constants | {"BLOCK_SIZE": gpu_triton.BLOCK_SIZE}
    warp_count = gpu_triton.get_warp_count(gpu_triton.BLOCK_SIZE)
    compiled = compile_without_spills(getattr(gpu_triton, name), types, constants, architecture, tmp_path, warp_count)
    assert "st.global.v" in compiled.asm["ptx"] and "ld.global.b16" not in compiled.asm["ptx"]
