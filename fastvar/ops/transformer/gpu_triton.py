"""Triton kernels for the memory-bound steps of a transformer layer. They compute in float32, on contiguous tensors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 1024  # elements for each program of an elementwise kernel


@triton.jit
def add_layer_norm_kernel(  # type: ignore[no-untyped-def]
    x, update, scale, shift, total, out, eps, WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    """Each program normalizes one row. `update` and `total` may both be None."""
    channel = tl.arange(0, BLOCK_SIZE)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + channel, channel < WIDTH
    row = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    if update is not None:
        row += tl.load(update + offsets, mask, other=0.0).to(tl.float32)
        tl.store(total + offsets, row, mask)
    row = tl.where(mask, row - tl.sum(row) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    row = row * tl.load(scale + channel, mask).to(tl.float32) + tl.load(shift + channel, mask).to(tl.float32)
    tl.store(out + offsets, row, mask)


@triton.jit(do_not_specialize=["token_count"])
def rotary_kernel(  # type: ignore[no-untyped-def]
    qkv, cos, sin, out, token_count, WIDTH: tl.constexpr, HEAD_WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    """Each program rotates a block of one token's query and key channels."""
    row, channel = tl.program_id(0), tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask, table_offsets = channel < 2 * WIDTH, row % token_count * HEAD_WIDTH + channel % HEAD_WIDTH
    x = tl.load(qkv + row.to(tl.int64) * (3 * WIDTH) + channel, mask).to(tl.float32)
    even, odd = tl.split(tl.reshape(x, [BLOCK_SIZE // 2, 2]))
    y = tl.reshape(tl.join(-odd, even), [BLOCK_SIZE])
    rotated = x * tl.load(cos + table_offsets).to(tl.float32) + y * tl.load(sin + table_offsets).to(tl.float32)
    tl.store(out + row.to(tl.int64) * (2 * WIDTH) + channel, rotated, mask)


@triton.jit
def quick_gelu_kernel(x, element_count, BLOCK_SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    values = tl.load(x + offsets, offsets < element_count).to(tl.float32)
    tl.store(x + offsets, values * tl.sigmoid(1.702 * values), offsets < element_count)


def get_warp_count(block_size: int) -> int:
    """Return the number of warps that gives each thread 8 elements, for loads of 16 bytes."""
    return min(max(block_size // 256, 1), 16)


def _launch_kernel(kernel: triton.JITFunction, grid: tuple[int, ...], x: Tensor, *arguments: object) -> None:
    """Launch on the device of `x`. The last of `arguments` is the block size."""
    assert isinstance(arguments[-1], int)
    with torch.cuda.device_of(x):
        kernel[grid](x, *arguments, num_warps=get_warp_count(arguments[-1]))


def add_layer_norm(
    x: Tensor, update: Tensor | None, scale: Tensor, shift: Tensor, eps: float, total: Tensor | None, out: Tensor
) -> None:
    """Write x + update to `total`, and its layer norm to `out`."""
    width = x.shape[-1]
    arguments = x, update, scale, shift, total, out, eps, width, triton.next_power_of_2(width)
    _launch_kernel(add_layer_norm_kernel, (x.numel() // width,), *arguments)


def rotate_queries_and_keys(qkv: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> None:
    """Write the rotated queries and keys of `qkv` [B,T,3,H,C] to `out` [B,T,2,H,C]."""
    batch_size, token_count, _, head_count, head_width = qkv.shape
    width = head_count * head_width
    grid = batch_size * token_count, triton.cdiv(2 * width, BLOCK_SIZE)
    _launch_kernel(rotary_kernel, grid, qkv, cos, sin, out, token_count, width, head_width, BLOCK_SIZE)


def apply_quick_gelu(x: Tensor) -> None:
    """Replace `x` with x·sigmoid(1.702·x)."""
    _launch_kernel(quick_gelu_kernel, (triton.cdiv(x.numel(), BLOCK_SIZE),), x, x.numel(), BLOCK_SIZE)
