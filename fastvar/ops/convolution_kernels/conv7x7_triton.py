"""The 7×7 stride-2 convolution of images, and its weight gradient, as matrix products that read the images in place.

Two adjacent pixels are viewed as one with twice the channels: space to depth, at no cost. A patch is then seven runs of
four such pairs, each run contiguous in memory. The weights gain a column of zeros on their left to match.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastvar.ops.core.tilings import PatchTiling

PROGRAM_COUNT = 528  # of the weight gradient; fixed, so that the summation order is deterministic


@triton.jit
def _load_patches(images, pixel, depth, pixel_count, height, width, PAIR: tl.constexpr, ALIGN: tl.constexpr):  # type: ignore[no-untyped-def]
    """Load [pixel,depth] for an output of `height` × `width`. PAIR is twice the channels, a multiple of ALIGN."""
    global_row, column = pixel // width, pixel % width
    row = global_row % height * 2
    # A bit for each of the patch's rows, and above them for each of its pairs, that falls inside the image.
    row_bits = (0x7F << tl.maximum(3 - row, 0)) & (0x7F >> tl.maximum(row + 4 - 2 * height, 0))
    pair_bits = (0xF << tl.maximum(2 - column, 0)) & (0xF >> tl.maximum(column + 2 - width, 0))
    invalid_bits = tl.where(pixel < pixel_count, ~(row_bits | pair_bits << 16), -1)
    tap_row, row_offset = depth // (4 * PAIR), depth % (4 * PAIR)
    required_bits = tl.max_constancy(1 << tl.minimum(tap_row, 7) | 0x10000 << row_offset // PAIR, ALIGN)
    offset = tl.max_contiguous(tl.multiple_of(tap_row * width * PAIR + row_offset, ALIGN), ALIGN)
    corner = images + ((2 * global_row - 3).to(tl.int64) * width + column - 2) * PAIR
    return tl.load(corner[:, None] + offset[None, :], invalid_bits[:, None] & required_bits[None, :] == 0, other=0.0)


@triton.jit(do_not_specialize=["pixel_count", "height", "width"])
def forward_kernel(  # type: ignore[no-untyped-def]
    images, taps, y, sums, pixel_count, height, width,
    PAIR: tl.constexpr, ALIGN: tl.constexpr, OUTPUTS: tl.constexpr, PIXELS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Each program writes PIXELS rows of `y`, and their column sums."""
    pixel, output = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS), tl.arange(0, OUTPUTS)
    accumulator = tl.zeros([PIXELS, OUTPUTS], tl.float32)
    for start in range(0, 28 * PAIR, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        weights = tl.load(
            taps + output[None, :] * (28 * PAIR) + depth[:, None], (depth < 28 * PAIR)[:, None], other=0.0
        )
        accumulator = tl.dot(
            _load_patches(images, pixel, depth, pixel_count, height, width, PAIR, ALIGN), weights, accumulator
        )
    tl.store(y + pixel.to(tl.int64)[:, None] * OUTPUTS + output[None, :], accumulator, (pixel < pixel_count)[:, None])
    sums += tl.program_id(0) * 2 * OUTPUTS + output
    tl.store(sums, tl.sum(accumulator, 0))
    tl.store(sums + OUTPUTS, tl.sum(accumulator * accumulator, 0))


@triton.jit(do_not_specialize=["pixel_count", "height", "width"])
def weight_gradient_kernel(  # type: ignore[no-untyped-def]
    images, dy, partial_sums, pixel_count, height, width,
    PAIR: tl.constexpr, ALIGN: tl.constexpr, OUTPUTS: tl.constexpr, PIXELS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Each program accumulates DEPTH columns of the weight gradient over a strided subset of the pixels."""
    depth, output = tl.program_id(0) * DEPTH + tl.arange(0, DEPTH), tl.arange(0, OUTPUTS)
    accumulator = tl.zeros([OUTPUTS, DEPTH], tl.float32)
    for start in range(tl.program_id(1) * PIXELS, pixel_count, tl.num_programs(1) * PIXELS):
        pixel = start + tl.arange(0, PIXELS)
        gradient = tl.load(
            dy + pixel.to(tl.int64)[None, :] * OUTPUTS + output[:, None], (pixel < pixel_count)[None, :], other=0.0
        )
        accumulator = tl.dot(
            gradient, _load_patches(images, pixel, depth, pixel_count, height, width, PAIR, ALIGN), accumulator
        )
    partial_sums += (tl.program_id(1) * OUTPUTS + output[:, None]) * (28 * PAIR) + depth[None, :]
    tl.store(partial_sums, accumulator, (depth < 28 * PAIR)[None, :])


def _get_launch_arguments(images: Tensor, y: Tensor, tiling: PatchTiling) -> dict[str, int]:
    pair, (batch_size, output_count, height, width) = 2 * images.shape[1], y.shape
    sizes = {"pixel_count": batch_size * height * width, "height": height, "width": width}
    constants = {
        "PAIR": pair,
        "ALIGN": math.gcd(pair, 8),
        "OUTPUTS": output_count,
        "PIXELS": tiling.pixel_count,
        "DEPTH": tiling.depth,
    }
    return sizes | constants | {"num_warps": tiling.warp_count, "num_stages": tiling.stage_count}


def run_forward(images: Tensor, taps: Tensor, y: Tensor, sums: Tensor, tiling: PatchTiling) -> None:
    """Fill `y` [B,K,H/2,W/2] and `sums` [parts,2,K] from channels-last `images` and `taps` [K,7,8,C]."""
    with torch.cuda.device_of(images):
        forward_kernel[(len(sums),)](images, taps, y, sums, **_get_launch_arguments(images, y, tiling))


def compute_weight_gradient(images: Tensor, dy: Tensor, tiling: PatchTiling) -> Tensor:
    """Return partial sums [parts,K,7,8,C] of the weight gradient, for channels-last `images` and `dy`."""
    block_count = triton.cdiv(56 * images.shape[1], tiling.depth)
    partial_sums = images.new_empty(
        (triton.cdiv(PROGRAM_COUNT, block_count), dy.shape[1], 7, 8, images.shape[1]), dtype=torch.float32
    )
    with torch.cuda.device_of(images):
        weight_gradient_kernel[(block_count, len(partial_sums))](
            images, dy, partial_sums, **_get_launch_arguments(images, dy, tiling)
        )
    return partial_sums
