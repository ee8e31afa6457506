"""MD3DCNN: five depthwise filters that turn features [B,C,T,H,W] into motion features [B,3C,T−1,H,W].

    concat(k1 ∗ x, k3 ∗ (k2 ∗ x), k5 ∗ (k4 ∗ x))

k1, k3 and k5 have three taps along time, which gets one zero frame in front. k2 and k4 are 3×3, with zero padding.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvar.ops.core import extension
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.core.packing import pad_channels, to_aligned
from fastvar.ops.dispatch import FusedModule, Operation, get_compute_dtype
from fastvar.ops.tuning.signature import Tuning
from fastvar.utils.errors import UserError

# Each filter's initial values, and its extent in time, height and width.
FILTERS = {
    "k1": ((0, -1, 1), (3, 1, 1)),
    "k2": ((-1, 0, 1, -1, 0, 1, -1, 0, 1), (1, 3, 3)),
    "k3": ((0, 0, 1), (3, 1, 1)),
    "k4": ((-1, -1, -1, 0, 0, 0, 1, 1, 1), (1, 3, 3)),
    "k5": ((0, 0, 1), (3, 1, 1)),
}


class MD3DCNN(FusedModule):
    """Maps [B,C,T,H,W] to [B,3C,T−1,H,W]. It is initialized to the frame difference and the two Prewitt gradients.

    `weight` is [27,C]: the taps of k1 to k5 in order. With `spatial=False` it is SD3DCNN: only k1, and C channels.
    """

    def __init__(self, channels: int, spatial: bool = True) -> None:
        super().__init__()
        self.channels = channels
        self.out_channels = 3 * channels if spatial else channels
        taps = [float(tap) for name in (FILTERS if spatial else ["k1"]) for tap in FILTERS[name][0]]
        self.weight = nn.Parameter(torch.tensor(taps)[:, None].repeat(1, channels))

    def forward(self, x: Tensor, appended: Tensor | None = None) -> Tensor:
        """Return the motion features of `x`, concatenated with the channels of `appended` [B,E,T−1,H,W]."""
        if x.dim() != 5 or x.shape[1] != self.channels or x.shape[2] < 2:
            raise UserError(f"MD3DCNN takes [B,{self.channels},T,H,W] with at least 2 frames, not {list(x.shape)}")
        expected_shape = (x.shape[0], x.shape[2] - 1, *x.shape[3:])
        if appended is not None and (appended.shape[0], *appended.shape[2:]) != expected_shape:
            raise UserError(
                f"appended must be [B,E,T−1,H,W] for x of shape {list(x.shape)}, not {list(appended.shape)}"
            )
        operation = MD3D if self.out_channels > self.channels else SD3D
        return operation(x.to(get_compute_dtype(x)), self.weight, appended, fused=self.fused)

    def extra_repr(self) -> str:
        return f"{self.channels} -> {self.out_channels}"


def split_filters(weight: Tensor) -> list[Tensor]:
    """Split `weight` [27,C] into k1 to k5, or [3,C] into k1, as weights [C,1,t,h,w] of depthwise `Conv3d` layers."""
    filters = list(FILTERS.values())[: 1 if len(weight) == 3 else None]
    parts = weight.split([len(taps) for taps, _ in filters])
    return [part.T.reshape(-1, 1, *extent) for part, (_, extent) in zip(parts, filters, strict=True)]


def run_reference(x: Tensor, weight: Tensor, appended: Tensor | None = None) -> Tensor:
    """`MD3DCNN.forward` in PyTorch operators."""

    def convolve_time(clip: Tensor, taps: Tensor) -> Tensor:
        return F.conv3d(F.pad(clip, (0, 0, 0, 0, 1, 0)), taps, groups=len(taps))

    k1, *pairs = split_filters(weight.to(x.dtype))
    parts = [convolve_time(x, k1)]
    for spatial, temporal in zip(pairs[::2], pairs[1::2], strict=True):
        parts.append(convolve_time(F.conv3d(x, spatial, padding=(0, 1, 1), groups=len(spatial)), temporal))
    return torch.cat(parts if appended is None else [*parts, appended.to(x.dtype)], dim=1)


def run_kernel(x: Tensor, weight: Tensor, appended: Tensor | None = None) -> Tensor:
    """`MD3DCNN.forward` in the compiled kernel, with the channels padded to a multiple of 8."""
    channels = x.shape[1]
    x = x.movedim(1, -1)
    appended = None if appended is None else appended.movedim(1, -1)
    if channels % 8 == 0 and (appended is None or appended.shape[-1] % 8 == 0):
        return _forward(x, weight.float(), appended).movedim(-1, 1)
    padded = _forward(pad_channels(x), pad_channels(weight.float()), None)
    result = padded.unflatten(-1, (_count_branches(weight), -1))[..., :channels].flatten(-2)
    return (result if appended is None else torch.cat([result, appended.to(x.dtype)], dim=-1)).movedim(-1, 1)


def _count_branches(weight: Tensor) -> int:
    return 1 if weight.shape[0] == 3 else 3


def _allocate_output(x: Tensor, weight: Tensor, appended: Tensor | None) -> Tensor:
    batch_size, frame_count, height, width, channels = x.shape
    appended_count = 0 if appended is None else appended.shape[-1]
    return x.new_empty(batch_size, frame_count - 1, height, width, _count_branches(weight) * channels + appended_count)


@custom_op("fastvar::md3d", mutates_args=())
def _forward(x: Tensor, weight: Tensor, appended: Tensor | None) -> Tensor:
    out = _allocate_output(x, weight, appended)
    extension.call("md3d_forward", to_aligned(x), to_aligned(weight), out)
    if appended is not None:
        out[..., _count_branches(weight) * x.shape[-1] :] = appended
    return out


@custom_op("fastvar::md3d_backward", mutates_args=())
def _backward(gradient: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    dx = x.new_empty(x.shape)
    partial_sums = weight.new_empty(extension.call("md3d_task_count", x), *weight.shape)
    extension.call("md3d_backward", to_aligned(gradient), to_aligned(x), to_aligned(weight), dx, partial_sums)
    return dx, partial_sums.sum(0)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.has_appended = inputs[2] is not None


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    d_appended = gradient[..., _count_branches(weight) * x.shape[-1] :] if ctx.has_appended else None
    return *_backward(gradient, x, weight), d_appended


_forward.register_fake(_allocate_output)
_backward.register_fake(lambda gradient, x, weight: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
_forward.register_autograd(_compute_gradients, setup_context=_setup_context)


def _create_example(tap_count: int, generator: torch.Generator, dtype: torch.dtype) -> list[Tensor]:
    x = torch.randn(2, 72, 5, 7, 11, generator=generator).to(dtype)
    appended = torch.randn(2, 8, 4, 7, 11, generator=generator).to(dtype)
    return [tensor.requires_grad_() for tensor in (x, torch.randn(tap_count, 72, generator=generator), appended)]


def _create_large_example(tap_count: int, generator: torch.Generator, dtype: torch.dtype) -> list[Tensor]:
    """More tiles than a GPU has multiprocessors, so that a block's copies overlap its previous tile."""
    x = torch.randn(40, 8, 3, 10, 18, generator=generator).to(dtype)
    return [tensor.requires_grad_() for tensor in (x, torch.randn(tap_count, 8, generator=generator))]


def _create_operation(name: str, tap_count: int) -> Operation:
    # A full search would run each of cuDNN's slow depthwise 3D plans on MDF's largest activations.
    tuning = Tuning(cudnn_plan_count=2, parameter_indices=(1,), expansion=3)
    large_examples = (partial(_create_large_example, tap_count),)
    return Operation(
        name,
        run_kernel,
        run_reference,
        partial(_create_example, tap_count),
        large_examples=large_examples,
        tuning=tuning,
    )


MD3D, SD3D = _create_operation("md3d", 27), _create_operation("sd3d", 3)
