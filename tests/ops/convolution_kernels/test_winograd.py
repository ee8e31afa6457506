import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastvar.ops.convolution_kernels.winograd import WINOGRAD
from fastvar.ops.core.comparison import compute_relative_error
from tests.ops.convolutions import (
    compute_errors,
    compute_outputs_and_gradients,
    compute_sums_error,
    convolve_same_size,
    make_conv_arguments,
)

# Rounding the result alone costs 1.7e-3 in bfloat16 and 2.1e-4 in float16.
MAX_ERRORS = {torch.float32: 5e-6, torch.float16: 3e-4, torch.bfloat16: 2.3e-3}


def convolve_with_sums(x, weight, bias=None, with_sums=True):
    padding = [size // 2 for size in weight.shape[2:]]
    return WINOGRAD.convolve(x, weight, bias, [1] * len(padding), padding, with_sums)


def convolve(x, weight, bias=None):
    return convolve_with_sums(x, weight, bias, False)[0]


@pytest.mark.parametrize("dtype", MAX_ERRORS)
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel"),
    [
        ((1, 32, 1, 1), 32, (3, 3)),
        ((3, 160, 7, 5), 288, (3, 3)),  # several blocks of channels, the last one partial
        ((5, 32, 29, 26), 64, (3, 3)),  # several blocks of tiles, the last one partial
        ((2, 64, 3, 6, 9), 32, (3, 3, 3)),
        ((3, 32, 5, 14, 13), 32, (3, 3, 3)),
        ((2, 32, 3, 5, 5), 32, (1, 3, 3)),
    ],
)
def test_output_and_gradients_match_float64(shape, outputs, kernel, dtype, cpu_target):
    *tensors, bias = compute_errors(convolve, *make_conv_arguments(shape, outputs, kernel, dtype))
    assert max(tensors) < MAX_ERRORS[dtype] and bias < 2 * MAX_ERRORS[dtype]


@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 9), min_size=3, max_size=4), st.sampled_from([32, 96]), st.sampled_from(list(MAX_ERRORS))
)
def test_output_and_sums_match_reference_at_any_size(sizes, channels, dtype):
    x, weight, bias = make_conv_arguments((sizes[0], channels, *sizes[1:]), 32, [3] * (len(sizes) - 1), dtype)
    assert max(compute_errors(convolve, x, weight)) < 1.3 * MAX_ERRORS[dtype]
    assert (
        compute_sums_error(convolve_with_sums(x, weight, bias)[1], convolve_same_size(x.float(), weight, bias))
        < MAX_ERRORS[dtype]
    )


@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("shape", [(2, 96, 2, 8, 8), (3, 64, 8, 20, 20)])
def test_multithreaded_results_are_reproducible(shape, count, set_thread_count):
    tensors = make_conv_arguments(shape, 64, (3, 3, 3), torch.bfloat16)
    set_thread_count(1)
    single_threaded = compute_outputs_and_gradients(convolve, *tensors)
    set_thread_count(count)
    multithreaded = compute_outputs_and_gradients(convolve, *tensors)
    assert torch.equal(multithreaded[0], single_threaded[0]) and torch.equal(multithreaded[1], single_threaded[1])
    assert compute_relative_error(multithreaded[2], single_threaded[2]) < MAX_ERRORS[torch.bfloat16]
    assert torch.equal(compute_outputs_and_gradients(convolve, *tensors)[2], multithreaded[2])


@pytest.mark.parametrize(
    "view", [lambda x: x[:, 3:35], lambda x: x[:, :32].contiguous(), lambda x: x[::2, 32:, 1:, ::2].transpose(2, 3)]
)
def test_kernel_accepts_any_strides(view):
    x = view(make_conv_arguments((3, 64, 9, 10), 1, (1, 1), torch.float32)[0])
    assert (
        max(compute_errors(convolve, x, torch.randn(32, 64, 3, 3)[:, ::2], torch.randn(64)[::2]))
        < MAX_ERRORS[torch.float32]
    )


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_precision_does_not_depend_on_magnitude(size):
    x, weight, _ = make_conv_arguments((2, 64, 9, 9), 32, (3, 3), torch.bfloat16)
    assert max(compute_errors(convolve, x * size, weight)) < MAX_ERRORS[torch.bfloat16]


def test_large_channel_with_small_weights_preserves_precision():
    x, weight, _ = make_conv_arguments((2, 64, 9, 9), 32, (3, 3), torch.bfloat16)
    x[:, 5] *= 2**14
    weight[:, 5] /= 2**14
    weight[:, 6] = 0
    assert max(compute_errors(convolve, x, weight)) < MAX_ERRORS[torch.bfloat16]


def test_frames_of_different_magnitude_preserve_precision():
    x, weight, _ = make_conv_arguments((2, 64, 9, 9), 32, (3, 3), torch.bfloat16)
    x[0] *= 2**20
    assert (
        compute_relative_error(convolve(x, weight)[1], convolve_same_size(x.double(), weight.double())[1])
        < MAX_ERRORS[torch.bfloat16]
    )


def test_largest_dot_products_do_not_overflow(cpu_target):
    """Equal values make the two vectors of every dot product parallel."""
    x, weight = torch.ones(8, 128, 16, 16, dtype=torch.bfloat16), torch.ones(32, 128, 3, 3, requires_grad=True)
    y = convolve(x, weight)
    (gradient,) = torch.autograd.grad(y, weight, torch.ones_like(y))
    assert compute_relative_error(y, convolve_same_size(x.float(), weight)) < 1e-3
    assert compute_relative_error(gradient[0, 0], 8 * torch.outer(*[torch.tensor([15, 16, 15])] * 2)) < 1e-3


@pytest.mark.parametrize("nonfinite_value", [torch.nan, torch.inf])
def test_kernel_propagates_nonfinite_values(nonfinite_value, cpu_target):
    x, weight, _ = make_conv_arguments((2, 32, 8, 8), 32, (3, 3), torch.bfloat16)
    x[1, 7, 2, 2] = nonfinite_value
    y, _, gradient = compute_outputs_and_gradients(convolve, x, weight)
    assert y[0].isfinite().all() and not y[1, :, 1:4, 1:4].isfinite().any() and not gradient[:, 7].isfinite().any()
    weight[3, 4, 1, 1] = nonfinite_value
    assert not convolve(x, weight)[0, 3].isfinite().any()


def test_zero_operand_produces_zero_output():
    x, weight, _ = make_conv_arguments((2, 32, 8, 8), 32, (3, 3), torch.bfloat16)
    assert not convolve(x * 0, weight).any() and not convolve(x, weight * 0).any()


@pytest.mark.parametrize(("weight", "bias"), [((32, 64, 3, 3), 32), ((32, 32, 3, 3), 8), ((40, 32, 3, 3), 40)])
def test_kernel_rejects_unsupported_weight_shapes(weight, bias):
    with pytest.raises(RuntimeError, match="weights"):
        convolve(torch.ones(1, 32, 8, 8), torch.ones(weight), torch.ones(bias))
