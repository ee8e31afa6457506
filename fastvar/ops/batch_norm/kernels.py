"""The custom operators behind `BatchNorm`. Each takes up to four tensors, and normalizes them in one launch.

Forward:   y = x·scale + shift (+ residual), then ReLU;   scale = weight/σ,  shift = bias − μ·scale
Backward:  g = dy where y > 0;   dweight = Σ g·(x − μ)/σ;   dbias = Σ g;   dx = g·scale + slope·x + intercept
           slope = −scale·dweight/(n·σ),  intercept = −scale·dbias/n − slope·μ;  both are 0 with running statistics

An *offset* is the bias of the convolution before the norm. It is never added to x: batch statistics cancel it,
and running statistics absorb it.

A max pool after the ReLU runs before the norm instead, on x·scale, which selects the same pixels. Everything but
the statistics and dx then runs on a quarter of the data.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastvar.ops.core import extension
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.core.memory_format import empty_channels_last, to_pixel_rows
from fastvar.ops.pool import max_pool_backward

SCALE, SHIFT = 2, 3  # rows of the coefficients: μ, 1/σ, scale, shift
AFFINE_ROWS = slice(3, 5)  # rows of the gradients: weight, bias, offset, slope, intercept


def _list_rows(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [to_pixel_rows(tensor) for tensor in tensors]


def split_parts(tensor: Tensor, part_channels: list[int], axis: int) -> list[Tensor]:
    """Split `tensor` along `axis` into views of `part_channels` channels."""
    return [tensor] if len(part_channels) == 1 else list(tensor.split_with_sizes(part_channels, axis))


def _allocate_float32(template: Tensor, *shape: int) -> Tensor:
    return template.new_empty(shape, dtype=torch.float32)


def _allocate_partial_sums(rows: list[Tensor]) -> Tensor:
    chunk_count = extension.call("batch_norm_chunk_count", rows)
    return _allocate_float32(rows[0], chunk_count, 2, sum(part.shape[1] for part in rows))


def _allocate_coefficients(xs: list[Tensor], *_: object) -> Tensor:
    return _allocate_float32(xs[0], 4, sum(x.shape[1] for x in xs))


@custom_op("fastvar::norm_coefficients", mutates_args=("means", "variances", "counters"))
def compute_coefficients(
    xs: list[Tensor],
    weights: list[Tensor],
    biases: list[Tensor],
    offsets: list[Tensor],
    means: list[Tensor],
    variances: list[Tensor],
    counters: list[Tensor],
    sums: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Return float32 [4,C] for all parts `xs`: μ, 1/σ, scale and shift. In training, update the running statistics.

    `sums` [parts,2,C] are partial sums of x and x², which replace the pass over `xs`.
    """
    rows, coefficients = _list_rows(xs), _allocate_coefficients(xs)
    if sums is not None and len(sums) > 1024:  # too many for the threads of the final reduction
        sums = sums.sum(0, keepdim=True)
    partial_sums = None if not training else _allocate_partial_sums(rows) if sums is None else sums.contiguous()
    state = weights, biases, offsets, means, variances, counters
    extension.call("batch_norm_coefficients", rows, *state, partial_sums, sums is not None, momentum, eps, coefficients)
    return coefficients


def _allocate_outputs(xs: Sequence[Tensor], concatenate: bool) -> list[Tensor]:
    if concatenate:
        return [empty_channels_last(xs[0], (len(xs[0]), sum(x.shape[1] for x in xs), *xs[0].shape[2:]))]
    return [empty_channels_last(x) for x in xs]


def apply_coefficients(
    xs: Sequence[Tensor], residuals: Sequence[Tensor], coefficients: Tensor, relu: bool, concatenate: bool
) -> list[Tensor]:
    """Return x·scale + shift (+ residual), with an optional ReLU, for each of `xs` or as one concatenation."""
    outputs = _allocate_outputs(xs, concatenate)
    extension.call("batch_norm_forward", _list_rows(xs), _list_rows(residuals), coefficients, relu, _list_rows(outputs))
    return outputs


@custom_op("fastvar::normalize", mutates_args=())
def normalize(
    xs: list[Tensor],
    residuals: list[Tensor],
    weights: list[Tensor],
    biases: list[Tensor],
    offsets: list[Tensor],
    pool_inputs: list[Tensor],
    coefficients: Tensor,
    relu: bool,
    concatenate: bool,
    training: bool,
    pool_padding: int,
) -> list[Tensor]:
    """Differentiable `apply_coefficients`. `weights`, `biases` and `offsets` are passed to receive gradients.

    If xs[0] is a max pool's output, `pool_inputs` holds that pool's input and argmax indices.
    """
    return apply_coefficients(xs, residuals, coefficients, relu, concatenate)


def _allocate_gradients(gradients: list[Tensor], part_channels: list[int], has_residual: bool) -> list[Tensor]:
    template = gradients[0]
    channel_counts = [*part_channels, *(part_channels if has_residual else [])]
    d_inputs = [empty_channels_last(template, (len(template), count, *template.shape[2:])) for count in channel_counts]
    return [_allocate_float32(template, 5, sum(part_channels)), *d_inputs]


@custom_op("fastvar::normalize_backward", mutates_args=())
def _normalize_backward(
    gradients: list[Tensor],
    part_channels: list[int],
    has_residual: bool,
    xs: list[Tensor],
    outputs: list[Tensor],
    coefficients: Tensor,
    relu: bool,
    row_count: int,
    add_affine: bool,
) -> list[Tensor]:
    """Return [gradients [5,C], dx of each part, then of each residual]. Without `add_affine`, dx is g·scale."""
    d_vectors, *d_inputs = _allocate_gradients(gradients, part_channels, has_residual)
    dxs, masked = _list_rows(d_inputs[: len(part_channels)]), _list_rows(d_inputs[len(part_channels) :])
    dys, inputs, scaled = _list_rows(gradients), _list_rows(xs), [] if add_affine else dxs
    if len(dys) < len(part_channels):
        dys = split_parts(dys[0], part_channels, 1)
    sources = dys, inputs, _list_rows(outputs), coefficients, relu, row_count
    extension.call("batch_norm_gradient_sums", *sources, _allocate_partial_sums(dys), masked, scaled, d_vectors)
    if add_affine:
        needs_mask = relu and not masked
        extension.call("batch_norm_input_gradient", masked or dys, inputs, coefficients, d_vectors, needs_mask, dxs)
    return [d_vectors, *d_inputs]


def _setup_context(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    xs, residuals, weights, _, offsets, pool_inputs, coefficients, ctx.relu, _, ctx.training, ctx.padding = inputs
    ctx.channels, ctx.has_residual, ctx.has_offsets = [x.shape[1] for x in xs], bool(residuals), bool(offsets)
    ctx.source_shape = list((pool_inputs or xs)[0].shape)
    # A frozen norm needs only the mask, and the next layer saves the output anyway.
    saves_inputs = ctx.training or any(weight.requires_grad for weight in weights)
    saves_outputs = ctx.relu and (ctx.has_residual or not saves_inputs)
    saved_pool_inputs = pool_inputs if ctx.training else pool_inputs[1:]
    groups = [xs if saves_inputs else [], output if saves_outputs else [], saved_pool_inputs]
    ctx.counts = [len(group) for group in groups]
    ctx.save_for_backward(coefficients, *(tensor for group in groups for tensor in group))


def _compute_gradients(ctx: Any, gradients: list[Tensor]) -> tuple:
    saved = iter(ctx.saved_tensors)
    coefficients = next(saved)
    xs, outputs, pool_inputs = ([next(saved) for _ in range(count)] for count in ctx.counts)
    row_count, _, *sizes = ctx.source_shape
    for size in sizes:
        row_count *= size
    options = ctx.relu, row_count if ctx.training else 0, ctx.training and not pool_inputs
    d_vectors, *d_inputs = _normalize_backward(
        gradients, ctx.channels, ctx.has_residual, xs, outputs, coefficients, *options
    )
    weights, biases, offsets = (split_parts(row, ctx.channels, 0) for row in d_vectors.unbind()[:3])
    inputs, residuals, sources = d_inputs[: len(weights)], d_inputs[len(weights) :], []
    if pool_inputs:
        affine = (pool_inputs[0], d_vectors[AFFINE_ROWS]) if ctx.training else (None, None)
        sources = [max_pool_backward(inputs[0], pool_inputs[-1], ctx.source_shape, 2, ctx.padding, *affine), None]
        inputs = [None]
    return inputs, residuals, weights, biases, offsets if ctx.has_offsets else [], sources, *[None] * 5


compute_coefficients.register_fake(_allocate_coefficients)
normalize.register_fake(lambda xs, *arguments: _allocate_outputs(xs, concatenate=arguments[7]))
normalize.register_autograd(_compute_gradients, setup_context=_setup_context)
_normalize_backward.register_fake(lambda *arguments: _allocate_gradients(*arguments[:3]))
