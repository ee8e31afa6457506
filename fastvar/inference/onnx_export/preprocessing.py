"""The test plan and the augment kernel of an RGB stream, in tensor operations that hold for any input size."""

import torch
from torch import Tensor

from fastvar.config.data import DataConfig
from fastvar.data.samplers import CENTER_OFFSET, CROP_OFFSETS, count_views, get_clips_shape
from fastvar.structures.normalization import Normalization


def preprocess_frames(frames: Tensor, config: DataConfig, normalization: Normalization) -> Tensor:
    """Return the float32 test clips [views,N,3,h,w] of one video's uint8 RGB `frames` [T,H,W,3]."""
    timesteps, rows, columns = (torch.arange(frames.shape[axis]) for axis in range(3))
    frame_count, height, width = map(_count_positions, (timesteps, rows, columns))
    pixels = frames.index_select(0, _sample_frame_indices(frame_count, config)).permute(0, 3, 1, 2).float()
    crop_width, crop_height = config.crop_size
    resized_width, resized_height = _compute_resized_size(width.float(), height.float(), config)
    views = []
    for x_offset, y_offset in [CENTER_OFFSET] if config.test_views == 1 else CROP_OFFSETS[:5]:
        row_filter = _compute_filter(rows, resized_height, crop_height, y_offset)
        column_filter = _compute_filter(columns, resized_width, crop_width, x_offset)
        views.append(row_filter.T @ (pixels @ column_filter))
        if count_views(config) == 10:
            views.append(views[-1].flip(3))
    clips = torch.stack(views).reshape(*get_clips_shape(config)[:2], 3, crop_height, crop_width)
    mean, std = (torch.tensor(values).float().reshape(-1, 1, 1) for values in (normalization.mean, normalization.std))
    return ((clips.flip(2) if normalization.bgr else clips) - mean) / std


def _count_positions(positions: Tensor) -> Tensor:
    """A size is kept as a tensor, so that no tracer records the example's as a constant."""
    return positions.max() + 1


def _sample_frame_indices(frame_count: Tensor, config: DataConfig) -> Tensor:
    """See `sample_clip_indices`."""
    segment_count = config.get_segment_count(training=False)
    segments = torch.arange(segment_count)
    if config.sampling == "segments":
        return (2 * segments + 1) * frame_count // (2 * segment_count)
    return torch.minimum(segments * (frame_count // segment_count).clamp(min=1), frame_count - 1)


def _compute_resized_size(width: Tensor, height: Tensor, config: DataConfig) -> tuple[Tensor, Tensor]:
    """See `DataConfig.compute_resized_size`. Without `config.scales`, the whole frame becomes the crop."""
    crop_aspect = config.crop_size[0] / config.crop_size[1]
    size = config.compute_resized_size(crop_aspect) if config.scales else config.crop_size
    min_width, min_height = (torch.tensor(float(side)) for side in size)
    if not (config.scales and config.keep_aspect):
        return min_width, min_height
    aspect = width.double() / height.double()
    return (
        (min_height.double() * aspect).round().float().maximum(min_width),
        (min_width.double() / aspect).round().float().maximum(min_height),
    )


def _compute_filter(positions: Tensor, resized_count: Tensor, crop_count: int, offset: int) -> Tensor:
    """Return the antialiasing triangle filter [L, crop_count] that resizes an axis with `positions` [L], then crops it.

    The crop starts at `offset` quarters of the margin.
    """
    source_count = _count_positions(positions)
    step, first = source_count.float() / resized_count, offset * ((resized_count - crop_count) / 4).floor()
    centers = ((first + torch.arange(crop_count) + 0.5) * step - 0.5).clamp(min=0).minimum(source_count.float() - 1)
    weights = (step.clamp(min=1) - (positions[:, None] - centers).abs()).clamp(min=0)
    return weights / weights.sum(0)
