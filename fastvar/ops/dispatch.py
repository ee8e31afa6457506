"""Selects between an operation's kernels and its PyTorch reference.

The CPU follows fixed rules. On a GPU, a kernel runs only after the autotuner has checked it in another process.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fastvar.ops.core import dry_run, extension
from fastvar.ops.core.comparison import measure_error
from fastvar.ops.tuning.selection import get_selector
from fastvar.ops.tuning.signature import Tuning, describe_call
from fastvar.ops.tuning.tasks import BASELINE
from fastvar.utils.errors import UserError

Example = Callable[[torch.Generator, torch.dtype], Sequence[Any]]

# Relative to the norm of the exact result: a few rounding errors of each dtype.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
HALF_TOLERANCES = {dtype: TOLERANCES[dtype] for dtype in (torch.float16, torch.bfloat16)}

OPERATIONS: dict[str, "Operation"] = {}
_kernels_enabled = True


class FusedModule(nn.Module):
    """A layer that uses fastvar's kernels if `fused`, and PyTorch's operators otherwise, with one `state_dict`."""

    fused: bool = True


def set_kernels(model: nn.Module, kernels: str) -> None:
    """Switch every layer of `model` to `kernels`: "fused" for fastvar's kernels, or "reference" for PyTorch's."""
    if kernels not in ("fused", "reference"):
        raise UserError(f"kernels must be 'fused' or 'reference', not {kernels!r}")
    for module in model.modules():
        if isinstance(module, FusedModule):
            module.fused = kernels == "fused"


def disable_kernels() -> None:
    """Make every operation, TV-L1 included, use its PyTorch reference. Spawned processes must call it themselves."""
    global _kernels_enabled
    _kernels_enabled = False


def enable_kernels() -> None:
    """Undo `disable_kernels`."""
    global _kernels_enabled
    _kernels_enabled = True


def are_kernels_enabled() -> bool:
    """Return False after `disable_kernels`."""
    return _kernels_enabled


def _get_device_type(x: Tensor) -> str:
    return "cpu" if x.is_cpu else x.device.type  # `x.device` allocates an object and a string


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the output dtype of a convolution of `x` under the current autocast state."""
    device_type = _get_device_type(x)
    is_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device_type) if is_autocast else x.dtype


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Return whether autograd records an operation on `tensors`."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _has_tensor_cores(device: torch.device) -> bool:
    """Return whether `device` is a fake GPU, or Ampere or later, as Triton's matrix products and bfloat16 require."""
    return device.type == "cuda" and (not torch.cuda.is_available() or torch.cuda.get_device_capability(device)[0] >= 8)


@dataclass(frozen=True)
class Operation:
    """A function with a `kernel` and a PyTorch `reference`, which take the same arguments, a tensor first.

    Attributes:
        example: Returns small CPU arguments for a dtype. Gradients are compared for the tensors that require them.
        tolerances: The largest relative error allowed, for each dtype that the kernel takes.
        gpu_path: "cuda" or "triton". A Triton kernel that has `tuning` is used only at tuned signatures.
        devices: The device types that have a kernel.
        more_examples: Like `example`, for the options and sizes that take other code paths.
        large_examples: Like `more_examples`, but only for the autotuner, since they need a GPU to be quick.
        supports_inputs: Returns whether the kernels take these arguments. Device and dtype are checked separately.
        tuning: How to check and time it at a model's shapes. None if only the examples are checked.
        module: The module that defines it, if that is not in `fastvar.ops`.
    """

    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    example: Example
    tolerances: dict[torch.dtype, float] = field(default_factory=TOLERANCES.copy)
    gpu_path: str = "cuda"
    devices: tuple[str, ...] = ("cpu", "cuda")
    more_examples: tuple[Example, ...] = ()
    large_examples: tuple[Example, ...] = ()
    supports_inputs: Callable[..., bool] | None = None
    tuning: Tuning | None = None
    module: str = ""

    def __post_init__(self) -> None:
        OPERATIONS[self.name] = self

    def __call__(self, *arguments: Any, fused: bool = True) -> Any:
        x = arguments[0]
        if not fused or x.is_cpu or self.tuning is None or torch.compiler.is_compiling():
            return (self.kernel if fused and self.can_use_kernel(*arguments) else self.reference)(*arguments)
        candidate = self.select_candidate(*arguments)
        return (self.reference if candidate is None else self.candidates[candidate])(*arguments)

    @property
    def candidates(self) -> dict[str, Callable[..., Any]]:
        """The kernels for a GPU, by name."""
        return dict(self.tuning.candidates) if self.tuning and self.tuning.candidates else {self.gpu_path: self.kernel}

    @property
    def is_default_kernel(self) -> bool:
        """Whether a call that was not tuned uses `kernel` on a GPU."""
        return self.gpu_path != "triton" or self.tuning is None

    def can_use_kernel(self, *arguments: Any) -> bool:
        """Return whether `kernel` may run on `arguments` without tuning. The first call for a GPU verifies it."""
        x = arguments[0]
        if not self._supports_call(*arguments):
            return False
        return x.is_cpu or (self.is_default_kernel and _is_verified(self.name, x.device.index, x.dtype))

    def select_candidate(self, *arguments: Any) -> str | None:
        """Return the name of the candidate to run on `arguments`, or None for the baseline. It needs `tuning`."""
        assert self.tuning is not None
        x = arguments[0]
        if torch.compiler.is_compiling():
            return self.gpu_path if self.can_use_kernel(*arguments) else None
        if not self._supports_call(*arguments) or (x.is_cuda and not self._supports_architecture(x.device)):
            return None
        signature, batch_size = describe_call(self.name, self.tuning, arguments)
        if (calls := dry_run.state.calls) is not None:
            calls.operations[self.name, x.dtype] = calls.signatures[signature, batch_size] = None
        if calls is not None or (x.is_cuda and not torch.cuda.is_available()):  # nothing is computed
            return next(iter(self.candidates))
        candidate = get_selector(x.device).select_candidate(self, signature, batch_size)
        return None if candidate == BASELINE else candidate

    def _supports_call(self, x: Tensor, *other_arguments: Any) -> bool:
        if not (_kernels_enabled and _get_device_type(x) in self.devices and x.dtype in self.tolerances):
            return False
        return x.numel() > 0 and (self.supports_inputs is None or self.supports_inputs(x, *other_arguments))

    def _supports_architecture(self, gpu: torch.device) -> bool:
        return self.is_default_kernel or _has_tensor_cores(gpu)

    def get_code_path(self, device: torch.device) -> str:
        """Return the name of the code that an untuned call runs on `device`."""
        if not _kernels_enabled or device.type not in self.devices:
            return "reference"
        if device.type == "cpu":
            return extension.get_cpu_target()
        is_usable = self.is_default_kernel and _is_verified(self.name, device.index, next(iter(self.tolerances)))
        return self.gpu_path if is_usable else "reference"

    def list_dtypes(self, device: torch.device) -> list[torch.dtype]:
        """Return the dtypes for which `device` has a kernel."""
        if device.type != "cuda" or _has_tensor_cores(device):
            return list(self.tolerances) if device.type in self.devices else []
        is_supported = device.type in self.devices and self._supports_architecture(device)
        return [dtype for dtype in self.tolerances if is_supported and dtype != torch.bfloat16]

    def compute_expected(self, *arguments: Any) -> Any:
        """Return what the autotuner compares a kernel with."""
        return self.reference(*arguments)

    def describe_excess_error(self, error: float, dtype: torch.dtype) -> str | None:
        """Return a message if the relative `error` is above the tolerance for `dtype`."""
        tolerance = self.tolerances[dtype]
        return f"its error in {dtype} is {error:.1e}, above {tolerance:.1e}" if error > tolerance else None

    def measure_kernel_error(self, arguments: Sequence[Any], device: torch.device | str = "cpu") -> float:
        """Return the largest relative error of the kernel on `device`, against the reference in float64 on the CPU."""
        copies = [
            x.detach().to(device, copy=True).requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
            for x in arguments
        ]
        return measure_error(self.kernel, self.reference, copies, torch.float64, "cpu")

    def verify_examples(self, device: torch.device) -> str | None:
        """Run the kernel on its examples in this process. Return an error message if it fails."""
        for dtype in self.list_dtypes(device):
            for example in (self.example, *self.more_examples):
                try:
                    error = self.measure_kernel_error(example(torch.Generator().manual_seed(0), dtype), device)
                except torch.OutOfMemoryError:
                    raise
                except Exception as exception:
                    return f"{type(exception).__name__}: {exception}"
                if (error_message := self.describe_excess_error(error, dtype)) is not None:
                    return error_message
        return None


def _is_verified(name: str, device_index: int | None, dtype: torch.dtype) -> bool:
    if (calls := dry_run.state.calls) is not None:
        calls.operations[name, dtype] = None
        return OPERATIONS[name].tuning is not None  # those kernels are registered operators, which a dry run skips
    if not torch.cuda.is_available():  # fake tensors are being traced
        return True
    return get_selector(torch.device("cuda" if device_index is None else f"cuda:{device_index}")).is_verified(
        OPERATIONS[name], dtype
    )


# What torch.compiler.assume_constant_result sets; calling it would import the whole compiler.
_is_verified._dynamo_marked_constant = True  # type: ignore[attr-defined]
