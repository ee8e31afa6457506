import copy
from contextlib import suppress
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastvar.devices import cpu_features
from fastvar.ops.batch_norm.layer import BatchNorm
from fastvar.ops.conv_bn_relu import apply_conv_norm
from fastvar.ops.convolution import Conv2d, Conv3d, convolve
from fastvar.ops.convolution_kernels.gemm import GEMM_CONV
from fastvar.ops.convolution_kernels.winograd import WINOGRAD
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.dispatch import TOLERANCES, set_kernels
from tests.ops.convolutions import compute_errors, make_conv_arguments


def compute_max_error(shape, outputs, kernel_size, stride, dtype, fused):
    rank = len(shape) - 2
    geometry = {"stride": (stride,) * rank, "padding": (kernel_size // 2,) * rank}

    def run_convolve(x, weight):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            y = convolve(x, weight, None, fused=fused, **geometry)
        assert y.dtype == dtype and y.movedim(1, -1).is_contiguous()
        return y

    reference = partial(torch.conv2d if rank == 2 else torch.conv3d, **geometry)
    return max(
        compute_errors(
            run_convolve, *make_conv_arguments(shape, outputs, [kernel_size] * rank, dtype)[:2], reference=reference
        )
    )


@settings(max_examples=80)
@given(
    batch=st.integers(1, 5),
    channels=st.sampled_from([3, 8, 32]),
    sizes=st.lists(st.integers(1, 9), min_size=2, max_size=3),
    kernel_size=st.sampled_from([1, 3]),
    stride=st.integers(1, 2),
    dtype=st.sampled_from(list(TOLERANCES)),
    fused=st.booleans(),
)
def test_convolve_matches_float64_on_every_code_path(batch, channels, sizes, kernel_size, stride, dtype, fused):
    assert compute_max_error((batch, channels, *sizes), 32, kernel_size, stride, dtype, fused) < TOLERANCES[dtype]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("shape", "stride"), [((2, 16, 2, 7, 7), 1), ((2, 8, 7, 1), 2), ((2, 40, 3, 1, 7), 2)])
def test_convolve_avoids_onednn_bfloat16_defects(shape, stride, fused):
    assert compute_max_error(shape, 24, 3, stride, torch.bfloat16, fused) < 3e-3


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.weights = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "convolution" in operator.name() or operator.namespace == "fastvar":
            self.weights[operator.name()] = tuple(args[1].shape[2:]) if isinstance(args[1], torch.Tensor) else ()
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("shape", "stride", "kernels", "expected"),
    [
        ((2, 32, 12, 12), 1, "fused", {"fastvar::winograd": (3, 3)}),
        ((2, 32, 4, 7, 7), 1, "fused", {"fastvar::winograd": (3, 3, 3)}),
        ((2, 32, 1, 12, 12), 1, "fused", {"fastvar::winograd": (1, 3, 3)}),
        ((2, 32, 1, 12, 12), 2, "fused", {"fastvar::gemm_conv": (1, 3, 3)}),
        ((1, 32, 2, 4, 4), 1, "fused", {"fastvar::gemm_conv": (3, 3, 3)}),
        ((2, 32, 12, 12), 1, "reference", {"aten::convolution": (3, 3)}),
        ((2, 24, 12, 12), 1, "fused", {"fastvar::gemm_conv": (3, 3)}),
        ((64, 32, 2, 2), 1, "fused", {"fastvar::gemm_conv": (3, 3)}),
    ],
)
def test_layers_select_kernel_by_shape_and_match_pytorch(shape, stride, kernels, expected):
    layer, torch_layer = (
        layer_type(shape[1], 32, 3, stride, 1)
        for layer_type in [(Conv2d, nn.Conv2d), (Conv3d, nn.Conv3d)][len(shape) - 4]
    )
    layer.load_state_dict(torch_layer.state_dict())
    set_kernels(layer, kernels)
    x = torch.randn(shape)
    with OperatorRecorder() as recorder:
        y = layer(x)
    assert recorder.weights == expected and compute_relative_error(y, torch_layer(x)) < 1e-5
    assert layer.weight.movedim(1, -1).is_contiguous()


def test_kernels_decline_bfloat16_on_amx(monkeypatch):
    monkeypatch.setattr(cpu_features, "HAS_AMX", True)
    monkeypatch.setattr(cpu_features, "HAS_AVX512_BF16", True)
    x, arguments = torch.empty(8, 32, 8, 8), (torch.empty(32, 32, 3, 3), None, (1, 1), (1, 1))
    for operation in (WINOGRAD, GEMM_CONV):
        assert operation.can_use_kernel(x, *arguments) and not operation.can_use_kernel(x.bfloat16(), *arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "stride"), [((3, 32, 13, 12), 1), ((3, 32, 13, 12), 2), ((2, 32, 3, 9, 8), 1)])
@pytest.mark.parametrize(("has_residual", "relu"), [(False, True), (True, True), (False, False)])
def test_inference_folds_the_norm_into_the_convolution(shape, stride, dtype, has_residual, relu, cpu_target):
    torch.manual_seed(0)
    layers = nn.ModuleList([(Conv2d, Conv3d)[len(shape) - 4](32, 64, 3, stride, 1), BatchNorm(64)]).eval()
    x = torch.randn(shape).to(dtype)
    residual = torch.randn(layers[0](x.float()).shape).to(dtype) if has_residual else None
    for _ in range(2):  # detects values cached from the first weights
        for tensor in [*layers.parameters(), layers[1].running_mean]:
            tensor.data.normal_()
        layers[1].running_var.data.uniform_(0.5, 2)
        reference_layers = copy.deepcopy(layers).double()
        with torch.no_grad():
            with OperatorRecorder() as recorder:
                y = apply_conv_norm(x, *layers, residual, relu)
            assert (
                compute_relative_error(y, apply_conv_norm(x.double(), *reference_layers, residual, relu))
                < TOLERANCES[dtype]
            )
        assert "fastvar::normalize" not in recorder.weights or not GEMM_CONV.can_use_kernel(x, layers[0].weight)


@pytest.mark.parametrize("name", ["winograd", "gemm_conv"])
@pytest.mark.parametrize("shape", [(2, 32, 5, 6), (1, 32, 3, 5, 6)])
def test_cpu_operators_pass_opcheck(name, shape):
    x, weight, bias = make_conv_arguments(shape, 32, [3] * (len(shape) - 2), torch.float32)
    geometry = [1] * 2 * (len(shape) - 2)

    def check_operator(suffix, *arguments):
        torch.library.opcheck(getattr(torch.ops.fastvar, name + suffix), arguments)

    check_operator("_weight_gradient", x, x, weight, geometry)
    check_operator("_input_gradient", x, weight, geometry, list(shape))
    check_operator("_with_epilogue", x, weight, bias, geometry, bias, x, True)
    check_operator("", *(tensor.requires_grad_() for tensor in (x, weight, bias)), geometry, True)


def test_kernels_decline_weights_on_another_device():
    with OperatorRecorder() as recorder, suppress(RuntimeError):
        Conv2d(32, 32, 3, padding=1).to("meta")(torch.ones(4, 32, 8, 8))
    assert list(recorder.weights) == ["aten::convolution"]


def test_empty_batch_produces_empty_output():
    assert Conv2d(32, 64, 3, padding=1)(torch.empty(0, 32, 8, 8)).shape == (0, 64, 8, 8)


def test_layer_traces_as_one_graph():
    layer, x = Conv2d(32, 32, 3, padding=1), torch.randn(4, 32, 8, 8)
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


@pytest.mark.parametrize("fused", [True, False])
def test_strided_1x1_gradient_matches_float64_with_few_channels(fused):
    generator = torch.Generator().manual_seed(0)
    for batch in (9, 16, 3, 32):
        x = torch.randn(batch, 8, 15, 16, generator=generator)
        weight = torch.randn(16, 8, 1, 1, generator=generator, requires_grad=True)
        results = convolve(x, weight, None, (2, 2), (0, 0), fused), torch.conv2d(x.double(), weight.double(), stride=2)
        assert compute_relative_error(*(torch.autograd.grad(y.square().sum(), weight)[0] for y in results)) < 1e-5
