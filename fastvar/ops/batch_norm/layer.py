"""Batch norm fused with adjacent operations: the convolution's bias, a residual, ReLU, a max pool, a concatenation."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvar.ops.batch_norm.kernels import (
    SCALE,
    SHIFT,
    apply_coefficients,
    compute_coefficients,
    normalize,
    split_parts,
)
from fastvar.ops.convolution_kernels.cpu import IDENTITY, RELU, Epilogue
from fastvar.ops.core.memory_format import CHANNEL_GROUP
from fastvar.ops.core.recompute import set_recompute_fn
from fastvar.ops.dispatch import FusedModule, Operation
from fastvar.ops.pool import MAX_POOL, max_pool_reference, max_pool_with_indices
from fastvar.ops.tuning.signature import TensorSpec, Tuning


class BatchNorm(FusedModule, nn.modules.batchnorm._BatchNorm):
    """Computes relu(norm(x + bias) + residual) for `x` [B,C,H,W] or [B,C,T,H,W].

    `sums` [parts,2,C] are partial sums of x and x², if the preceding convolution has them. With `pool_padding`, a 3×3
    max pool of stride 2 follows. With a `process_group`, the statistics are computed over all its ranks.
    """

    process_group: Any = None

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        relu: bool = True,
        bias: Tensor | None = None,
        sums: Tensor | None = None,
        pool_padding: int | None = None,
    ) -> Tensor:
        if _should_use_kernel([self], [x], residual, relu, False, bias is not None, pool_padding):
            return _run_kernel([self], [x], [] if bias is None else [bias], False, residual, relu, sums, pool_padding)[
                0
            ]
        return self.run_reference(x, residual, relu, bias, pool_padding)

    def run_reference(
        self, x: Tensor, residual: Tensor | None, relu: bool, bias: Tensor | None, pool_padding: int | None = None
    ) -> Tensor:
        """`forward` in PyTorch operators."""
        if bias is not None:
            x = x + _broadcast_channels(bias, x).to(x.dtype)
        y = self._normalize_manually(x) if self._needs_manual_statistics(x) else super().forward(x)
        if residual is not None:
            y = y + residual
        y = F.relu(y) if relu else y
        return y if pool_padding is None else max_pool_reference(y, 2, pool_padding)

    @property
    def supports_kernel(self) -> bool:
        """Whether this layer's settings and parameters allow the kernels."""
        return self.fused and self.momentum is not None and self.weight.dtype == torch.float32

    def create_epilogue(self, bias: Tensor | None, residual: Tensor | None, relu: bool) -> Epilogue:
        """Return this layer as a convolution's epilogue. It requires evaluation mode and `supports_kernel`."""
        template = self.weight.new_empty((0, self.num_features, 1, 1))
        coefficients = _compute_layer_coefficients([self], [template], [] if bias is None else [bias.float()], None)
        return Epilogue(coefficients[SCALE], coefficients[SHIFT], residual, RELU if relu else IDENTITY)

    def _needs_manual_statistics(self, x: Tensor) -> bool:
        """PyTorch's batch norm rejects a single value per channel, and synchronizes only on GPUs."""
        return self.training and (self.process_group is not None or x.numel() == x.shape[1])

    def _normalize_manually(self, x: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        axes = [0, *range(2, x.dim())]
        values = x.to(self.weight.dtype)
        count = values.new_full((x.shape[1],), x.numel() // x.shape[1])
        count, total = self._all_reduce_sum(torch.stack([count, values.sum(axes)]))
        mean = total / count
        centered = values - _broadcast_channels(mean, x)
        squares = self._all_reduce_sum(centered.square().sum(axes))
        with torch.no_grad():
            self.num_batches_tracked += 1
            momentum = self.momentum if self.momentum is not None else 1 / self.num_batches_tracked
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(torch.where(count > 1, squares / (count - 1), self.running_var), momentum)
        scale = self.weight * (squares / count + self.eps).rsqrt()
        return (centered * _broadcast_channels(scale, x) + _broadcast_channels(self.bias, x)).to(x.dtype)

    def _all_reduce_sum(self, values: Tensor) -> Tensor:
        return values if self.process_group is None else _AllReduceSum.apply(values, self.process_group)

    def _check_input_dim(self, x: Tensor) -> None:
        if x.dim() not in (4, 5):
            raise ValueError(f"expected [B,C,H,W] or [B,C,T,H,W], not {x.dim()} dimensions")


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduceSum.apply(gradient, ctx.group), None


def _broadcast_channels(values: Tensor, template: Tensor) -> Tensor:
    return values.view(-1, *[1] * (template.dim() - 2))


def apply_batch_norms(
    norms: Sequence[BatchNorm], xs: Sequence[Tensor], biases: Sequence[Tensor], concatenate: bool
) -> list[Tensor]:
    """Return relu(norm(x + bias)) for up to four `xs` of one spatial size, separately or as one concatenation."""
    if _should_use_kernel(norms, xs, None, True, concatenate, True, None):
        return _run_kernel(norms, list(xs), list(biases), concatenate)
    outputs = [norm(x, bias=bias) for norm, x, bias in zip(norms, xs, biases, strict=True)]
    return [torch.cat(outputs, 1)] if concatenate else outputs


class NormOptions(NamedTuple):
    """The arguments of `BATCH_NORM` that are not tensors."""

    training: bool = True
    relu: bool = True
    concatenate: bool = False
    has_offsets: bool = True
    pool_padding: int | None = None
    has_sums: bool = False  # only in examples: the convolution that yields sums is checked together with their use

    def __repr__(self) -> str:
        flags = [name for name, value in self._asdict().items() if value is True]
        return "+".join(flags + [f"pool{self.pool_padding}"] * (self.pool_padding is not None)) or "plain"


def _should_use_kernel(
    norms: Sequence[BatchNorm],
    xs: Sequence[Tensor],
    residual: Tensor | None,
    relu: bool,
    concatenate: bool,
    has_offsets: bool,
    pool_padding: int | None,
) -> bool:
    """Return whether one launch can normalize all of `xs` and, on a GPU, whether the autotuner selected it."""
    first = norms[0]
    for norm, x in zip(norms, xs, strict=True):
        if (norm.training, norm.momentum, norm.eps) != (first.training, first.momentum, first.eps):
            return False
        if x.shape[1:] != (norm.num_features, *xs[0].shape[2:]) or norm._needs_manual_statistics(x):
            return False
        if not (norm.supports_kernel and BATCH_NORM.can_use_kernel(x)):
            return False
    if residual is not None and (residual.dtype, residual.shape) != (xs[0].dtype, xs[0].shape):
        return False
    if pool_padding is not None and (residual is not None or not MAX_POOL.can_use_kernel(xs[0])):
        return False
    if xs[0].is_cpu or torch.compiler.is_compiling():
        return True
    parameter = TensorSpec((sum(x.shape[1] for x in xs),), torch.float32, norms[0].weight.requires_grad)
    options = NormOptions(norms[0].training, relu, concatenate, has_offsets, pool_padding)
    return BATCH_NORM.select_candidate(xs[0], residual, parameter, parameter, options, *xs[1:]) is not None


def _run_kernel(
    norms: Sequence[BatchNorm],
    xs: list[Tensor],
    offsets: list[Tensor],
    concatenate: bool,
    residual: Tensor | None = None,
    relu: bool = True,
    sums: Tensor | None = None,
    pool_padding: int | None = None,
) -> list[Tensor]:
    first = norms[0]
    parameters = [norm.weight for norm in norms], [norm.bias for norm in norms], [x.float() for x in offsets]
    pool_inputs = []
    with torch.no_grad():
        coefficients = _compute_layer_coefficients(norms, xs, parameters[2], sums)
        if pool_padding is not None:
            maxima, argmax_indices = max_pool_with_indices(xs[0], coefficients[SCALE], 2, pool_padding)
            xs, pool_inputs = [maxima], [xs[0], argmax_indices]
    residuals = [] if residual is None else [residual]
    options = relu, concatenate, first.training, pool_padding or 0
    outputs = normalize(xs, residuals, *parameters, pool_inputs, coefficients, *options)
    if first.training and residual is None and not torch.compiler.is_compiling():
        _set_recompute_fns(outputs, [xs] if concatenate else [[x] for x in xs], coefficients, relu)
    return outputs


_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _compute_layer_coefficients(
    norms: Sequence[BatchNorm], xs: list[Tensor], offsets: list[Tensor], sums: Tensor | None
) -> Tensor:
    weights, biases, *statistics = (
        [getattr(norm, name) for norm in norms] for name in ("weight", "bias", *_STATISTICS)
    )
    first = norms[0]
    return compute_coefficients(
        xs, weights, biases, offsets, *statistics, sums, first.training, first.momentum, first.eps
    )


def _set_recompute_fns(outputs: list[Tensor], sources: list[list[Tensor]], coefficients: Tensor, relu: bool) -> None:
    def recompute_output(xs: list[Tensor], part_coefficients: Tensor) -> Tensor:
        return apply_coefficients(xs, [], part_coefficients, relu, concatenate=True)[0]

    for output, xs, part_coefficients in zip(
        outputs, sources, split_parts(coefficients, [output.shape[1] for output in outputs], 1), strict=True
    ):
        if type(output) is Tensor:  # not while tracing
            set_recompute_fn(output, partial(recompute_output, [x.detach() for x in xs], part_coefficients))


def _create_example(
    options: NormOptions,
    generator: torch.Generator,
    dtype: torch.dtype,
    channels: Sequence[int] = (24,),
    has_residual: bool = False,
    batch_size: int = 3,
) -> list[Any]:
    def create_tensor(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return (torch.randn(shape, generator=generator) + 0.5).to(dtype).requires_grad_()

    x, *other_parts = (create_tensor(batch_size, count, 9, 10) for count in channels)
    weight, bias = (create_tensor(sum(channels), dtype=torch.float32) for _ in range(2))
    return [x, create_tensor(*x.shape) if has_residual else None, weight, bias, options, *other_parts]


def _apply_norms(
    use_kernel: bool,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    options: NormOptions,
    *other_parts: Tensor,
) -> list[Tensor]:
    """The layers as a function: return the outputs, then each layer's updated statistics.

    `weight` and `bias` hold the channels of all parts. The offsets and the initial statistics are derived from them.
    """
    xs = [x, *other_parts]
    # Batch statistics cancel an offset, and the reference's gradient for it would be rounding noise.
    offset = (bias.detach() if options.training else bias).flip(0)
    vectors = weight, bias, offset, weight.detach().clone(), bias.detach().abs() + 0.5
    counters = torch.zeros(len(xs), dtype=torch.int64, device=x.device)
    norms, offsets = [], []
    parts = (split_parts(vector, [part.shape[1] for part in xs], 0) for vector in vectors)
    for index, (part_weight, part_bias, offset, mean, variance) in enumerate(zip(*parts, strict=True)):
        norm = BatchNorm(len(part_weight), affine=False, track_running_stats=False).train(options.training)
        norm.track_running_stats = True
        norm._parameters.update(weight=part_weight, bias=part_bias)
        norm._buffers.update(running_mean=mean.data, running_var=variance.data, num_batches_tracked=counters[index])
        norms.append(norm)
        offsets.append(offset if options.has_offsets else None)
    if use_kernel:
        sums = None
        if options.has_sums:  # a part for each sample
            values = x.detach().float().flatten(2)
            sums = torch.stack([values.sum(2), values.square().sum(2)], 1)
        given_offsets = [offset for offset in offsets if offset is not None]
        outputs = _run_kernel(
            norms, xs, given_offsets, options.concatenate, residual, options.relu, sums, options.pool_padding
        )
    else:
        outputs = [
            norm.run_reference(part, residual, options.relu, offset, options.pool_padding)
            for norm, part, offset in zip(norms, xs, offsets, strict=True)
        ]
        outputs = [torch.cat(outputs, 1)] if options.concatenate else outputs
    return [*outputs, *(getattr(norm, name) for norm in norms for name in _STATISTICS)]


BATCH_NORM = Operation(
    "batch_norm",
    partial(_apply_norms, True),
    partial(_apply_norms, False),
    partial(_create_example, NormOptions(), batch_size=40),  # several blocks of rows on a GPU
    more_examples=(
        partial(_create_example, NormOptions(), has_residual=True),
        partial(_create_example, NormOptions(pool_padding=0, has_sums=True)),
        partial(_create_example, NormOptions(training=False, pool_padding=1)),
        partial(_create_example, NormOptions(training=False, relu=False, has_offsets=False), has_residual=True),
        partial(_create_example, NormOptions(), channels=(8, 24)),
        partial(_create_example, NormOptions(concatenate=True), channels=(8, 40, 16, 24), batch_size=8),
    ),
    supports_inputs=lambda x, *_: x.shape[1] % CHANNEL_GROUP == 0,
    tuning=Tuning(parameter_indices=(2, 3)),
)
