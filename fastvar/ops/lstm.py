"""LSTMs with layer normalization. Inputs are projected for all steps at once; one kernel runs every recurrence.

i, f, g, o = σ, σ, tanh, σ of LN(W·x + U·h), with a norm for each gate
c ← f·c + i·g,  h ← o·tanh(LN(c))
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvar.ops.core import extension
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.dispatch import FusedModule, Operation
from fastvar.ops.tuning.signature import Tuning

GATE_COUNT, NORM_COUNT = 4, 5


class LayerNormLSTMs(FusedModule):
    """L independent LSTMs. Maps a sequence [B,T,`input_sizes[l]`] for each to all states, [B,T,L·`hidden_size`]."""

    def __init__(self, input_sizes: Sequence[int], hidden_size: int) -> None:
        super().__init__()
        lstm_count = len(input_sizes)
        self.projections = nn.ModuleList(nn.Linear(size, GATE_COUNT * hidden_size, bias=False) for size in input_sizes)
        self.recurrent = nn.Parameter(torch.empty(lstm_count, GATE_COUNT, hidden_size, hidden_size))
        self.gain = nn.Parameter(torch.ones(lstm_count, NORM_COUNT, hidden_size))
        self.shift = nn.Parameter(torch.zeros(lstm_count, NORM_COUNT, hidden_size))
        for weight in self.projections.parameters():
            nn.init.xavier_uniform_(weight)
        for matrix in self.recurrent.data.flatten(0, 1):
            nn.init.orthogonal_(matrix)
        self.shift.data[:, 1] = 1  # the forget gate's initial bias

    def forward(self, *sequences: Tensor) -> Tensor:
        projected = torch.stack([project(x) for project, x in zip(self.projections, sequences, strict=True)])
        hidden = LSTM(projected, self.recurrent, self.gain, self.shift, fused=self.fused)
        return hidden.permute(1, 2, 0, 3).flatten(2)


def run_reference(projected: Tensor, recurrent: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Return the states [L,B,T,H] for `projected` [L,B,T,4H], `recurrent` [L,4,H,H], `gain` and `shift` [L,5,H]."""
    hidden_size = gain.shape[-1]
    gain, shift = gain[:, None], shift[:, None]
    matrices = recurrent.flatten(1, 2).transpose(1, 2)
    hidden = cell = torch.zeros_like(projected[:, :, 0, :hidden_size], dtype=gain.dtype)
    states = []
    for step in projected.unbind(2):
        gates = F.layer_norm((step + hidden @ matrices).unflatten(-1, (GATE_COUNT, hidden_size)), (hidden_size,))
        i, f, g, o = (gates * gain[:, :, :GATE_COUNT] + shift[:, :, :GATE_COUNT]).unbind(2)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        hidden = (
            o.sigmoid() * (F.layer_norm(cell, (hidden_size,)) * gain[:, :, GATE_COUNT] + shift[:, :, GATE_COUNT]).tanh()
        )
        states.append(hidden)
    return torch.stack(states, dim=2).to(projected.dtype)


def run_kernel(projected: Tensor, recurrent: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """`run_reference` in the compiled kernel, which computes in float32."""
    return _forward(projected.float(), recurrent.float(), gain.float(), shift.float())[0].to(projected.dtype)


def _allocate_outputs(projected: Tensor, recurrent: Tensor, gain: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Allocate the states, and the values saved for backward: normalized vectors, cell and inverse deviations."""
    leading_shape, hidden_size = projected.shape[:3], gain.shape[-1]
    return projected.new_empty(*leading_shape, hidden_size), projected.new_empty(
        *leading_shape, (NORM_COUNT + 1) * hidden_size + NORM_COUNT
    )


@custom_op("fastvar::lstm", mutates_args=())
def _forward(projected: Tensor, recurrent: Tensor, gain: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    outputs = _allocate_outputs(projected, recurrent, gain, shift)
    extension.call("lstm_forward", *(x.contiguous() for x in (projected, recurrent.mT, gain, shift)), *outputs)
    return outputs


def _allocate_gradients(d_hidden: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    *leading_shape, hidden_size = d_hidden.shape
    return d_hidden.new_empty(*leading_shape, GATE_COUNT * hidden_size), d_hidden.new_empty(
        *leading_shape, NORM_COUNT, hidden_size
    )


@custom_op("fastvar::lstm_backward", mutates_args=())
def _backward(d_hidden: Tensor, recurrent: Tensor, gain: Tensor, shift: Tensor, saved: Tensor) -> tuple[Tensor, Tensor]:
    gradients = _allocate_gradients(d_hidden)
    extension.call("lstm_backward", *(x.contiguous() for x in (d_hidden, recurrent, gain, shift, saved)), *gradients)
    return gradients


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:], *output)
    ctx.mark_non_differentiable(output[1])


def _compute_gradients(ctx: Any, d_hidden: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    recurrent, gain, shift, hidden, saved = ctx.saved_tensors
    hidden_size = gain.shape[-1]
    d_projected, d_affine = _backward(d_hidden, recurrent, gain, shift, saved)
    d_recurrent = d_projected[:, :, 1:].flatten(1, 2).mT @ hidden[:, :, :-1].flatten(1, 2)
    d_gain = (d_affine * saved[..., : NORM_COUNT * hidden_size].unflatten(-1, (NORM_COUNT, hidden_size))).sum((1, 2))
    return d_projected, d_recurrent.unflatten(1, (GATE_COUNT, hidden_size)), d_gain, d_affine.sum((1, 2))


_forward.register_fake(_allocate_outputs)
_backward.register_fake(_allocate_gradients)
_forward.register_autograd(_compute_gradients, setup_context=_setup_context)


def _create_example(generator: torch.Generator, dtype: torch.dtype) -> list[Tensor]:
    projected = torch.randn(2, 2, 4, GATE_COUNT * 37, generator=generator).to(dtype)
    recurrent = torch.randn(2, GATE_COUNT, 37, 37, generator=generator) / 6
    gain, shift = torch.randn(2, 2, NORM_COUNT, 37, generator=generator) / 4
    return [tensor.requires_grad_() for tensor in (projected, recurrent, gain + 1, shift.clone())]


def _rescale_arguments(projected: Tensor, recurrent: Tensor, gain: Tensor, shift: Tensor) -> None:
    """Keep the recurrence contractive, so that it does not amplify rounding errors."""
    recurrent.div_(recurrent.shape[-1] ** 0.5)
    gain.div_(4).add_(1)


_TUNING = Tuning(parameter_indices=(1, 2, 3), batch_axis=1, rescale_arguments=_rescale_arguments)
LSTM = Operation("lstm", run_kernel, run_reference, _create_example, tuning=_TUNING)
