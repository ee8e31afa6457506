"""Helpers for verifying and timing convolution kernels: example values, and the batch statistics of an output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastvar.ops.batch_norm.kernels import compute_coefficients

MIN_SPEEDUP = 1.05  # over cuDNN
EPSILON = 1e-5


def append_statistics(y: Tensor, sums: Tensor | None) -> list[Tensor]:
    """Return `y` [B,K,...], and its mean and inverse deviation [K] as a batch norm computes them.

    The batch norm kernel reduces `sums` [parts,2,K] if they are given, and otherwise makes a pass over `y`.
    """
    state = torch.ones(4, y.shape[1], device=y.device)
    weights, biases, means, variances = ([row] for row in state)
    counters = [torch.zeros((), dtype=torch.int64, device=y.device)]
    coefficients = compute_coefficients(
        [y.detach()], weights, biases, [], means, variances, counters, sums, True, 0.1, EPSILON
    )
    return [y, coefficients[0], coefficients[1]]


def append_reference_statistics(y: Tensor) -> list[Tensor]:
    """`append_statistics` in plain PyTorch."""
    variance, mean = torch.var_mean(y.detach(), [0, *range(2, y.dim())], correction=0)
    return [y, mean, (variance + EPSILON).rsqrt()]


def create_exact_tensor(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Return random float32 values that every dtype holds exactly, TF32 included."""
    return torch.randint(-64, 65, tuple(shape), generator=generator) / 64
