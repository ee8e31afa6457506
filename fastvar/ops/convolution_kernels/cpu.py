"""The operators of a CPU convolution algorithm. Weights stay in float32 for every dtype of the activations."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastvar.ops.convolution_kernels.tuning import create_exact_tensor
from fastvar.ops.core import extension
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.core.memory_format import empty_channels_last, is_channels_last, to_channels_last
from fastvar.ops.dispatch import Operation

IDENTITY, RELU, GELU = range(3)  # as in csrc/common/convolution.h


class Epilogue(NamedTuple):
    """activation(y·scale + shift + residual), applied as y is written. `scale` and `shift` are float32 [K]."""

    scale: Tensor | None
    shift: Tensor | None
    residual: Tensor | None
    activation: int


class CpuConvolution(Operation):
    """The operation of the kernels in `csrc/NAME`, with the arguments (x, weight, bias, stride, padding).

    The registered operators take a `geometry`: the strides, then the paddings.

    Args:
        name: Of the operation, and the prefix of its kernels and operators.
        supports_weight: Returns whether the kernels can run on a weight at all. The operators raise otherwise.
        example_stride: The stride of the 3×3 convolution that `fastvar check` runs.
        **fields: Other fields of `Operation`.
    """

    def __init__(
        self, name: str, supports_weight: Callable[[Tensor], bool], example_stride: int, **fields: Any
    ) -> None:
        example = partial(_create_example, example_stride)
        super().__init__(name, self._run_kernel, _run_reference, example, devices=("cpu",), **fields)

        def allocate_output(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[int], *_: object) -> Tensor:
            if not supports_weight(weight):
                raise RuntimeError(f"{name} does not support weights of shape {tuple(weight.shape)}")
            return empty_channels_last(x, get_output_shape(x, weight, bias, geometry))

        def allocate_outputs(
            x: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[int], with_sums: bool
        ) -> tuple[Tensor, Tensor]:
            y = allocate_output(x, weight, bias, geometry)
            return y, x.new_empty((int(with_sums), 2, weight.shape[0]), dtype=torch.float32)

        def launch_kernel(
            x: Tensor, weight: Tensor, geometry: list[int], is_backward: bool, *arguments: object
        ) -> None:
            operands = _to_unit_channel_stride(x), to_channels_last(weight), _to_3d_geometry(geometry)
            extension.call(f"{name}_convolve", *operands, is_backward, *arguments)

        @custom_op(f"fastvar::{name}", mutates_args=())
        def convolve(
            x: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[int], with_sums: bool
        ) -> tuple[Tensor, Tensor]:
            y, sums = allocate_outputs(x, weight, bias, geometry, with_sums)
            launch_kernel(
                x, weight, geometry, False, None, _to_contiguous(bias), None, IDENTITY, y, sums if with_sums else None
            )
            return y, sums

        @custom_op(f"fastvar::{name}_with_epilogue", mutates_args=())
        def convolve_with_epilogue(
            x: Tensor,
            weight: Tensor,
            shift: Tensor | None,
            geometry: list[int],
            scale: Tensor | None,
            residual: Tensor | None,
            activation: int,
        ) -> Tensor:
            y = allocate_output(x, weight, shift, geometry)
            if residual is not None:
                if (residual.shape, residual.dtype) != (y.shape, y.dtype):
                    raise RuntimeError(
                        f"residual must be {y.dtype} {list(y.shape)}, not {residual.dtype} {list(residual.shape)}"
                    )
                residual = to_channels_last(residual)
            launch_kernel(
                x, weight, geometry, False, _to_contiguous(scale), _to_contiguous(shift), residual, activation, y, None
            )
            return y

        @custom_op(f"fastvar::{name}_input_gradient", mutates_args=())
        def compute_input_gradient(dy: Tensor, weight: Tensor, geometry: list[int], shape: list[int]) -> Tensor:
            dx = empty_channels_last(dy, shape)
            launch_kernel(dy, weight, geometry, True, None, None, None, IDENTITY, dx, None)
            return dx

        @custom_op(f"fastvar::{name}_weight_gradient", mutates_args=())
        def compute_weight_gradient(x: Tensor, dy: Tensor, weight: Tensor, geometry: list[int]) -> Tensor:
            gradient = _allocate_gradient(weight)
            activations = _to_unit_channel_stride(x), _to_unit_channel_stride(dy)
            extension.call(f"{name}_weight_gradient", *activations, _to_3d_geometry(geometry), gradient)
            return gradient

        def compute_gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
            if dy is None:
                return (None,) * 5
            x, weight = ctx.saved_tensors
            dy, needs_grad = _to_unit_channel_stride(dy), ctx.needs_input_grad
            dweight = compute_weight_gradient(x, dy, weight, ctx.geometry) if needs_grad[1] else None
            del x  # if x was recomputed, dx can reuse its memory
            dx = compute_input_gradient(dy, weight, ctx.geometry, ctx.shape) if needs_grad[0] else None
            dbias = dy.sum((0, *range(2, dy.dim()))).float() if needs_grad[2] else None
            return dx, dweight, dbias, None, None

        convolve.register_fake(allocate_outputs)
        convolve.register_autograd(compute_gradients, setup_context=_setup_context)
        convolve_with_epilogue.register_fake(allocate_output)
        compute_input_gradient.register_fake(lambda dy, weight, geometry, shape: empty_channels_last(dy, shape))
        compute_weight_gradient.register_fake(lambda x, dy, weight, geometry: _allocate_gradient(weight))
        self._convolve, self._convolve_with_epilogue = convolve, convolve_with_epilogue

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        with_sums: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the sums [1,2,K] of it and its squares ([0,2,K] without `with_sums`)."""
        return self._convolve(x, weight.float(), None if bias is None else bias.float(), [*stride, *padding], with_sums)

    def convolve_with_epilogue(
        self, x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], epilogue: Epilogue
    ) -> Tensor:
        """Return the output after `epilogue`, without a gradient."""
        scale, shift, residual, activation = epilogue
        return self._convolve_with_epilogue(x, weight.float(), shift, [*stride, *padding], scale, residual, activation)

    def _run_kernel(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
    ) -> Tensor:
        return self.convolve(x, weight, bias, stride, padding, False)[0]


def _run_reference(x: Tensor, *arguments: Any) -> Tensor:
    return (torch.conv2d if x.dim() == 4 else torch.conv3d)(x, *arguments)


def is_size_preserving(weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> bool:
    """Return whether the stride is 1, and each axis has 1 tap without padding or 3 taps with padding 1."""
    return max(stride) == 1 and max(padding) <= 1 and list(weight.shape[2:]) == [2 * size + 1 for size in padding]


def get_output_shape(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[int]) -> list[int]:
    """Return the output shape for `geometry` (strides, then paddings). Raises RuntimeError if the shapes mismatch."""
    (batch_size, channels, *sizes), (out_channels, in_channels, *taps) = x.shape, weight.shape
    if len(sizes) == len(taps) and channels == in_channels and (bias is None or bias.shape == (out_channels,)):
        axes = zip(sizes, taps, geometry[: len(sizes)], geometry[len(sizes) :], strict=True)
        sizes = [(size + 2 * padding - tap) // stride + 1 for size, tap, stride, padding in axes]
        if min(sizes) > 0:
            return [batch_size, out_channels, *sizes]
    raise RuntimeError(f"weights {tuple(weight.shape)} do not match the bias or the input of shape {tuple(x.shape)}")


def _allocate_gradient(weight: Tensor) -> Tensor:
    """Use the strides of `weight` if possible: DistributedDataParallel compares even those of axes of size 1."""
    return torch.empty_like(weight) if is_channels_last(weight) else empty_channels_last(weight)


def _to_3d_geometry(geometry: list[int]) -> array:
    return array("i", geometry if len(geometry) == 6 else (1, *geometry[:2], 0, *geometry[2:]))


def _to_unit_channel_stride(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else to_channels_last(x)


def _to_contiguous(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, ctx.geometry, _ = inputs
    ctx.shape = list(x.shape)
    ctx.save_for_backward(x if weight.requires_grad else None, weight)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _create_example(stride: int, generator: torch.Generator, dtype: torch.dtype) -> list[Any]:
    """Return the arguments of a 3×3 convolution, with values that are exact in every dtype."""
    shapes = [(2, 32, 9, 6), (64, 32, 3, 3), (64,)]
    tensors = [create_exact_tensor(shape, generator).to(dtype).requires_grad_() for shape in shapes]
    return [*tensors, (stride, stride), (1, 1)]
