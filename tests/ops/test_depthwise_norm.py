import pytest
import torch

from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.depthwise_norm import depthwise_norm, run_reference
from fastvar.ops.dispatch import TOLERANCES


def make_arguments(shape, dtype=torch.float32):
    torch.manual_seed(0)
    channels = shape[1]
    return [torch.randn(shape).to(dtype), torch.randn(channels, 1, 7, 7), *torch.randn(3, channels)]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(1, 16, 1, 1), (3, 32, 2, 8), (2, 96, 11, 17), (1, 16, 7, 3), (2, 768, 6, 9)])
def test_kernel_matches_reference(shape, dtype, cpu_target):
    arguments = make_arguments(shape, dtype)
    actual = depthwise_norm(*arguments)
    assert actual.dtype == dtype
    assert compute_relative_error(actual, run_reference(*(tensor.double() for tensor in arguments))) < TOLERANCES[dtype]


def test_large_bias_preserves_precision():
    x, weight, bias, scale, shift = make_arguments((1, 32, 5, 5))
    arguments = x, weight, bias + 1e3, scale, shift
    assert (
        compute_relative_error(depthwise_norm(*arguments), run_reference(*(tensor.double() for tensor in arguments)))
        < 1e-3
    )


@pytest.mark.parametrize("argument_index", range(5))
def test_each_argument_receives_its_gradient(argument_index):
    arguments = make_arguments((2, 16, 4, 5))
    leaf = arguments[argument_index].requires_grad_()
    actual, expected = (
        torch.autograd.grad(f(*arguments).square().sum(), leaf) for f in (depthwise_norm, run_reference)
    )
    torch.testing.assert_close(actual, expected)
