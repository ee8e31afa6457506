"""Renders stacks of flow records as network input: gather, motion crop, resize, flip, gain and normalization.

    output[s, y, x, 2l + c] = gain · (resized[s, l, y, x, c] − mean[c]) / std[c]

`resized` is a box of each field under a triangle filter that widens when shrinking: bilinear with antialiasing. A box
with left > right is flipped, and its x component becomes 255 − x.

The plan of a stack of L fields is a row of L + 7 int64 values:

    L record offsets, in bytes from the start of `memory` | field width, height | left, top, right, bottom | gain

The last five are float64 bit patterns. The box is in fractions of the field or, with a motion crop, of a region around
the motion. A row of zeros renders zeros. The kernels accept offsets that lead outside `memory`, to any other allocation
that its device can read, so a captured CUDA graph can render records that were allocated later. The reference does not.
"""

import numpy as np
import torch
from torch import Tensor

from fastvar.ops.core import extension
from fastvar.ops.dispatch import Operation
from fastvar.ops.flow.flow_records import (
    SPEED_STRIDE,
    build_records_reference,
    compute_median,
    get_speed_map_bytes,
    get_speed_map_size,
)
from fastvar.ops.flow.render_settings import (
    CROP_DEVIATIONS,
    MIN_ZOOM_FRACTION,
    NOISE_FRACTION,
    PARAMETER_COUNT,
    UNIFORM_WEIGHT,
    RenderSettings,
)


def pack_plans(offsets: np.ndarray, sizes: np.ndarray, boxes: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return int64 [..., L + 7] from `offsets` [..., L], `sizes` [..., 2], `boxes` [..., 4] and `gains` [...].

    The leading axes are broadcast.
    """
    shape = np.broadcast_shapes(offsets.shape[:-1], sizes.shape[:-1], boxes.shape[:-1], gains.shape)
    plans = np.empty((*shape, offsets.shape[-1] + PARAMETER_COUNT), np.int64)
    plans[..., :-7], plans[..., -7:-5] = offsets, sizes
    plans.view(np.float64)[..., -5:-1], plans.view(np.float64)[..., -1] = boxes, gains
    return plans


def render_reference(memory: Tensor, plans: Tensor, settings: RenderSettings) -> Tensor:
    """Render `plans`, int64 [S, L + 7], from `memory`, uint8 [bytes], to [S, H, W, 2L]."""
    output = _allocate_output(plans, settings).zero_()
    sizes = plans[:, -7:-5]
    for width, height in {tuple(size) for size in sizes.tolist()} - {(0, 0)}:
        rows = ((sizes[:, 0] == width) & (sizes[:, 1] == height)).nonzero()[:, 0]
        with torch.autocast(memory.device.type, enabled=False):
            output[rows] = _render_same_size(memory, plans[rows], (width, height), settings).to(output.dtype)
    return output


def _render_same_size(memory: Tensor, plans: Tensor, size: tuple[int, int], settings: RenderSettings) -> Tensor:
    width, height = size
    offsets, parameters = plans[:, :-7], plans[:, -5:].contiguous().view(torch.float64)
    boxes, gains = parameters[:, :4].unflatten(1, (2, 2)), parameters[:, 4]
    is_flipped = boxes[:, 0, 0] > boxes[:, 1, 0]
    if settings.focus_scale:
        speed_bytes = get_speed_map_bytes(size)
        speed_maps = memory.unfold(0, speed_bytes.stop - speed_bytes.start, 1)[offsets + speed_bytes.start]
        speeds = speed_maps.contiguous().view(torch.float32).mean(1).unflatten(1, get_speed_map_size(size)[::-1])
        boxes = compute_motion_crops(speeds, boxes, size, settings)
    else:
        boxes = boxes * boxes.new_tensor(size)
    fields = memory.unfold(0, 2 * width * height, 1)[offsets].unflatten(2, (height, width, 2)).float()
    horizontal, vertical = (_build_filter(boxes[..., axis], settings.size[axis], size[axis]) for axis in (0, 1))
    resized = torch.einsum("sxw,slywc->syxlc", horizontal, torch.einsum("syh,slhwc->slywc", vertical, fields))
    resized[..., 0] = torch.where(is_flipped.view(-1, 1, 1, 1), 255 - resized[..., 0], resized[..., 0])
    normalized = (resized - resized.new_tensor(settings.mean)) / resized.new_tensor(settings.std)
    return normalized.flatten(3) * gains.float().view(-1, 1, 1, 1)


def compute_motion_crops(speeds: Tensor, boxes: Tensor, size: tuple[int, int], settings: RenderSettings) -> Tensor:
    """Move and scale each box to the region of motion in its stack, so that actors have similar positions and sizes.

    Args:
        speeds: The mean speed map of each stack, [S, rows, columns].
        boxes: [S, 2, 2] as ((left, top), (right, bottom)), in fractions of the region around the motion.
        size: Field width and height.
        settings: Gives the region's shape and scale.

    Returns:
        float64 [S, 2, 2] in pixels of the field. A flipped box stays flipped.
    """
    speeds = speeds - compute_median(speeds.flatten(1)).view(-1, 1, 1)
    weights = (speeds - NOISE_FRACTION * speeds.amax((1, 2), keepdim=True)).clamp(min=0).double() + UNIFORM_WEIGHT
    weights /= weights.sum((1, 2), keepdim=True)
    center, deviation = torch.stack([_compute_moments(weights.sum(1)), _compute_moments(weights.sum(2))], -1)

    field_size, crop_size = boxes.new_tensor(size), boxes.new_tensor(settings.size)
    max_zoom = min(size[0] / settings.size[0], size[1] / settings.size[1])
    zoom = (CROP_DEVIATIONS * deviation / crop_size).amax(1, keepdim=True).clamp(MIN_ZOOM_FRACTION * max_zoom, max_zoom)
    region = crop_size * zoom * settings.focus_scale
    extent = region * (boxes[:, 1] - boxes[:, 0]).abs()
    extent /= (extent / field_size).amax(1, keepdim=True).clamp(min=1)
    middle = center + region * (boxes.sum(1) - 1) / 2
    corner = (middle - extent / 2).minimum(field_size - extent).clamp(min=0)
    crops = torch.stack([corner, (corner + extent).minimum(field_size)], 1)
    return torch.where(boxes[:, :1] > boxes[:, 1:], crops.flip(1), crops)


def _compute_moments(weights: Tensor) -> Tensor:
    """Return the mean and standard deviation, [2, S] in pixels, of distributions [S, cells] along one axis."""
    positions = torch.arange(weights.shape[1], device=weights.device) * SPEED_STRIDE + 0.5
    mean = (weights * positions).sum(1)
    return torch.stack([mean, (weights * (positions - mean[:, None]).square()).sum(1).sqrt()])


def _build_filter(edges: Tensor, output_count: int, source_count: int) -> Tensor:
    """Return weights [S, output_count, source_count] for `edges`, the start and stop [S, 2] in source pixels."""
    outputs, sources = (torch.arange(count, device=edges.device) for count in (output_count, source_count))
    step = (edges[:, 1:] - edges[:, :1]) / output_count
    centers = (edges[:, :1] + (outputs + 0.5) * step - 0.5).clamp(0, source_count - 1)
    weights = (step.abs().clamp(min=1)[..., None] - (sources - centers[..., None]).abs()).clamp(min=0)
    return (weights / weights.sum(2, keepdim=True)).float()


def _allocate_output(plans: Tensor, settings: RenderSettings) -> Tensor:
    channel_count = 2 * (plans.shape[1] - PARAMETER_COUNT)
    return plans.new_empty((len(plans), settings.size[1], settings.size[0], channel_count), dtype=settings.dtype)


def _run_kernel(memory: Tensor, plans: Tensor, settings: RenderSettings) -> Tensor:
    if plans.dtype != torch.int64 or plans.dim() != 2 or plans.shape[1] <= PARAMETER_COUNT:
        raise ValueError(f"plans must be int64 [S, L + {PARAMETER_COUNT}], not {plans.dtype} {list(plans.shape)}")
    if plans.device != memory.device:
        raise ValueError(f"plans are on {plans.device}, but the flow records are on {memory.device}")
    plans, output = plans.contiguous(), _allocate_output(plans, settings)
    if memory.is_cpu:
        extension.call("flow_render", memory, plans, settings.focus_scale, *settings.mean, *settings.std, output)
    elif len(plans):
        from fastvar.ops.flow import flow_render_triton

        flow_render_triton.render_stacks(memory, plans, settings, output)
    return output


def _create_example(generator: torch.Generator, dtype: torch.dtype) -> tuple[Tensor, Tensor, RenderSettings]:
    """Stacks of the default recipe's shape from fields of two sizes, with moving patches, flips and gains."""
    records, plans, first_offset = [], [], 0
    for width, height in ((171, 128), (128, 301)):
        fields = torch.randint(120, 136, (12, 2, height, width), generator=generator, dtype=dtype)
        fields[:, :, 20:70, 60:125] = torch.randint(256, (12, 2, 50, 65), generator=generator, dtype=dtype)
        records.append(build_records_reference(fields, True))
        offsets = first_offset + records[-1].shape[1] * torch.randint(12, (2, 10), generator=generator).numpy()
        boxes = np.array([[0.1, 0.0, 0.7, 0.66], [1.0, 0.0, 0.0, 1.0]])
        plans.append(pack_plans(offsets, np.array([width, height]), boxes, np.array([1.0, 1.3])))
        first_offset += records[-1].numel()
    memory = torch.cat([block.flatten() for block in records])
    return memory, torch.from_numpy(np.concatenate(plans)), RenderSettings((96, 96), 4 / 3, (127.5, 120), (57.6, 50))


# It is not timed: the reference synchronizes, so it cannot be part of a CUDA graph.
RENDER_FLOW = Operation(
    "flow_render", _run_kernel, render_reference, _create_example, {torch.uint8: 1e-4}, gpu_path="triton"
)
