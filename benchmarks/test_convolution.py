"""One convolution of each kind in the networks, forward and backward, against PyTorch's own."""

import pytest
import torch

from benchmarks.conftest import DTYPE_PARAMETERS
from benchmarks.kernel_cases import tune_layer
from benchmarks.timing import DEVICE, ON_GPU, format_dtype, wrap_in_cuda_graph
from fastvar.devices.selection import use_autocast
from fastvar.ops.convolution import convolve
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.core.memory_format import to_channels_last

VIDEOS = 16 if ON_GPU else 2
# A video's input, output channels, kernel side and stride.
LAYERS = {
    "first 7×7, RGB": ((16, 3, 224, 224), 64, 7, 2),
    "first 7×7, flow": ((3, 10, 224, 224), 64, 7, 2),
    "Inception conv2": ((16, 64, 56, 56), 192, 3, 1),
    "Inception 3a": ((16, 96, 28, 28), 96, 3, 1),
    "Inception 4d": ((16, 192, 14, 14), 192, 3, 1),
    "3D res3": ((1, 128, 16, 28, 28), 128, 3, 1),
    "3D res4": ((1, 256, 8, 14, 14), 256, 3, 1),
    "3D res5": ((1, 512, 4, 7, 7), 512, 3, 1),
    "VGG conv4": ((8, 512, 28, 28), 512, 3, 1),
}
SLOW_LAYERS = ("first 7×7, flow", "Inception conv2", "3D res4", "VGG conv4")


@pytest.mark.parametrize("dtype", DTYPE_PARAMETERS, ids=str)
@pytest.mark.parametrize(
    "layer", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_LAYERS)) for name in LAYERS]
)
def test_convolution(layer, dtype, compare):
    (frames, channels, *sides), outputs, side, stride = LAYERS[layer]
    rank = len(sides)
    x = to_channels_last(torch.randn(VIDEOS * frames, channels, *sides, device=DEVICE, dtype=dtype))
    weight = to_channels_last(torch.randn(outputs, channels, *[side] * rank, device=DEVICE))
    leaves = [weight] if layer.startswith("first") else [weight, x]
    for leaf in leaves:
        leaf.requires_grad_()
    dy = to_channels_last(torch.randn(len(x), outputs, *(n // stride for n in sides), device=DEVICE, dtype=dtype))

    def forward(x, fused=True):
        return convolve(x, weight, None, (stride,) * rank, (side // 2,) * rank, fused)

    def step(fused):
        with use_autocast(DEVICE, dtype):
            y = forward(x, fused)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    tune_layer(forward, x)
    assert max(map(compute_relative_error, step(True), step(False))) < 5e-3
    compare(
        f"Convolution, {layer}, {format_dtype(dtype)}",
        fastvar=wrap_in_cuda_graph(lambda: step(True)),
        tuned={"channels-last": wrap_in_cuda_graph(lambda: step(False))},
        rounds=3,
    )
