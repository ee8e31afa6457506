"""Sums the gradients of all processes in one collective."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn


class GradientExchange:
    """One buffer, at a fixed address, for the gradients of `parameters`. All processes start from equal weights."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters
        # Each is aligned to 16 bytes, or the fused optimizer would not use wide loads.
        sizes = [-(-parameter.numel() // 4) * 4 for parameter in parameters]
        self._buffer = parameters[0].new_zeros(sum(sizes))
        self._views = [
            part.as_strided(parameter.shape, parameter.stride())
            for part, parameter in zip(self._buffer.split(sizes), parameters, strict=True)
        ]
        with torch.no_grad():
            torch._foreach_copy_(self._views, list(parameters))
            dist.broadcast(self._buffer, 0)
            torch._foreach_copy_(list(parameters), self._views)

    def pack_gradients(self) -> None:
        """Move each parameter's gradient into the buffer. A missing gradient counts as zero."""
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in self._parameters
        ]
        torch._foreach_copy_(self._views, gradients)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            parameter.grad = view

    def sum_over_processes(self) -> None:
        """Replace the packed gradients by their sums. On a GPU, the host does not wait."""
        dist.all_reduce(self._buffer)
