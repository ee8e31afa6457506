"""Random convolution arguments, and the errors of outputs and gradients."""

import torch

from fastvar.ops.core.comparison import compute_relative_error


def make_conv_arguments(shape, out_channels, kernel_size, dtype, device="cpu", seed=0):
    """Return a non-negative channels-last input, and float32 weight and bias that are exact in `dtype`."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator).relu().to(device, dtype).movedim(1, -1).contiguous().movedim(-1, 1)
    weight = torch.randn(out_channels, shape[1], *kernel_size, generator=generator)
    bias = torch.randn(out_channels, generator=generator)
    return x, *(tensor.to(dtype).to(device, torch.float32) for tensor in (weight / weight[0].norm(), bias))


def compute_outputs_and_gradients(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().half().to(y)
    return [y, *torch.autograd.grad(y, leaves, dy)]


def convolve_same_size(x, weight, bias=None):
    return (torch.conv2d if x.dim() == 4 else torch.conv3d)(x, weight, bias, 1, [n // 2 for n in weight.shape[2:]])


def compute_errors(function, *tensors, reference=convolve_same_size):
    """Return the relative error of the output and of each gradient, against `reference` in float64."""
    expected = compute_outputs_and_gradients(reference, *(tensor.cpu().double() for tensor in tensors))
    return [
        compute_relative_error(*pair)
        for pair in zip(compute_outputs_and_gradients(function, *tensors), expected, strict=True)
    ]


def compute_sums_error(sums, y):
    rows = y.detach().double().movedim(1, -1).flatten(0, -2)
    expected = rows.sum(0), rows.square().sum(0)
    return max(compute_relative_error(*pair) for pair in zip(sums.sum(0), expected, strict=True))
