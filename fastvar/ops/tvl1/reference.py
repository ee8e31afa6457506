"""TV-L1 in plain PyTorch, with the equations of OpenCV's CUDA `OpticalFlowDual_TVL1`, which denseflow runs."""

import torch
from torch import Tensor
from torch.nn import functional

TAU, LAMBDA, THETA = 0.25, 0.15, 0.3
LEVEL_RATIO = 1.25
MIN_LEVEL_SIZE = 16
MIN_SQUARED_GRADIENT = 1.19e-7  # a squared gradient below this gives no direction


def solve_tvl1_reference(
    first: Tensor, second: Tensor, scales: int, warps: int, iterations: int, epsilon: float
) -> Tensor:
    """`solver.solve_tvl1` in PyTorch operators, for frames on a 0–255 scale."""
    flow = first.new_empty((len(first), 2, *first.shape[1:]), dtype=torch.float32)
    for index in range(len(first)):
        levels = _build_pyramid(torch.stack([first[index], second[index]]).float(), scales)
        flow_field = torch.zeros_like(levels[-1])
        for images in reversed(levels):
            if flow_field.shape != images.shape:
                (_, height, width), (_, old_height, old_width) = images.shape, flow_field.shape
                flow_field = LEVEL_RATIO * _resize_planes(
                    flow_field, (height, width), (old_height / height, old_width / width)
                )
            flow_field = _solve_level(images, flow_field, warps, iterations, epsilon)
        flow[index] = flow_field
    return flow


def _build_pyramid(images: Tensor, scales: int) -> list[Tensor]:
    levels = [images]
    while len(levels) < scales:
        height, width = (round(size / LEVEL_RATIO) for size in levels[-1].shape[1:])
        if min(height, width) < MIN_LEVEL_SIZE:
            break
        levels.append(_resize_planes(levels[-1], (height, width), (LEVEL_RATIO, LEVEL_RATIO)))
    return levels


def _resize_planes(planes: Tensor, size: tuple[int, int], ratios: tuple[float, float]) -> Tensor:
    """Bilinear, with output index i read at ratio·i."""
    for axis, length, ratio in zip((1, 2), size, ratios, strict=True):
        position = torch.arange(length, dtype=planes.dtype, device=planes.device) * ratio
        low, high = (planes.index_select(axis, (position.long() + k).clamp_max(planes.shape[axis] - 1)) for k in (0, 1))
        planes = low + position.frac().view((-1, 1) if axis == 1 else -1) * (high - low)
    return planes


def _solve_level(images: Tensor, flow: Tensor, warps: int, iterations: int, epsilon: float) -> Tensor:
    first, second = images
    padded = functional.pad(second[None], (1, 1, 1, 1), mode="replicate")[0]
    planes = torch.stack(
        [second, (padded[1:-1, 2:] - padded[1:-1, :-2]) / 2, (padded[2:, 1:-1] - padded[:-2, 1:-1]) / 2]
    )
    px, py = torch.zeros_like(flow), torch.zeros_like(flow)
    threshold = epsilon**2 * first.numel()
    for _ in range(warps):
        warped = _warp_planes(planes, flow)
        gradient = warped[1:]
        squared_gradient = gradient.square().sum(0)
        constant = warped[0] - first - (gradient * flow).sum(0)
        error_estimate = 0.0
        for iteration in range(iterations):
            step = _compute_data_step(constant + (gradient * flow).sum(0), squared_gradient)
            previous, flow = flow, flow + step * gradient + THETA * _compute_divergence(px, py)
            dx, dy = flow.diff(dim=2, append=flow[:, :, -1:]), flow.diff(dim=1, append=flow[:, -1:])
            norm = 1 + TAU / THETA * torch.hypot(dx, dy)
            px, py = (px + TAU / THETA * dx) / norm, (py + TAU / THETA * dy) / norm
            if epsilon > 0 and iteration % 2 == 1 and error_estimate < threshold:
                error_estimate = (flow - previous).square().sum().item()
                if error_estimate <= threshold:
                    break
            else:
                error_estimate -= threshold
    return flow


def _compute_data_step(residual: Tensor, squared_gradient: Tensor) -> Tensor:
    limit = LAMBDA * THETA
    unclamped = torch.where(squared_gradient > MIN_SQUARED_GRADIENT, -residual / squared_gradient, 0)
    return torch.where(residual.abs() > limit * squared_gradient, -limit * residual.sign(), unclamped)


def _compute_divergence(px: Tensor, py: Tensor) -> Tensor:
    return px - functional.pad(px[:, :, :-1], (1, 0)) + py - functional.pad(py[:, :-1], (0, 0, 1, 0))


def _warp_planes(planes: Tensor, flow: Tensor) -> Tensor:
    """Cubic samples at x + flow. Taps outside the image take the nearest pixel."""
    _, height, width = planes.shape
    columns = _compute_cubic_taps(torch.arange(width, device=flow.device) + flow[0], width)
    rows = _compute_cubic_taps(torch.arange(height, device=flow.device)[:, None] + flow[1], height)
    warped = torch.zeros_like(planes)
    for y, row_weight in rows:
        for x, column_weight in columns:
            warped += row_weight * column_weight * planes.flatten(1)[:, y * width + x]
    return warped


def _compute_cubic_taps(position: Tensor, size: int, a: float = -0.5) -> list[tuple[Tensor, Tensor]]:
    taps = []
    for offset in (-1, 0, 1, 2):
        index = position.floor() + offset
        t = (position - index).abs()
        weight = ((a + 2) * t - (a + 3)) * t * t + 1 if offset in (0, 1) else a * (((t - 5) * t + 8) * t - 4)
        taps.append((index.long().clamp(0, size - 1), weight))
    return taps
