"""Resolves the `auto` settings from the data set and the device, and lists the samples of an epoch.

The rules use no timings, so their results do not depend on the machine's load.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median

import numpy as np
import torch

from fastvar.config.conversion import AUTO
from fastvar.config.data import DataConfig
from fastvar.config.training import TrainConfig
from fastvar.datasets.validation import load_metadata
from fastvar.optical_flow.resampling import count_fields
from fastvar.recipes.config import Config, StreamConfig
from fastvar.structures.samples import Sample
from fastvar.utils.errors import VideoError
from fastvar.video.factory import open_video
from fastvar.video.source import VideoSource

CROP_MULTIPLE = 32  # a backbone's stride
MAX_ASPECT_RATIO = 2.0
# Counted in frames or stacks of flow, over all of training.
MAX_SAMPLES_PER_VIDEO = {"cpu": 100, "cuda": 600}
MIN_SAMPLES_PER_VIDEO, MIN_SAMPLES = 30, 4000
BUDGET_PER_THREAD, BUDGET_PER_GPU = 56_000, 1_000_000
FIELD_COST = 0.7  # of solving one flow field, in those units


def _subsample(samples: Sequence[Sample], max_count: int = 200) -> Sequence[Sample]:
    return samples[:: len(samples) // max_count + 1]


def _open_sample_videos(samples: Sequence[Sample]) -> Iterator[VideoSource]:
    for sample in _subsample(samples):
        with suppress(VideoError):
            yield open_video(sample)


def compute_median_duration(samples: Sequence[Sample]) -> float | None:
    """Return the median duration of `samples` in seconds, or `None` if none has two frames."""
    durations = [clip.duration_seconds for clip in load_metadata(_subsample(samples)) if clip.frame_count > 1]
    return median(durations) if durations else None


def list_epoch_samples(samples: Sequence[Sample], config: TrainConfig) -> list[Sample]:
    """Return the samples of an epoch: every video at least once, and all of one class equally often."""
    counts = Counter(sample.label for sample in samples)
    epoch_size = max(len(samples), config.epoch_size)
    repeats = {
        label: max(1, round(epoch_size / len(counts) / count if config.balance else epoch_size / len(samples)))
        for label, count in counts.items()
    }
    return [sample for sample in samples for _ in range(repeats[sample.label])]


def compute_sample_budget(device: torch.device, dtype: torch.dtype, world_size: int) -> int:
    """Return the number of frames or flow stacks allotted to `train.epochs=auto`.

    Args:
        device: Training device. On the CPU, the budget scales with the thread count.
        dtype: Compute dtype. `torch.float32` halves the budget.
        world_size: Number of training processes.
    """
    budget = BUDGET_PER_GPU if device.type == "cuda" else BUDGET_PER_THREAD * torch.get_num_threads()
    return budget * world_size // (2 if dtype == torch.float32 else 1)


def resolve_crop(config: DataConfig, samples: Sequence[Sample]) -> DataConfig:
    """Return `config` with `data.crop=auto` replaced by a crop of the shape of the training `samples`."""
    return replace(config, crop=_compute_crop(samples, min(config.resize))) if config.crop == AUTO else config


def resolve_auto_config(
    config: Config,
    samples: Sequence[Sample],
    sample_budget: int,
    stored_config: Config | None = None,
    device_type: str = "cpu",
) -> Config:
    """Return a copy of `config` with no `auto` left.

    Args:
        config: The settings to resolve.
        samples: The training samples.
        sample_budget: From `compute_sample_budget`.
        stored_config: The config of the run that is being resumed, whose values are kept.
        device_type: "cpu" or "cuda".
    """
    streams = {}
    for name, stream in config.streams.items():
        data, train = stream.data, stream.train
        stored = stored_config.streams.get(name) if stored_config else None
        if stored and stored.model.name != stream.model.name:
            stored = None
        model = stream.model.resolve_auto(device_type, stored.model if stored else None)
        if data.crop == AUTO:
            data = replace(data, crop=stored.data.crop) if stored else resolve_crop(data, samples)
        if train.epochs == AUTO:
            train = replace(
                train,
                epochs=stored.train.epochs
                if stored
                else _compute_epoch_count(samples, stream, sample_budget, device_type),
            )
        streams[name] = StreamConfig(model, data, train)
    return replace(config, streams=streams)


def _compute_crop(samples: Sequence[Sample], max_short_side: int) -> tuple[int, int]:
    """Return a crop (width, height) with the videos' aspect ratio, or with the one nearest 1 if they differ."""
    aspect_ratios = [clip.aspect_ratio for clip in load_metadata(_subsample(samples))]
    min_aspect, max_aspect = np.quantile(aspect_ratios or [1], [0.1, 0.9], method="nearest")
    aspect = float(np.clip(1, min_aspect, max_aspect))
    short_side = max_short_side // CROP_MULTIPLE * CROP_MULTIPLE or max_short_side
    long_side = max(
        short_side, round(short_side * min(MAX_ASPECT_RATIO, max(aspect, 1 / aspect)) / CROP_MULTIPLE) * CROP_MULTIPLE
    )
    return (long_side, short_side) if aspect >= 1 else (short_side, long_side)


def _compute_epoch_count(samples: Sequence[Sample], stream: StreamConfig, sample_budget: int, device_type: str) -> int:
    sample_budget = round(sample_budget / stream.spec.sample_cost)
    if stream.data.is_flow:
        # The fields of short videos are solved once. In long ones, nearly every stack needs new fields.
        total_field_count = len(samples) * np.mean(
            [count_fields(video, stream.data.flow_rate) for video in _open_sample_videos(samples)] or 0
        )
        sample_budget = round(
            max(
                sample_budget - FIELD_COST * total_field_count,
                sample_budget / (1 + FIELD_COST * stream.data.flow_length),
            )
        )
    sample_count = max(
        MIN_SAMPLES,
        MIN_SAMPLES_PER_VIDEO * len(samples),
        min(MAX_SAMPLES_PER_VIDEO[device_type] * len(samples), sample_budget),
    )
    return max(1, round(sample_count / stream.data.segments / len(list_epoch_samples(samples, stream.train))))
