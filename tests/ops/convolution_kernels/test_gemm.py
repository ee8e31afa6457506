from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastvar.ops.convolution_kernels import gemm
from fastvar.ops.core.comparison import compute_relative_error
from tests.ops.convolutions import (
    compute_errors,
    compute_outputs_and_gradients,
    compute_sums_error,
    make_conv_arguments,
)

MAX_ERRORS = {torch.float32: 2e-6, torch.bfloat16: 2.1e-3}  # rounding the result alone costs 1.7e-3 in bfloat16


def get_kernel_and_reference(stride, padding):
    reference = partial(torch.conv2d if len(stride) == 2 else torch.conv3d, stride=stride, padding=padding)
    return lambda x, weight: gemm.GEMM_CONV.kernel(x, weight, None, stride, padding), reference


def compute_max_error(x, weight, stride, padding):
    run_kernel, reference = get_kernel_and_reference(stride, padding)
    if x.shape[1] % gemm.CHANNEL_MULTIPLE == 0:
        return max(compute_errors(run_kernel, x, weight, reference=reference))
    return max(compute_errors(partial(run_kernel, x), weight, reference=partial(reference, x.double())))


@pytest.mark.parametrize("dtype", MAX_ERRORS)
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "stride"),
    [
        ((1, 16, 1, 1), 16, (1, 1), (1, 1)),
        ((3, 240, 11, 9), 176, (1, 1), (1, 1)),  # several blocks, chunks and panels, the last of each partial
        ((3, 32, 9, 10), 48, (1, 1), (2, 2)),  # pixels that get no gradient
        ((5, 48, 15, 14), 96, (3, 3), (2, 2)),
        ((2, 3, 30, 27), 64, (7, 7), (2, 2)),  # an odd depth
        ((2, 10, 8, 5), 32, (7, 7), (2, 2)),
        ((2, 32, 5, 7, 6), 80, (3, 3, 3), (2, 2, 2)),
        ((2, 16, 2, 3, 1), 16, (3, 3, 3), (1, 1, 1)),
    ],
)
def test_output_and_gradients_match_float64(shape, outputs, kernel, stride, dtype, cpu_target):
    x, weight, _ = make_conv_arguments(shape, outputs, kernel, dtype)
    assert compute_max_error(x, weight, stride, [size // 2 for size in kernel]) < MAX_ERRORS[dtype]


AXIS = st.tuples(st.integers(0, 8), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2))


@settings(max_examples=100)
@given(st.lists(AXIS, min_size=2, max_size=3), st.sampled_from([1, 5, 16, 48]), st.sampled_from(list(MAX_ERRORS)))
def test_output_and_sums_match_float64_at_any_geometry(axes, channels, dtype):
    extra_sizes, kernel, stride, padding = zip(*axes, strict=True)
    sizes = [
        max(1, taps - 2 * pad) + extra_size for extra_size, taps, pad in zip(extra_sizes, kernel, padding, strict=True)
    ]
    x, weight, bias = make_conv_arguments((2, channels, *sizes), 32, kernel, dtype)
    assert compute_max_error(x, weight, stride, padding) < 1.5 * MAX_ERRORS[dtype]
    sums = gemm.GEMM_CONV.convolve(x, weight, bias, stride, padding, True)[1]
    assert (
        compute_sums_error(
            sums, get_kernel_and_reference(stride, padding)[1](x.double(), weight.double(), bias.double())
        )
        < 1e-5
    )


@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("shape", [(2, 96, 8, 8), (9, 32, 40, 40), (4, 512, 24, 24)])
def test_multithreaded_results_are_reproducible(shape, count, set_thread_count):
    run = partial(
        compute_outputs_and_gradients,
        get_kernel_and_reference((2, 2), (1, 1))[0],
        *make_conv_arguments(shape, 144, (3, 3), torch.bfloat16)[:2],
    )
    set_thread_count(1)
    single_threaded = run()
    set_thread_count(count)
    multithreaded = run()
    assert torch.equal(multithreaded[0], single_threaded[0]) and torch.equal(multithreaded[1], single_threaded[1])
    assert compute_relative_error(multithreaded[2], single_threaded[2]) < 1e-5 and torch.equal(
        run()[2], multithreaded[2]
    )


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "view", [lambda x: x[:, 3:35], lambda x: x[:, :32].contiguous(), lambda x: x[::2, 32:, 1:, ::2].transpose(2, 3)]
)
def test_kernel_accepts_any_strides(view, size):
    x = view(make_conv_arguments((3, 64, 9, 10), 1, (1, 1), torch.float32)[0])
    assert compute_max_error(x, torch.randn(32, 64, size, size)[:, ::2], (1, 1), (1, 1)) < MAX_ERRORS[torch.float32]


@pytest.mark.parametrize("dtype", MAX_ERRORS)
def test_nan_propagates_only_within_receptive_field(dtype, cpu_target):
    x, weight, _ = make_conv_arguments((2, 3, 12, 12), 16, (3, 3), dtype)
    x[1, 0, 5, 7] = torch.nan
    run_kernel, reference = get_kernel_and_reference((2, 2), (1, 1))
    assert torch.equal(run_kernel(x, weight).isnan(), reference(x.double(), weight.double()).isnan())


def test_kernel_rejects_weight_larger_than_padded_input():
    with pytest.raises(RuntimeError, match="do not match"):
        get_kernel_and_reference((1, 1), (0, 0))[0](torch.ones(1, 16, 2, 8), torch.ones(16, 16, 3, 3))
