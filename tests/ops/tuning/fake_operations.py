"""Operations that double a tensor, with candidates that are fast, slow, wrong, crash or hang."""

import os
import signal
import time
from functools import partial

import torch

from fastvar.ops.dispatch import OPERATIONS, Operation
from fastvar.ops.tuning.signature import Tuning


def double_after(seconds, x):
    time.sleep(seconds)
    return x + x


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2.1 * gradient


def raise_error(error, x):
    raise error


def read_illegal_address(x):
    return x[torch.full((1,), 1 << 30, device=x.device)]  # a device-side assertion, which poisons the CUDA context


def double_with_passes(pass_count, x):
    for _ in range(pass_count):
        x = x + 0
    return x + x


CANDIDATES = {
    "fast": partial(double_after, 0),
    "slow": partial(double_after, 0.05),
    "wrong": lambda x: 2.1 * x,
    "wrong_gradient": WrongGradient.apply,
    "wrong_when_large": lambda x: (3 if x.shape[1] > 100 else 2) * x,
    "raises": partial(raise_error, RuntimeError("no kernel image")),
    "out_of_memory": partial(raise_error, torch.OutOfMemoryError("CUDA out of memory")),
    "crashes": lambda x: os.kill(os.getpid(), signal.SIGSEGV),
    "hangs": partial(double_after, 600),
    "illegal_address": read_illegal_address,
    "many_passes": partial(double_with_passes, 100),
}


def create_operation(name, candidates, baseline=None):
    """A single candidate is a default kernel, as CUDA kernels are. Several are opt-in, as Triton tilings are."""
    is_default = len(candidates) == 1
    tilings = {} if is_default else {f"triton {candidate}": CANDIDATES[candidate] for candidate in candidates}
    operation = Operation(
        name,
        CANDIDATES[candidates[0]],
        lambda x: 2 * x,
        lambda generator, dtype: [torch.randn(2, 9, generator=generator).to(dtype).requires_grad_()],
        gpu_path="cuda" if is_default else "triton",
        tuning=Tuning(tilings, baseline or partial(double_after, 0.02), min_speedup=1.05),
        module="tests.ops.tuning.fake_catalog",
    )
    return OPERATIONS.pop(operation.name)  # keeps it out of the catalog


FAKE_OPERATIONS = {
    operation.name: operation
    for operation in [
        *(create_operation(name, [name]) for name in CANDIDATES),
        create_operation("mixed", ["wrong", "wrong_gradient", "raises", "crashes", "hangs", "slow", "fast"]),
        create_operation("tilings", ["slow", "fast"]),
        create_operation("gpu_mixed", ["illegal_address", "many_passes", "fast"], partial(double_with_passes, 20)),
    ]
}
