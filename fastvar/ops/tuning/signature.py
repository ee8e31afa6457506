"""Describes the arguments of a call, so that another process can recreate them with random values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

BATCH = -1  # the batch size, in a `TensorSpec.shape`


@dataclass(frozen=True)
class Tuning:
    """How to check and time an operation at the shapes that a model gives it.

    Attributes:
        candidates: Kernels by name. If empty, the operation's `kernel` is the only candidate.
        baseline: What runs if no candidate is selected. None means the operation's `reference`.
        min_speedup: Baseline time over candidate time, above which a candidate is selected.
        times_backward: False if the candidates and the baseline share their backward pass.
        cudnn_plan_count: How many of cuDNN's plans are timed for each convolution in the baseline.
        parameter_indices: Positions of the tensor arguments that have no batch axis.
        batch_axis: The batch axis of the other tensor arguments.
        expansion: Upper bound of output elements over input elements, to estimate memory.
        rescale_arguments: Modifies the random arguments in place, if values in (-1, 1) are unsuitable.
    """

    candidates: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    baseline: Callable[..., Any] | None = None
    min_speedup: float = 1.0
    times_backward: bool = True
    cudnn_plan_count: int = 10  # PyTorch's default
    parameter_indices: tuple[int, ...] = ()
    batch_axis: int = 0
    expansion: int = 1
    rescale_arguments: Callable[..., None] | None = None


class TensorSpec(NamedTuple):
    """The shape, dtype and layout of a tensor argument."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    pixel_stride: int = 0  # of a channels-last tensor or a slice of its channels; 0 for a contiguous tensor

    def __repr__(self) -> str:
        shape = ",".join("N" if size == BATCH else str(size) for size in self.shape)
        layout = f"/{self.pixel_stride}" if self.pixel_stride else ""
        return f"{format_dtype(self.dtype)}[{shape}]{layout}{'*' if self.requires_grad else ''}"


class Signature(NamedTuple):
    """A call of `operation`, apart from its batch size. `arguments` holds a `TensorSpec` for each tensor."""

    operation: str
    arguments: tuple[Any, ...]
    grad_enabled: bool
    allow_tf32: bool  # cuDNN's setting, for a float32 input

    @property
    def dtype(self) -> torch.dtype:
        return self.arguments[0].dtype

    def __str__(self) -> str:
        flags = ["no_grad"] * (not self.grad_enabled) + ["tf32"] * self.allow_tf32
        return " ".join([*map(repr, self.arguments), *flags])


def format_dtype(dtype: torch.dtype) -> str:
    """Return the name of `dtype` without the `torch.` prefix."""
    return str(dtype).removeprefix("torch.")


def is_tf32_allowed(dtype: torch.dtype) -> bool:
    """Return whether cuDNN may round the operands of a convolution in `dtype` to TF32."""
    return dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def describe_call(operation: str, tuning: Tuning, arguments: Sequence[Any]) -> tuple[Signature, int]:
    """Return the signature and the batch size of a call. A `TensorSpec` may replace any tensor but the first."""
    grad_enabled, specs = torch.is_grad_enabled(), list(arguments)
    for index, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            shape, pixel_stride = list(argument.shape), 0
            if len(shape) >= 4 and argument.stride(1) == 1:  # the stride of an axis of size 1 is arbitrary
                pixel_stride = max(argument.stride(-1), shape[1]) if shape[-1] > 1 else shape[1]
            if index not in tuning.parameter_indices:
                shape[tuning.batch_axis] = BATCH
            specs[index] = TensorSpec(tuple(shape), argument.dtype, argument.requires_grad, pixel_stride)
    signature = Signature(operation, tuple(specs), grad_enabled, is_tf32_allowed(arguments[0].dtype))
    return signature, arguments[0].shape[tuning.batch_axis]


def count_sample_elements(signature: Signature) -> int:
    """Return the number of input elements for a batch size of 1, without parameters."""
    shapes = [spec.shape for spec in signature.arguments if isinstance(spec, TensorSpec)]
    return sum(-prod(shape) for shape in shapes if BATCH in shape)


def create_arguments(signature: Signature, tuning: Tuning, batch_size: int, device: torch.device) -> list[Any]:
    """Return seeded random arguments for `signature`.

    Values are odd multiples of 1/128 in (-1, 1). They and the sum of any two are exact in every floating-point dtype,
    so a kernel and a float32 reference see the same ties in a max pool.
    """
    generator = torch.Generator(device).manual_seed(0)

    def create_tensor(spec: TensorSpec) -> Tensor:
        shape = [batch_size if size == BATCH else size for size in spec.shape]
        stored_shape = [shape[0], *shape[2:], spec.pixel_stride] if spec.pixel_stride else shape
        values = torch.randint(-64, 64, stored_shape, generator=generator, dtype=spec.dtype, device=device)
        values.add_(0.5).div_(64)
        return values.movedim(-1, 1)[:, : shape[1]].detach() if spec.pixel_stride else values

    arguments = [create_tensor(spec) if isinstance(spec, TensorSpec) else spec for spec in signature.arguments]
    if tuning.rescale_arguments is not None:
        tuning.rescale_arguments(*arguments)
    for argument, spec in zip(arguments, signature.arguments, strict=True):
        if isinstance(spec, TensorSpec):
            argument.requires_grad_(spec.requires_grad and signature.grad_enabled)
    return arguments
