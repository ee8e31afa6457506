import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fastvar.ops.batch_norm import kernels
from fastvar.ops.batch_norm.layer import BatchNorm, apply_batch_norms
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.core.recompute import recompute_activations
from fastvar.ops.dispatch import TOLERANCES, set_kernels


def make_random_norm(channels):
    norm = BatchNorm(channels)
    with torch.no_grad():
        for tensor in (norm.weight, norm.bias, norm.running_mean):
            tensor.normal_()
        norm.running_var.uniform_(0.5, 2)
    return norm


def assert_matches_float64(apply_norms, norms, inputs, device):
    """Compare the outputs, gradients and statistics of `apply_norms(norms, *inputs)`."""
    results = []
    for is_reference in (False, True):
        copies = copy.deepcopy(torch.nn.ModuleList(norms))
        copies = copies.double() if is_reference else copies.to(device)
        set_kernels(copies, "reference" if is_reference else "fused")
        leaves = [(x.double() if is_reference else x.to(device)).detach().requires_grad_() for x in inputs]
        outputs = apply_norms(copies, *leaves)
        assert is_reference or all("normalize" in str(output.grad_fn) for output in outputs)
        torch.manual_seed(1)
        torch.autograd.backward(outputs, [torch.randn(output.shape).bfloat16().to(output) for output in outputs])
        parameter_gradients = [parameter.grad for parameter in copies.parameters() if parameter.requires_grad]
        results.append([*outputs, *(x.grad for x in leaves), *parameter_gradients, *copies.buffers()])
    for actual, expected in zip(*results, strict=True):
        if expected.double().norm() < 1e-9:  # a bias that batch statistics cancel
            assert not actual.any()
        else:
            assert compute_relative_error(actual, expected) < TOLERANCES[inputs[0].dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("mode", ["training", "evaluation", "frozen"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 8, 17, 23), {}),
        ((2, 136, 3, 5, 3), {"relu": False}),
        ((2, 40, 9, 8), {"pool_padding": 0}),
        ((2, 16, 7, 10), {"pool_padding": 1}),
        ((3, 24, 5, 7), {"residual": True}),
    ],
)
def test_batch_norm_matches_reference(target, dtype, mode, shape, options):
    torch.manual_seed(0)
    norm = make_random_norm(shape[1]).train(mode == "training").requires_grad_(mode != "frozen")
    inputs = [torch.randn(shape).to(dtype), torch.randn(shape[1])]
    if options.get("residual"):
        inputs.append(torch.randn(shape).to(dtype))

    def apply_norms(norms, x, bias, residual=None):
        return [norms[0](x, bias=bias, **options | {"residual": residual})]

    assert_matches_float64(apply_norms, [norm], inputs, target)


@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_apply_batch_norms_normalizes_channel_slices(target, concatenate, training):
    torch.manual_seed(0)
    channel_counts = [8, 40, 16, 24]
    x = torch.randn(2, sum(channel_counts), 13, 11).bfloat16().contiguous(memory_format=torch.channels_last)

    def apply_norms(norms, x, bias):
        return apply_batch_norms(norms, x.split(channel_counts, 1), bias.split(channel_counts), concatenate)

    norms = [make_random_norm(channel_count).train(training) for channel_count in channel_counts]
    assert_matches_float64(apply_norms, norms, [x, torch.randn(sum(channel_counts))], target)


def test_variance_stays_accurate_with_large_mean(target):
    x = torch.randn(4, 8, 16, 16, generator=torch.Generator().manual_seed(0)) + 1000
    assert BatchNorm(8).to(target)(x.to(target), relu=False).std().item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("pool_padding", [None, 0])
def test_batch_norm_propagates_nan(target, pool_padding):
    x = torch.ones(1, 8, 5, 5)
    x[0, 3, 1, 1] = torch.nan
    assert BatchNorm(8).to(target).eval()(x.to(target), pool_padding=pool_padding)[0, 3].isnan().any()


def test_training_accepts_one_value_per_channel():
    norm = BatchNorm(8)
    assert norm(torch.randn(1, 8, 1, 1)).isfinite().all()
    assert torch.equal(norm.running_var, torch.ones(8))


def test_backward_recomputes_output():
    x, weight = torch.randn(2, 8, 5, 5, requires_grad=True), torch.randn(4, 8, 1, 1, requires_grad=True)
    norm = BatchNorm(8)
    (expected,) = torch.autograd.grad(torch.conv2d(norm(x), weight).sum(), weight)
    with recompute_activations():
        activation = norm(x)
        loss = torch.conv2d(activation, weight).sum()
    activation.data.fill_(torch.nan)
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], expected)


def test_recomputation_detects_in_place_modification():
    x = torch.ones(3, requires_grad=True)
    with recompute_activations():
        y = x.exp()
    y += 1
    with pytest.raises(RuntimeError, match="in-place"):
        y.sum().backward()


def test_operators_pass_opcheck():
    x = torch.randn(2, 8, 4, 5)
    weight, bias, offset, mean, variance = ([row.clone()] for row in torch.rand(5, 8))
    arguments = [x], weight, bias, offset, mean, variance, [torch.tensor(0)], None, True, 0.1, 1e-5
    torch.library.opcheck(torch.ops.fastvar.norm_coefficients, arguments)
    coefficients = kernels.compute_coefficients(*arguments)
    leaves = [[group[0].clone().requires_grad_()] for group in ([x], [x], weight, bias, offset)]
    torch.library.opcheck(torch.ops.fastvar.normalize, (*leaves, [], coefficients, True, False, True, 0))


def test_batch_norm_traces_on_fake_gpu():
    with FakeTensorMode():
        out = BatchNorm(8, device="cuda")(torch.empty(2, 8, 9, 9, device="cuda"), pool_padding=0)
    assert (out.device.type, out.shape) == ("cuda", (2, 8, 4, 4))


@pytest.mark.gpu
def test_kernel_supports_over_two_billion_elements():
    x = torch.randn(2700, 112, 112, 64, device="cuda", dtype=torch.bfloat16).permute(0, 3, 1, 2)
    norm = make_random_norm(64).cuda().eval()
    with torch.no_grad():
        for padding in (None, 0):
            assert torch.equal(norm(x, pool_padding=padding)[-2:], norm(x[-2:], pool_padding=padding))
