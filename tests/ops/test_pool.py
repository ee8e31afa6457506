import pytest
import torch

from fastvar.ops import pool
from fastvar.ops.dispatch import TOLERANCES

SHAPES = [(1, 8, 3, 3), (2, 24, 2, 13), (3, 40, 14, 14), (1, 16, 9, 4)]


def make_channel_slice(shape, dtype):
    batch_size, channels, height, width = shape
    backing_tensor = torch.randn(
        batch_size, height, width, channels + 16, generator=torch.Generator().manual_seed(0)
    ).to(dtype)
    return backing_tensor[..., 8:-8].permute(0, 3, 1, 2).requires_grad_()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", SHAPES)
def test_pools_match_reference(target, dtype, shape):
    x = make_channel_slice(shape, dtype)
    assert pool.AVERAGE_POOL.measure_kernel_error([x], target) < TOLERANCES[dtype]
    for stride, padding in ((2, 0), (2, 1), (1, 1)):
        assert pool.MAX_POOL.measure_kernel_error([x, stride, padding], target) < TOLERANCES[dtype]


def test_average_pool_accepts_slices(target):
    backing_tensor = torch.randn(2, 5, 6, 32, device=target).permute(0, 3, 1, 2)
    for part in (backing_tensor[:, 8:24], backing_tensor[:, 3:11], backing_tensor[:, :, 1:, ::2]):
        torch.testing.assert_close(pool.average_pool(part), pool.average_pool_reference(part.contiguous()))


def test_max_pool_resolves_ties_to_first_pixel(target):
    assert pool.MAX_POOL.measure_kernel_error([torch.zeros(1, 8, 6, 6, requires_grad=True), 1, 1], target) < 1e-6


def test_operators_pass_opcheck():
    x = make_channel_slice((2, 8, 5, 6), torch.float32)
    torch.library.opcheck(torch.ops.fastvar.average_pool, (x,))
    torch.library.opcheck(torch.ops.fastvar.max_pool, (x, None, 2, 0))
