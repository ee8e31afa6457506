"""A 3×3 convolution of three channels, its bias and ReLU, as one matrix product of depth 32.

Backward recomputes the product for the ReLU's mask, which is cheaper than reading the output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastvar.ops.core.tilings import PixelTiling


@triton.jit
def _load_patches(images, first_pixel, pixel_count, height, width, PIXELS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return [PIXELS,32]: each pixel's 27 neighboring values, a one, and zeros."""
    pixel, tap = first_pixel + tl.arange(0, PIXELS), tl.arange(0, 32)
    row, column = pixel // width % height, pixel % width
    # A bit for each tap that falls inside the image.
    valid_tap_bits = tl.where(row > 0, 0x7FFFFFF, 0x7FFFE00) & tl.where(row < height - 1, 0x7FFFFFF, 0x003FFFF)
    valid_tap_bits &= tl.where(column > 0, 0x7FFFFFF, 0x7E3F1F8) & tl.where(column < width - 1, 0x7FFFFFF, 0x0FC7E3F)
    valid_tap_bits = tl.where(pixel < pixel_count, valid_tap_bits, 0)
    offsets = 3 * tl.arange(0, PIXELS)[:, None] + ((tap // 9 - 1) * 3 * width + tap % 9 - 3)[None, :]
    values = tl.load(
        images + 3 * first_pixel.to(tl.int64) + offsets, (valid_tap_bits[:, None] >> tap[None, :]) & 1 != 0, other=0.0
    )
    return tl.where(tap[None, :] == 27, 1.0, values).to(values.dtype)


@triton.jit
def _load_taps(taps, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    tap, output = tl.arange(0, 32)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(taps + output * 28 + tap, (tap < 28) & (output < OUTPUTS), other=0.0)


@triton.jit(do_not_specialize=["pixel_count", "height", "width"])
def forward_kernel(  # type: ignore[no-untyped-def]
    images, taps, out, pixel_count, height, width, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, PIXELS: tl.constexpr
):
    """Each program writes a strided subset of the tiles of `out`."""
    weights = _load_taps(taps, OUTPUTS, COLUMNS).to(images.dtype.element_ty)
    pixel, output = tl.arange(0, PIXELS)[:, None], tl.arange(0, COLUMNS)[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(pixel_count, PIXELS), tl.num_programs(0)):
        first_pixel = tl.cast(tile, tl.int32) * PIXELS
        y = tl.dot(_load_patches(images, first_pixel, pixel_count, height, width, PIXELS), weights)
        destination = out + first_pixel.to(tl.int64) * OUTPUTS + (pixel * OUTPUTS + output)
        tl.store(destination, tl.where(y < 0, 0.0, y), (first_pixel + pixel < pixel_count) & (output < OUTPUTS))


@triton.jit(do_not_specialize=["pixel_count", "height", "width"])
def backward_kernel(  # type: ignore[no-untyped-def]
    gradient, images, taps, partial_sums, pixel_count, height, width,
    OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    """Each program accumulates the gradient of `taps` over a strided subset of the tiles."""
    weights = tl.trans(_load_taps(taps, OUTPUTS, COLUMNS).to(images.dtype.element_ty))
    output, pixel = tl.arange(0, COLUMNS)[:, None], tl.arange(0, PIXELS)[None, :]
    accumulator = tl.zeros([COLUMNS, 32], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(pixel_count, PIXELS), tl.num_programs(0)):
        first_pixel = tl.cast(tile, tl.int32) * PIXELS
        source = gradient + first_pixel.to(tl.int64) * OUTPUTS + (pixel * OUTPUTS + output)
        output_gradient = tl.load(source, (first_pixel + pixel < pixel_count) & (output < OUTPUTS), other=0.0)
        patches = _load_patches(images, first_pixel, pixel_count, height, width, PIXELS)
        masked_gradient = tl.where(tl.dot(weights, tl.trans(patches)) > 0, output_gradient, 0.0).to(patches.dtype)
        accumulator = tl.dot(masked_gradient, patches, accumulator)
    tap = tl.arange(0, 32)[None, :]
    tl.store(
        partial_sums + (tl.program_id(0) * OUTPUTS + output) * 28 + tap, accumulator, (output < OUTPUTS) & (tap < 28)
    )


def run_forward(images: Tensor, taps: Tensor, tiling: PixelTiling) -> Tensor:
    """Return [B,H,W,K] for `images` [B,H,W,3] and `taps` [K,28]."""
    out = images.new_empty(*images.shape[:3], len(taps))
    _launch_kernel(forward_kernel, tiling, images, taps, (images, taps, out))
    return out


def run_backward(gradient: Tensor, images: Tensor, taps: Tensor, tiling: PixelTiling) -> Tensor:
    """Return the gradient [K,28] of `taps`, given the output's `gradient` [B,H,W,K]."""
    partial_sums = taps.new_empty(_count_programs(tiling, images), *taps.shape)
    _launch_kernel(backward_kernel, tiling, images, taps, (gradient, images, taps, partial_sums))
    return partial_sums.sum(0)


def get_constants(tiling: PixelTiling, output_count: int) -> dict[str, int]:
    """Return both kernels' compile-time arguments for `output_count` channels."""
    return {
        "OUTPUTS": output_count,
        "COLUMNS": max(16, triton.next_power_of_2(output_count)),
        "PIXELS": tiling.pixel_count,
    }


def _count_programs(tiling: PixelTiling, images: Tensor) -> int:
    return min(tiling.program_count, triton.cdiv(images.numel() // 3, tiling.pixel_count))


def _launch_kernel(
    kernel: triton.JITFunction, tiling: PixelTiling, images: Tensor, taps: Tensor, tensors: tuple
) -> None:
    with torch.cuda.device_of(images):
        kernel[(_count_programs(tiling, images),)](
            *tensors,
            images.numel() // 3,
            *images.shape[1:3],
            **get_constants(tiling, len(taps)),
            num_warps=tiling.warp_count,
        )
