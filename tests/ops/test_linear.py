import pytest
import torch
import torch.nn.functional as F

from fastvar.ops.convolution_kernels.cpu import GELU, Epilogue
from fastvar.ops.convolution_kernels.gemm import GEMM_CONV
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.dispatch import TOLERANCES, set_kernels
from fastvar.ops.linear import Linear, apply_residual_mlp
from tests.ops.convolutions import compute_errors


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 16, 16), (7, 1040, 80), (300, 48, 32), (5, 40, 24)])
def test_linear_matches_pytorch(rows, inputs, outputs, dtype):
    layer = Linear(inputs, outputs)

    def run_layer(x, weight, bias):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (x,))

    tensors = torch.randn(rows, inputs), layer.weight, layer.bias
    assert max(compute_errors(run_layer, *tensors, reference=F.linear)) < TOLERANCES[dtype]


@pytest.mark.parametrize("shape", [(2, 5, 3, 32), (1, 1, 1, 32), (0, 2, 2, 32), (32,)])
@pytest.mark.parametrize("bias", [True, False])
def test_linear_accepts_any_leading_axes_and_strides(shape, bias):
    torch.manual_seed(0)
    layer, x = Linear(32, 48, bias), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]).requires_grad_()
    results = []
    for layer.fused in (True, False):
        y = layer(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("channels", [16, 24, 112])
def test_residual_mlp_matches_float64(channels, dtype, cpu_target):
    torch.manual_seed(0)
    first, second, gain = Linear(channels, 4 * channels), Linear(4 * channels, channels), 4 * torch.randn(channels)
    x, residual = torch.randn(2, 3, channels, 9, 11).to(dtype)
    with torch.no_grad():
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            actual = apply_residual_mlp(x, first, second, gain, residual)
        hidden = F.gelu(first.double()(x.double().movedim(1, -1)))
        expected = residual + (gain * second.double()(hidden)).movedim(-1, 1)
    assert compute_relative_error(actual, expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("leaf_index", range(7))
def test_residual_mlp_differentiates_any_single_argument(leaf_index):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList([Linear(16, 64), Linear(64, 16)]).requires_grad_(False)
    x, residual, gain = torch.randn(2, 16, 3, 3), torch.randn(2, 16, 3, 3), torch.randn(16)
    leaf, gradients = [x, residual, gain, *layers.parameters()][leaf_index].requires_grad_(), []
    for kernels in ("fused", "reference"):
        set_kernels(layers, kernels)
        gradients += torch.autograd.grad(apply_residual_mlp(x, *layers, gain, residual).square().sum(), leaf)
    assert compute_relative_error(*gradients) < 1e-5


def test_gelu_epilogue_matches_float64_over_full_range(cpu_target):
    extremes = torch.tensor([30, 1e3, 1e10, 1e30] * 2)
    x = torch.cat([torch.linspace(-9, 9, 4080), extremes, -extremes]).view(-1, 16, 1, 1)
    actual = GEMM_CONV.convolve_with_epilogue(
        x, torch.eye(16)[..., None, None], (1, 1), (0, 0), Epilogue(None, None, None, GELU)
    )
    torch.testing.assert_close(actual.double(), F.gelu(x.double()), atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize("fused", [True, False])
def test_half_precision_weight_is_computed_in_the_dtype_of_the_input(fused):
    layer, x = Linear(64, 32).requires_grad_(False), torch.randn(50, 64)
    layer.weight.data, layer.fused = layer.weight.half(), fused
    torch.testing.assert_close(layer(x), x @ layer.weight.float().T + layer.bias)
