import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastvar
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.dispatch import TOLERANCES, set_kernels
from fastvar.ops.md3d import MD3D, MD3DCNN
from fastvar.utils.errors import UserError


def make_arguments(shape, dtype=torch.float32, taps=27, appended=0):
    generator = torch.Generator().manual_seed(0)
    batch_size, channels, frame_count, height, width = shape
    x = torch.randn(shape, generator=generator).to(dtype).requires_grad_()
    weight = torch.randn(taps, channels, generator=generator).requires_grad_()
    appended_features = (
        torch.randn(batch_size, appended, frame_count - 1, height, width, generator=generator)
        .to(dtype)
        .requires_grad_()
    )
    return x, weight, appended_features if appended else None


@pytest.mark.parametrize("kernels", ["fused", "reference"])
def test_initial_filters_compute_frame_difference_and_prewitt_gradients(kernels):
    t, i, j = torch.meshgrid(torch.arange(17.0), torch.arange(5.0), torch.arange(6.0), indexing="ij")
    layer = fastvar.MD3DCNN(2)
    set_kernels(layer, kernels)
    out = layer((t + 10 * j + 100 * i).expand(1, 2, -1, -1, -1))
    assert out.shape == (1, 6, 16, 5, 6)
    assert [out[0, c, :, 1:-1, 1:-1].unique().tolist() for c in range(6)] == [[1], [1], [60], [60], [600], [600]]


def test_time_is_padded_in_front_only():
    layer = MD3DCNN(1, spatial=False)
    layer.weight.data = torch.tensor([[100.0], [10.0], [1.0]])
    assert layer(torch.tensor([1.0, 2, 3, 4]).view(1, 1, 4, 1, 1)).flatten().tolist() == [12, 123, 234]


@pytest.mark.parametrize(
    ("shape", "dtype", "taps", "appended"),
    [
        ((1, 8, 2, 1, 1), torch.float32, 27, 0),
        ((2, 5, 3, 3, 9), torch.float32, 27, 3),
        ((1, 136, 3, 5, 2), torch.bfloat16, 27, 16),
        ((3, 16, 10, 6, 17), torch.float16, 27, 5),
        ((2, 11, 2, 9, 4), torch.bfloat16, 3, 0),
    ],
)
def test_kernel_matches_reference_at_irregular_shapes(target, shape, dtype, taps, appended):
    assert MD3D.measure_kernel_error(make_arguments(shape, dtype, taps, appended), target) < TOLERANCES[dtype]


@settings(max_examples=20)
@given(st.tuples(*(st.integers(low, high) for low, high in [(1, 2), (1, 40), (2, 6), (1, 9), (1, 9)])))
def test_kernel_matches_reference_at_any_shape(shape):
    assert MD3D.measure_kernel_error(make_arguments(shape)) < 1e-4


def test_kernel_accepts_any_strides_and_alignment(target):
    memory = torch.randn(1 + 2 * 3 * 4 * 6 * 8, device=target)
    unaligned = memory[1:].view(2, 3, 4, 6, 8).movedim(-1, 1)
    weight = torch.randn(27, 8, device=target)
    for x in (unaligned, unaligned[..., ::2], unaligned.transpose(3, 4), unaligned[:1].expand(2, -1, -1, -1, -1)):
        x = x.detach().requires_grad_()
        results = [function(x, weight) for function in (MD3D.kernel, MD3D.reference)]
        gradients = [torch.autograd.grad(result.sum(), x)[0] for result in results]
        assert (
            max(compute_relative_error(*results), compute_relative_error(*gradients)) < 2e-3
        )  # cuDNN's reference may use TF32


def test_gradients_do_not_depend_on_thread_count(target):
    x, weight = (tensor.detach().to(target).requires_grad_() for tensor in make_arguments((2, 16, 3, 9, 9))[:2])
    thread_count, runs = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        runs.append(torch.autograd.grad(MD3D.kernel(x, weight).square().sum(), [x, weight]))
    torch.set_num_threads(thread_count)
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("appended", [0, 8])
def test_operators_pass_opcheck(appended):
    x, weight, appended_features = make_arguments((1, 8, 3, 2, 3), appended=appended)
    x, appended_features = (
        v if v is None else v.detach().movedim(1, -1).requires_grad_() for v in (x, appended_features)
    )
    torch.library.opcheck(torch.ops.fastvar.md3d, (x, weight, appended_features))
    torch.library.opcheck(torch.ops.fastvar.md3d_backward, (torch.randn(1, 2, 2, 3, 24), x.detach(), weight.detach()))


def test_output_follows_autocast_dtype():
    layer = MD3DCNN(8)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(torch.randn(1, 8, 3, 4, 4))
    out.sum().backward()
    assert (out.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("shape", [(1, 4, 3, 2, 2), (1, 8, 1, 2, 2), (8, 3, 2, 2)])
def test_layer_rejects_invalid_input_shape(shape):
    with pytest.raises(UserError, match=r"\[B,8,T,H,W\]"):
        MD3DCNN(8)(torch.zeros(shape))


def test_layer_rejects_mismatched_appended_shape():
    with pytest.raises(UserError, match="append"):
        MD3DCNN(8)(torch.zeros(2, 8, 3, 2, 2), torch.zeros(1, 8, 2, 2, 2))


@pytest.mark.gpu
def test_kernel_supports_over_two_billion_elements():
    x = torch.randn(56, 17, 112, 112, 64, device="cuda", dtype=torch.bfloat16).movedim(-1, 1).requires_grad_()
    layer, last = MD3DCNN(64).cuda(), x[-1:].detach().requires_grad_()
    out, expected = layer(x), layer(last)
    assert out.numel() > 2**31 and torch.equal(out[-1:], expected)
    assert torch.equal(torch.autograd.grad(out, x, out)[0][-1:], torch.autograd.grad(expected, last, expected)[0])
