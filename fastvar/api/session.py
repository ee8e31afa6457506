"""What the public functions do in place of a command's argument parser and process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastvar.ops.dispatch import are_kernels_enabled, disable_kernels, enable_kernels
from fastvar.utils.errors import UserError


@contextmanager
def isolate_call(kernels: str) -> Iterator[None]:
    """Apply `kernels` as `--kernels` does. On exit, restore that choice, autograd's mode and the CPU's random state."""
    if kernels not in ("fused", "reference"):
        raise UserError(f"kernels must be 'fused' or 'reference', not {kernels!r}")
    was_enabled = are_kernels_enabled()
    try:
        if kernels == "reference":
            disable_kernels()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield
    finally:
        if was_enabled:
            enable_kernels()
