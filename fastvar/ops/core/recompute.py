"""Activation recomputation: autograd saves a function that recomputes a tensor, instead of the tensor.

A batch norm must save its input. Its output, which the next convolution would also save, takes one cheap pass to
recompute from that input. This nearly halves the activation memory of a training step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor

_is_enabled = ContextVar("recomputation_is_enabled", default=True)


@contextmanager
def set_recomputation(enabled: bool) -> Iterator[None]:
    """Inside, forward passes recompute activations only if `enabled`. The results are the same either way."""
    token = _is_enabled.set(enabled)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def set_recompute_fn(tensor: Tensor, recompute_fn: Callable[[], Tensor]) -> None:
    """Register `recompute_fn`, which returns the values of `tensor`, for `recompute_activations`."""
    if tensor.requires_grad and not torch.compiler.is_compiling():
        tensor._fastvar_recompute_fn = recompute_fn, tensor._version  # type: ignore[attr-defined]


def _pack_tensor(tensor: Tensor) -> Callable[[], Tensor]:
    recompute_fn, version = getattr(tensor, "_fastvar_recompute_fn", (None, None))
    if recompute_fn is not None and version == tensor._version:
        return recompute_fn
    saved, version = tensor.detach(), tensor._version

    def get_saved_tensor() -> Tensor:  # hooks disable autograd's version check
        if saved._version != version:
            raise RuntimeError("a tensor needed for the gradient has been modified by an in-place operation")
        return saved

    return get_saved_tensor


def recompute_activations() -> AbstractContextManager:
    """Return a context in which autograd saves recompute functions. The compiler and user hooks take precedence."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or not _is_enabled.get():
        return nullcontext()
    autograd = torch._C._autograd
    if autograd._top_saved_tensors_default_hooks(False) or not autograd._saved_tensors_hooks_is_enabled():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack_tensor, lambda recompute_fn: recompute_fn())
