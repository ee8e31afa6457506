"""TV-L1 optical flow, as denseflow computes it. Each pair converges independently of its batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastvar.ops.core import extension
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.dispatch import Operation, are_kernels_enabled
from fastvar.ops.tvl1.reference import solve_tvl1_reference
from fastvar.utils.errors import UserError
from fastvar.utils.frames import stack_frames


def tvl1(frames: Tensor | np.ndarray | Iterable[Tensor | np.ndarray]) -> Tensor:
    """Return the optical flow from each frame to the next.

    Args:
        frames: Grayscale: uint8 [T,H,W], or an iterable of uint8 [H,W].

    Returns:
        float32 [T-1,2,H,W] on a tensor's device, or else the CPU: pixels to the right and downward.
    """
    if not isinstance(frames, Tensor):
        frames = torch.from_numpy(stack_frames(frames, "frames", "uint8 grayscale frames [H,W]")).contiguous()
    if frames.dtype != torch.uint8 or frames.dim() != 3:
        raise UserError(f"tvl1 requires grayscale frames as uint8 [T,H,W], not {frames.dtype} {list(frames.shape)}")
    return solve_tvl1(frames[:-1], frames[1:])


def solve_tvl1(
    first: Tensor, second: Tensor, scales: int = 5, warps: int = 5, iterations: int = 300, epsilon: float = 0.01
) -> Tensor:
    """Return float32 [P,2,H,W]: the flow in pixels from each frame of `first` to the same index of `second`.

    Args:
        first: Grayscale frames, uint8 [P,H,W].
        second: Likewise.
        scales: Maximum number of pyramid levels.
        warps: Number of warps per level.
        iterations: Maximum number of iterations per warp.
        epsilon: A warp ends when the RMS update of the flow is at most this many pixels.
    """
    if first.shape != second.shape or first.dtype != second.dtype:
        raise UserError(
            f"first and second must have the same shape and dtype, not {first.dtype} {list(first.shape)} "
            f"and {second.dtype} {list(second.shape)}"
        )
    if min(scales, warps, iterations) < 1 or not epsilon >= 0:
        raise UserError(
            f"scales, warps and iterations must be at least 1 and epsilon at least 0, "
            f"not {scales}, {warps}, {iterations} and {epsilon}"
        )
    if first.numel() == 0:
        return _allocate_flow(first)
    return TVL1(first, second, scales, warps, iterations, epsilon)


def _allocate_flow(first: Tensor, *_: object) -> Tensor:
    return first.new_empty((first.shape[0], 2, *first.shape[1:]), dtype=torch.float32)


@custom_op("fastvar::tvl1", mutates_args=())
def _run_kernel(first: Tensor, second: Tensor, scales: int, warps: int, iterations: int, epsilon: float) -> Tensor:
    flow = _allocate_flow(first)
    scratch = first.new_empty(extension.call("tvl1_scratch_bytes", first, scales))
    extension.call(
        "tvl1_solve", first.contiguous(), second.contiguous(), flow, scratch, scales, warps, iterations, epsilon
    )
    return flow


_run_kernel.register_fake(_allocate_flow)


def _create_example(generator: torch.Generator, dtype: torch.dtype) -> tuple[Tensor, Tensor, int, int, int, float]:
    """A translating texture of several GPU tiles. Few iterations, since the full solver amplifies rounding."""
    texture = functional.interpolate(torch.rand(1, 1, 16, 16, generator=generator), (72, 77), mode="bilinear")[0, 0]
    frames = torch.stack([255 * texture[:70, :75], 255 * texture[1:71, 2:], 255 * texture[2:, 1:76]]).to(dtype)
    return frames[:-1], frames[1:], 2, 2, 7, 0.1


def _create_queue_example(generator: torch.Generator, dtype: torch.dtype) -> tuple[Any, ...]:
    """More pairs than the CUDA kernel has slots, more tasks than its queue holds, and its deepest fused iteration."""
    shape = (72, 1, 12, 12)
    textures = 255 * functional.interpolate(torch.rand(shape, generator=generator), (71, 77), mode="bilinear")[:, 0]
    return textures[:, :70, :75].to(dtype), textures[:, 1:, 2:].to(dtype), 2, 2, 11, 0.0


def _solve_on_cpu(first: Tensor, second: Tensor, *settings: Any) -> Tensor:
    return _run_kernel(first.cpu(), second.cpu(), *settings).to(first.device)


class _FlowOperation(Operation):
    """Uses the CPU kernel where the CUDA kernel is unusable: the PyTorch reference is slower even on a GPU."""

    def __call__(self, *arguments: Any, fused: bool = True) -> Any:
        first = arguments[0]
        if fused and first.is_cuda and first.dtype in self.tolerances and are_kernels_enabled():
            return (self.kernel if self.can_use_kernel(first) else _solve_on_cpu)(*arguments)
        return super().__call__(*arguments, fused=fused)

    def get_code_path(self, device: torch.device) -> str:
        path = super().get_code_path(device)
        return super().get_code_path(torch.device("cpu")) if path == "reference" and device.type == "cuda" else path

    def compute_expected(self, *arguments: Any) -> Any:
        return _solve_on_cpu(*arguments)  # the reference would take seconds for that many pairs


TVL1 = _FlowOperation(
    "tvl1",
    _run_kernel,
    solve_tvl1_reference,
    _create_example,
    tolerances={torch.uint8: 1e-3},
    large_examples=(_create_queue_example,),
)
