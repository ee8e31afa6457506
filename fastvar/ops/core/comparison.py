"""Compares a kernel's outputs and gradients with those of a reference in higher precision."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_MAX_FLOAT64_ELEMENTS = 1 << 22  # on a GPU, larger float32 tensors are compared in float32, to save memory


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ‖actual − expected‖ / ‖expected‖, or infinity for a NaN or a shape mismatch."""
    if actual.shape != expected.shape:
        return torch.inf
    is_large = expected.is_cuda and expected.dtype == torch.float32 and expected.numel() > _MAX_FLOAT64_ELEMENTS
    target = expected.detach() if is_large else expected.detach().double()
    difference = actual.detach().to(target) - target
    return (difference.norm() / target.norm().clamp_min(1e-30)).nan_to_num(torch.inf, torch.inf).item()


def list_outputs(returned: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Return a function's output tensor or tensors as a list."""
    return [returned] if isinstance(returned, Tensor) else list(returned)


def compute_gradients(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], output_gradients: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """`torch.autograd.grad`, whose validation of `output_gradients` would spend a second importing SymPy."""
    run_backward = torch.autograd.graph._engine_run_backward
    return run_backward(
        tuple(outputs), tuple(output_gradients), False, False, tuple(leaves), False, accumulate_grad=False
    )


def measure_error(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    arguments: Sequence[Any],
    reference_dtype: torch.dtype,
    reference_device: torch.device | str | None = None,
) -> float:
    """Return the largest relative error of the kernel's outputs, gradients and arguments, which it may update.

    `reference` gets contiguous copies of `arguments` in `reference_dtype`, on `reference_device` if that is given.
    Gradients are compared for the arguments that require them.
    """

    def copy_argument(x: Tensor) -> Tensor:
        dtype = reference_dtype if x.is_floating_point() else x.dtype
        copy = x.detach().to(reference_device or x.device, dtype, copy=True, memory_format=torch.contiguous_format)
        return copy.requires_grad_(x.requires_grad)

    reference_arguments = [copy_argument(x) if isinstance(x, Tensor) else x for x in arguments]
    actual, expected = list_outputs(kernel(*arguments)), list_outputs(reference(*reference_arguments))
    if [output.shape for output in actual] != [output.shape for output in expected]:
        return torch.inf
    errors = list(map(compute_relative_error, actual, expected))
    tensors = [pair for pair in zip(arguments, reference_arguments, strict=True) if isinstance(pair[0], Tensor)]
    if leaves := [pair for pair in tensors if pair[0].requires_grad]:
        outputs = [pair for pair in zip(actual, expected, strict=True) if pair[1].requires_grad]
        generator = torch.Generator(outputs[0][1].device).manual_seed(1)
        output_gradients = [_create_output_gradient(*pair, generator) for pair in outputs]
        gradients = [
            compute_gradients(
                [pair[index] for pair in outputs],
                [pair[index] for pair in leaves],
                [gradient.to(pair[index]) for gradient, pair in zip(output_gradients, outputs, strict=True)],
            )
            for index in (0, 1)
        ]
        errors += map(compute_relative_error, *gradients)
    return max(errors + [compute_relative_error(*pair) for pair in tensors if not pair[0].requires_grad])


def _create_output_gradient(actual: Tensor, expected: Tensor, generator: torch.Generator) -> Tensor:
    """Return random values that are exact in every dtype.

    They are zero where rounding has put `actual` and `expected` on different sides of zero, since a ReLU's derivative
    is discontinuous there. A wrong sign that is not due to rounding fails the comparison of the outputs.
    """
    shape, device = expected.shape, expected.device
    values = torch.randint(-64, 65, shape, generator=generator, dtype=actual.dtype, device=device).div_(32)
    return values.mul_((actual.detach() > 0).to(device) == (expected.detach() > 0))
