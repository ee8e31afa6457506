"""A stride-1 convolution as one matrix product on tensor cores, which also sums its output and its squares.

A row of the product is a pixel and its depth is (tap, channel). Rows are gathered from the channels-last frames in
place, so neither the clip nor its patches are ever copied.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastvar.ops.core.tilings import ProductTiling
from fastvar.ops.tuning.signature import is_tf32_allowed


@triton.jit(do_not_specialize=["pixel_count", "frame_count", "height", "width"])
def convolve_kernel(  # type: ignore[no-untyped-def]
    x, weight, bias, y, sums,
    pixel_count, frame_count, height, width, pixel_stride, channel_count, output_count,
    TIME_TAPS: tl.constexpr, KERNEL_SIZE: tl.constexpr, PRECISION: tl.constexpr,
    PIXELS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Each program writes PIXELS × OUTPUTS values of `y`, and their column sums."""
    # Adjacent programs share their pixels, which then come from the L2 cache.
    column_block_count = tl.cdiv(output_count, OUTPUTS)
    part = tl.program_id(0) // column_block_count
    output = tl.program_id(0) % column_block_count * OUTPUTS + tl.arange(0, OUTPUTS)
    first_pixel = part * PIXELS
    pixel = first_pixel + tl.arange(0, PIXELS)
    x += first_pixel.to(tl.int64) * pixel_stride
    y += first_pixel.to(tl.int64) * output_count

    # A bit for each tap that falls inside the clip.
    column, row, frame = pixel % width, pixel // width % height, pixel // (width * height) % frame_count
    valid_tap_bits = tl.zeros([PIXELS], tl.int32)
    for bit in tl.static_range(TIME_TAPS * KERNEL_SIZE * KERNEL_SIZE):
        t = frame + (bit // (KERNEL_SIZE * KERNEL_SIZE) - TIME_TAPS // 2)
        i = row + (bit // KERNEL_SIZE % KERNEL_SIZE - KERNEL_SIZE // 2)
        j = column + (bit % KERNEL_SIZE - KERNEL_SIZE // 2)
        valid = (pixel < pixel_count) & (t >= 0) & (t < frame_count) & (i >= 0) & (i < height) & (j >= 0) & (j < width)
        valid_tap_bits |= valid.to(tl.int32) << bit

    # Pixels that all lie in a clip's first or last frame skip the taps that read only padding.
    frame_depth = KERNEL_SIZE * KERNEL_SIZE * channel_count
    begin, end = 0, TIME_TAPS * frame_depth
    if TIME_TAPS == 3:
        begin = tl.where(tl.max(frame) == 0, frame_depth, 0)
        end = tl.where(tl.min(frame) == frame_count - 1, 2 * frame_depth, end)

    rows = tl.arange(0, PIXELS) * pixel_stride
    filters = weight + output * (TIME_TAPS * frame_depth)
    accumulator = tl.zeros([PIXELS, OUTPUTS], tl.float32)
    for step in range(begin // DEPTH, tl.cdiv(end, DEPTH)):
        depth = step * DEPTH + tl.arange(0, DEPTH)
        if TIME_TAPS * KERNEL_SIZE == 1:
            offset = depth
            patch_mask = (pixel < pixel_count)[:, None] & (depth < channel_count)[None, :]
        else:
            tap = depth // channel_count
            shift = (
                (tap // (KERNEL_SIZE * KERNEL_SIZE) - TIME_TAPS // 2) * height
                + tap // KERNEL_SIZE % KERNEL_SIZE
                - KERNEL_SIZE // 2
            )
            offset = (shift * width + tap % KERNEL_SIZE - KERNEL_SIZE // 2) * pixel_stride + depth % channel_count
            patch_mask = (valid_tap_bits[:, None] >> tl.minimum(tap, 31)[None, :]) & 1 != 0
        patches = tl.load(x + (rows[:, None] + offset[None, :]), patch_mask, other=0.0)
        weight_mask = (depth < TIME_TAPS * frame_depth)[:, None] & (output < output_count)[None, :]
        taps = tl.load(filters[None, :] + depth[:, None], weight_mask, other=0.0)
        accumulator = tl.dot(patches, taps, accumulator, input_precision=PRECISION)

    if bias is not None:
        accumulator += tl.load(bias + output, output < output_count, other=0.0).to(tl.float32)[None, :]
    result = accumulator.to(y.dtype.element_ty)
    output_mask = (pixel < pixel_count)[:, None] & (output < output_count)[None, :]
    tl.store(y + (tl.arange(0, PIXELS)[:, None] * output_count + output[None, :]), result, output_mask)
    stored = tl.where((pixel < pixel_count)[:, None], result.to(tl.float32), 0.0)
    sums += part.to(tl.int64) * 2 * output_count + output
    tl.store(sums, tl.sum(stored, 0), output < output_count)
    tl.store(sums + output_count, tl.sum(stored * stored, 0), output < output_count)


def scale_depth(tiling: ProductTiling, dtype: torch.dtype) -> ProductTiling:
    """Return `tiling`, which is for 16-bit elements, with the same bytes of depth in `dtype`."""
    return tiling._replace(depth=tiling.depth * 2 // dtype.itemsize)


def run_forward(
    rows: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, sums: Tensor, tiling: ProductTiling
) -> None:
    """Fill `y` [B,K,...] and `sums` [parts,2,K] from `rows`, the input as [pixels,C]."""
    tiling, output_count = scale_depth(tiling, weight.dtype), len(weight)
    time_taps, kernel_size, _ = (1, *weight.shape[2:])[-3:]
    # Float32 follows cuDNN's setting, so that the fused and reference kernels are equally precise.
    allows_tf32 = rows.dtype != torch.float32 or is_tf32_allowed(rows.dtype)
    with torch.cuda.device_of(rows):
        convolve_kernel[(len(sums) * triton.cdiv(output_count, tiling.output_count),)](
            rows, weight, bias, y, sums,
            len(rows), *(1, *y.shape[2:])[-3:], rows.stride(0), rows.shape[1], output_count,
            time_taps, kernel_size, "tf32" if allows_tf32 else "ieee", *tiling[:3],
            num_warps=tiling.warp_count, num_stages=tiling.stage_count,
        )  # fmt: skip
