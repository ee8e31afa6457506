"""Runs a model for its shapes alone: fastvar's kernels and convolutions allocate their outputs and compute nothing."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fastvar.ops.core.memory_format import empty_channels_last
from fastvar.ops.tuning.signature import Signature


@dataclass
class RecordedCalls:
    """The calls of a dry run, in order and without duplicates. The dictionaries are ordered sets."""

    operations: dict[tuple[str, torch.dtype], None] = field(default_factory=dict)
    signatures: dict[tuple[Signature, int], None] = field(default_factory=dict)  # with the batch size


class _ThreadState(threading.local):
    calls: RecordedCalls | None = None  # in a dry run


state = _ThreadState()


def is_dry_run() -> bool:
    """Return whether this thread is inside `record_calls`."""
    return not torch.compiler.is_compiling() and state.calls is not None


@contextmanager
def record_calls(device: torch.device) -> Iterator[RecordedCalls]:
    """Make this thread's forward passes dry runs, and yield `state.calls`.

    Other layers run on uninitialized values, so module buffers and the random state of `device` are restored.
    """
    thread, snapshots = threading.get_ident(), {}

    def save_buffers(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread:
            for buffer in module.buffers(recurse=False):
                if id(buffer) not in snapshots:
                    snapshots[id(buffer)] = buffer, buffer.detach().clone()

    state.calls = RecordedCalls()
    try:
        with (
            nn.modules.module.register_module_forward_pre_hook(save_buffers),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, _reject_backward),
        ):
            yield state.calls
    finally:
        state.calls = None
        for buffer, snapshot in snapshots.values():
            buffer.detach().copy_(snapshot)


def _reject_backward(_: None) -> NoReturn:
    raise RuntimeError("run_model must run only the forward pass: a dry run saves no tensors for backward")


class _EmptyOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: Sequence[int], dtype: torch.dtype, x: Tensor, *_: Tensor | None) -> Tensor:
        return empty_channels_last(x, shape, dtype)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        _reject_backward(None)


def allocate_output(shape: Sequence[int], dtype: torch.dtype, *inputs: Tensor | None) -> Tensor:
    """Return an uninitialized channels-last tensor, which requires a gradient if one of `inputs` does."""
    return _EmptyOutput.apply(shape, dtype, *inputs)
