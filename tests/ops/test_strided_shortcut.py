import pytest
import torch
import torch.nn.functional as F

from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.strided_shortcut import split_strided_shortcut


@pytest.mark.parametrize(("stride", "fused"), [(1, True), (2, True), (2, False)])
def test_split_matches_strided_shortcut(stride, fused):
    x, main_weight, shortcut_weight = (
        torch.randn(2, 3, 7, 6, requires_grad=True),
        torch.randn(4, 3, 3, 3),
        torch.randn(4, 3, 1, 1),
    )
    full, subsampled = split_strided_shortcut(x, stride, fused)
    actual = F.conv2d(full, main_weight, stride=stride, padding=1) * F.conv2d(subsampled, shortcut_weight)
    expected = F.conv2d(x, main_weight, stride=stride, padding=1) * F.conv2d(x, shortcut_weight, stride=stride)
    assert compute_relative_error(actual, expected) < 1e-5
    assert compute_relative_error(*(torch.autograd.grad(result.sum(), x)[0] for result in (actual, expected))) < 1e-5
