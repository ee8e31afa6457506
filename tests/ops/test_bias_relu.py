import pytest
import torch

from fastvar.ops.bias_relu import bias_relu, run_kernel, run_reference
from fastvar.ops.dispatch import OPERATIONS, TOLERANCES


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 8, 2, 2), torch.float32),
        ((2, 5, 7, 9), torch.float16),
        ((3, 40, 38, 42), torch.bfloat16),
        ((1, 1032, 2, 6), torch.float32),
    ],
)
def test_kernel_matches_reference_at_irregular_shapes(target, shape, dtype, pool):
    generator = torch.Generator().manual_seed(0)
    x, bias = torch.randn(shape, generator=generator).to(dtype), torch.randn(shape[1], generator=generator)
    assert (
        OPERATIONS["bias_relu"].measure_kernel_error([x.requires_grad_(), bias.requires_grad_(), pool], target)
        < TOLERANCES[dtype]
    )


@pytest.mark.parametrize("pool", [False, True])
def test_gradient_matches_torch_at_ties_and_zeros(target, pool):
    x = torch.randint(-1, 2, (2, 8, 6, 12), generator=torch.Generator().manual_seed(0)).float().to(target)
    x, bias = x[..., ::2].requires_grad_(), torch.zeros(8, device=target)
    actual, expected = (
        torch.autograd.grad(function(x, bias, pool).sum(), x)[0] for function in (run_kernel, run_reference)
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("pool", [False, True])
def test_kernel_propagates_nan_and_infinity(target, pool):
    x, bias = torch.ones(1, 8, 2, 2, device=target), torch.zeros(8, device=target)
    for corner in range(4):
        x[0, corner].view(-1)[corner] = torch.nan
    x[0, 4, 0, 1], x[0, 5, 1, 0] = torch.inf, -torch.inf
    torch.testing.assert_close(run_kernel(x, bias, pool), run_reference(x, bias, pool), equal_nan=True)


def test_pool_saves_one_byte_per_output():
    saved_bytes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved_bytes.append(tensor.nbytes), lambda _: None):
        out = bias_relu(torch.randn(1, 8, 4, 4, requires_grad=True), torch.zeros(8), pool=True)
    assert saved_bytes == [out.numel()]


@pytest.mark.parametrize("pool", [False, True])
def test_operators_pass_opcheck(pool):
    x, bias = torch.randn(2, 4, 2, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    torch.library.opcheck(torch.ops.fastvar.bias_relu, (x, bias, pool))
    out, argmax_indices = torch.ops.fastvar.bias_relu(x.detach(), bias.detach(), pool)
    torch.library.opcheck(torch.ops.fastvar.bias_relu_backward, (out, argmax_indices if pool else out, pool))
