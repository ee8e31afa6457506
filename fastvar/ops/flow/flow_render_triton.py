"""The GPU kernels of `flow_render`: one computes each stack's motion crop, and one resamples and normalizes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastvar.ops.flow import flow_records, render_settings

CROP_WARP_COUNT = 8
RESAMPLE_WARP_COUNT = 4
RESAMPLE_BLOCK_SIZE = 512  # flow vectors that one program writes
MAX_CELL_BLOCK_SIZE = 8192

_SPEED_STRIDE = tl.constexpr(flow_records.SPEED_STRIDE)
_RECORD_ALIGNMENT = tl.constexpr(flow_records.RECORD_ALIGNMENT)
_PARAMETER_COUNT = tl.constexpr(render_settings.PARAMETER_COUNT)
_CROP_DEVIATIONS = tl.constexpr(render_settings.CROP_DEVIATIONS)
_NOISE_FRACTION = tl.constexpr(render_settings.NOISE_FRACTION)
_UNIFORM_WEIGHT = tl.constexpr(render_settings.UNIFORM_WEIGHT)
_MIN_ZOOM_FRACTION = tl.constexpr(render_settings.MIN_ZOOM_FRACTION)


@triton.jit
def _load_float(pointer):  # type: ignore[no-untyped-def]
    return tl.load(pointer).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _load_speeds(speed_maps, plan, cells, cell_count, FIELD_COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the mean over the stack's speed maps at `cells`, and 0 from `cell_count` on."""
    total = tl.zeros(cells.shape, tl.float32)
    for field in tl.static_range(FIELD_COUNT):
        total += tl.load(speed_maps + (tl.load(plan + field) >> 2) + cells, cells < cell_count, other=0.0)
    return total / FIELD_COUNT


@triton.jit
def _count_below(speeds, cells, cell_count, limit_bits):  # type: ignore[no-untyped-def]
    """Non-negative floats are ordered like their bit patterns."""
    return tl.sum(((speeds.to(tl.int32, bitcast=True) < limit_bits) & (cells < cell_count)).to(tl.int32))


@triton.jit
def _find_max_below(speeds, limit_bits):  # type: ignore[no-untyped-def]
    return tl.max(tl.where(speeds.to(tl.int32, bitcast=True) < limit_bits, speeds, 0.0))


@triton.jit
def _compute_cell_weights(speeds, cells, cell_count, column_count, median, threshold):  # type: ignore[no-untyped-def]
    """Return each cell's weight and its x and y in pixels."""
    weights = tl.where(cells < cell_count, tl.maximum(speeds - median - threshold, 0.0) + _UNIFORM_WEIGHT, 0.0)
    x = (cells % column_count * _SPEED_STRIDE).to(tl.float32) + 0.5
    y = (cells // column_count * _SPEED_STRIDE).to(tl.float32) + 0.5
    return weights, x, y


@triton.jit
def _store_edges(edges, center, region, start, stop, extent, limit):  # type: ignore[no-untyped-def]
    low = tl.maximum(tl.minimum(center + region * (start + stop - 1) / 2 - extent / 2, limit - extent), 0.0)
    high = tl.minimum(low + extent, limit)
    tl.store(edges, tl.where(start > stop, high, low))
    tl.store(edges + 2, tl.where(start > stop, low, high))


@triton.jit(do_not_specialize_on_alignment=["plans"])
def motion_crop_kernel(  # type: ignore[no-untyped-def]
    memory, plans, boxes, focus_scale,
    FIELD_COUNT: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """One program per stack. The first BLOCK_SIZE cells stay in registers; any others are reloaded in each pass."""
    stack = tl.program_id(0).to(tl.int64)
    plan = plans + stack * (FIELD_COUNT + _PARAMETER_COUNT)
    width, height = tl.load(plan + FIELD_COUNT).to(tl.int32), tl.load(plan + FIELD_COUNT + 1).to(tl.int32)
    column_count = tl.maximum(tl.cdiv(width, _SPEED_STRIDE), 1)
    cell_count = column_count * tl.cdiv(height, _SPEED_STRIDE)
    speed_maps = memory + tl.cdiv(2 * width * height, _RECORD_ALIGNMENT) * (_RECORD_ALIGNMENT // 4)
    cells = tl.arange(0, BLOCK_SIZE)
    speeds = _load_speeds(speed_maps, plan, cells, cell_count, FIELD_COUNT)

    # Bisect on the bit pattern for the upper middle value, and count the values below it.
    upper_bits, below_count = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    bit = tl.full([], 1 << 30, tl.int32)
    while bit > 0:
        count = _count_below(speeds, cells, cell_count, upper_bits | bit)
        for first in range(BLOCK_SIZE, cell_count, BLOCK_SIZE):
            block = _load_speeds(speed_maps, plan, first + cells, cell_count, FIELD_COUNT)
            count += _count_below(block, first + cells, cell_count, upper_bits | bit)
        upper_bits = tl.where(count <= cell_count // 2, upper_bits | bit, upper_bits)
        below_count = tl.where(count <= cell_count // 2, count, below_count)
        bit = bit >> 1
    max_below, max_speed = _find_max_below(speeds, upper_bits), tl.max(speeds)
    for first in range(BLOCK_SIZE, cell_count, BLOCK_SIZE):
        block = _load_speeds(speed_maps, plan, first + cells, cell_count, FIELD_COUNT)
        max_below = tl.maximum(max_below, _find_max_below(block, upper_bits))
        max_speed = tl.maximum(max_speed, tl.max(block))
    upper = upper_bits.to(tl.float32, bitcast=True)
    median = (upper + tl.where(below_count > (cell_count - 1) // 2, max_below, upper)) / 2
    threshold = (max_speed - median) * _NOISE_FRACTION

    weights, x, y = _compute_cell_weights(speeds, cells, cell_count, column_count, median, threshold)
    total, sum_x, sum_y = tl.sum(weights), tl.sum(weights * x), tl.sum(weights * y)
    for first in range(BLOCK_SIZE, cell_count, BLOCK_SIZE):
        block = _load_speeds(speed_maps, plan, first + cells, cell_count, FIELD_COUNT)
        block, block_x, block_y = _compute_cell_weights(
            block, first + cells, cell_count, column_count, median, threshold
        )
        total += tl.sum(block)
        sum_x += tl.sum(block * block_x)
        sum_y += tl.sum(block * block_y)
    total = tl.maximum(total, _UNIFORM_WEIGHT)
    center_x, center_y = sum_x / total, sum_y / total
    squares_x = tl.sum(weights * (x - center_x) * (x - center_x))
    squares_y = tl.sum(weights * (y - center_y) * (y - center_y))
    for first in range(BLOCK_SIZE, cell_count, BLOCK_SIZE):
        block = _load_speeds(speed_maps, plan, first + cells, cell_count, FIELD_COUNT)
        block, block_x, block_y = _compute_cell_weights(
            block, first + cells, cell_count, column_count, median, threshold
        )
        squares_x += tl.sum(block * (block_x - center_x) * (block_x - center_x))
        squares_y += tl.sum(block * (block_y - center_y) * (block_y - center_y))

    limit_x, limit_y = tl.maximum(width, 1).to(tl.float32), tl.maximum(height, 1).to(tl.float32)
    max_zoom = tl.minimum(limit_x / WIDTH, limit_y / HEIGHT)
    spread = tl.maximum(tl.sqrt(squares_x / total) / WIDTH, tl.sqrt(squares_y / total) / HEIGHT)
    zoom = tl.minimum(tl.maximum(spread * _CROP_DEVIATIONS, max_zoom * _MIN_ZOOM_FRACTION), max_zoom) * focus_scale
    left, top = _load_float(plan + FIELD_COUNT + 2), _load_float(plan + FIELD_COUNT + 3)
    right, bottom = _load_float(plan + FIELD_COUNT + 4), _load_float(plan + FIELD_COUNT + 5)
    extent_x, extent_y = zoom * WIDTH * tl.abs(right - left), zoom * HEIGHT * tl.abs(bottom - top)
    overshoot = tl.maximum(tl.maximum(extent_x / limit_x, extent_y / limit_y), 1.0)
    _store_edges(boxes + 4 * stack, center_x, zoom * WIDTH, left, right, extent_x / overshoot, limit_x)
    _store_edges(boxes + 4 * stack + 1, center_y, zoom * HEIGHT, top, bottom, extent_y / overshoot, limit_y)


@triton.jit
def _configure_filter(start, stop, positions, source_count, OUTPUT_COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return each output's center and first tap, and the filter's radius and tap count."""
    step = (stop - start) / OUTPUT_COUNT
    radius = tl.maximum(tl.abs(step), 1.0)
    centers = start + (positions.to(tl.float32) + 0.5) * step - 0.5
    centers = tl.maximum(tl.minimum(centers, (source_count - 1).to(tl.float32)), 0.0)
    tap_count = tl.minimum(tl.ceil(2 * radius).to(tl.int32), source_count)
    first_taps = tl.maximum(tl.minimum(tl.floor(centers - radius).to(tl.int32) + 1, source_count - tap_count), 0)
    return centers, first_taps, radius, tap_count


@triton.jit(do_not_specialize_on_alignment=["plans"])
def resample_kernel(  # type: ignore[no-untyped-def]
    memory, plans, boxes, output, mean_x, mean_y, std_x, std_y,
    FIELD_COUNT: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, HAS_BOXES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Each lane computes both components of one output vector. `memory` points to 16-bit (x, y) pairs."""
    VECTOR_COUNT: tl.constexpr = HEIGHT * WIDTH * FIELD_COUNT
    BLOCK_COUNT: tl.constexpr = (VECTOR_COUNT + BLOCK_SIZE - 1) // BLOCK_SIZE
    stack = (tl.program_id(0) // BLOCK_COUNT).to(tl.int64)
    vectors = tl.program_id(0) % BLOCK_COUNT * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    plan = plans + stack * (FIELD_COUNT + _PARAMETER_COUNT)
    width, height = tl.load(plan + FIELD_COUNT).to(tl.int32), tl.load(plan + FIELD_COUNT + 1).to(tl.int32)
    left, top = _load_float(plan + FIELD_COUNT + 2), _load_float(plan + FIELD_COUNT + 3)
    right, bottom = _load_float(plan + FIELD_COUNT + 4), _load_float(plan + FIELD_COUNT + 5)
    gain, is_flipped = _load_float(plan + FIELD_COUNT + 6), left > right
    if HAS_BOXES:
        left, top = tl.load(boxes + 4 * stack), tl.load(boxes + 4 * stack + 1)
        right, bottom = tl.load(boxes + 4 * stack + 2), tl.load(boxes + 4 * stack + 3)
    else:
        left, top, right, bottom = left * width, top * height, right * width, bottom * height

    # Taps are clamped to the field, so lanes past the last vector need no load mask.
    pixels = vectors // FIELD_COUNT
    center_x, first_x, radius_x, tap_count_x = _configure_filter(left, right, pixels % WIDTH, width, WIDTH)
    center_y, first_y, radius_y, tap_count_y = _configure_filter(top, bottom, pixels // WIDTH, height, HEIGHT)
    source = memory + (tl.load(plan + vectors % FIELD_COUNT) >> 1) + (first_y * width + first_x)
    distance_x, distance_y = first_x.to(tl.float32) - center_x, first_y.to(tl.float32) - center_y
    sum_x, sum_y = tl.zeros([BLOCK_SIZE], tl.float32), tl.zeros([BLOCK_SIZE], tl.float32)
    total = tl.zeros([BLOCK_SIZE], tl.float32)
    for row in range(tap_count_y):
        row_weight = tl.maximum(radius_y - tl.abs(distance_y + row), 0.0)
        for column in range(tap_count_x):
            weight = row_weight * tl.maximum(radius_x - tl.abs(distance_x + column), 0.0)
            pair = tl.load(source + (row * width + column)).to(tl.int32)
            sum_x += weight * (pair & 255).to(tl.float32)
            sum_y += weight * ((pair >> 8) & 255).to(tl.float32)
            total += weight
    inverse_total = 1.0 / tl.maximum(total, 1e-6)
    value_x, value_y = sum_x * inverse_total, sum_y * inverse_total
    value_x = (tl.where(is_flipped, 255 - value_x, value_x) - mean_x) * (gain / std_x)
    value_y = (value_y - mean_y) * (gain / std_y)
    target = output + stack * (2 * VECTOR_COUNT) + (2 * vectors[:, None] + tl.arange(0, 2)[None, :])
    tl.store(target, tl.join(value_x, value_y).to(output.dtype.element_ty), vectors[:, None] < VECTOR_COUNT)


def get_cell_block_size(settings: render_settings.RenderSettings) -> int:
    """Return a block size that holds the speed map of a field twice as wide as the region that boxes refer to."""
    region_area = settings.size[0] * settings.size[1] * settings.focus_scale**2
    cell_count = round(2 * region_area / flow_records.SPEED_STRIDE**2)
    return min(MAX_CELL_BLOCK_SIZE, triton.next_power_of_2(max(32 * CROP_WARP_COUNT, cell_count)))


def render_stacks(memory: Tensor, plans: Tensor, settings: render_settings.RenderSettings, output: Tensor) -> None:
    """Fill `output`, contiguous [S, H, W, 2L], on the current stream and without synchronizing."""
    stack_count, height, width, channel_count = output.shape
    shape = {"FIELD_COUNT": channel_count // 2, "WIDTH": width, "HEIGHT": height}
    boxes = torch.empty((stack_count, 4), dtype=torch.float32, device=output.device)
    block_count = triton.cdiv(height * width * channel_count // 2, RESAMPLE_BLOCK_SIZE)
    with torch.cuda.device_of(output):
        if settings.focus_scale:
            motion_crop_kernel[(stack_count,)](
                memory.view(torch.float32), plans, boxes, float(settings.focus_scale),
                **shape, BLOCK_SIZE=get_cell_block_size(settings), num_warps=CROP_WARP_COUNT,
            )  # fmt: skip
        resample_kernel[(stack_count * block_count,)](
            memory.view(torch.int16), plans, boxes, output, *map(float, settings.mean + settings.std),
            **shape, HAS_BOXES=bool(settings.focus_scale), BLOCK_SIZE=RESAMPLE_BLOCK_SIZE,
            num_warps=RESAMPLE_WARP_COUNT,
        )  # fmt: skip
