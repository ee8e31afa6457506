"""Reads RGB clips with the CPU's decoder and kernels."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np
from torch import Tensor

from fastvar.data.buffers import HostBufferPool
from fastvar.data.reader import BatchBuilder, PendingBatch, PlannedClip, ReaderSettings, submit_batch
from fastvar.data.samplers import (
    ClipSampler,
    RgbClipSampler,
    create_sample_random,
    deduplicate_indices,
    get_clips_shape,
)
from fastvar.data.worker_pools import WorkerPools
from fastvar.ops.augment import build_color_table
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Problem
from fastvar.video.factory import open_video
from fastvar.video.transform import transform_frames

PREFETCH_BYTES = 768 << 20  # of clips in the batches that are prefetched


class CpuClipReader:
    """The `ClipReader` whose threads write each clip directly into the batch's host memory."""

    shares_frames = True
    async_batch_count = 0

    def __init__(self, settings: ReaderSettings) -> None:
        self.settings = settings
        self.sampler: ClipSampler = RgbClipSampler(settings.config)
        self.clips_shape = get_clips_shape(settings.config, settings.training)
        self.max_prefetched_videos = PREFETCH_BYTES // (math.prod(self.clips_shape) * settings.dtype.itemsize)
        self.buffers = HostBufferPool(settings.device, settings.dtype)

    def create_builder(self, row_count: int, problems: dict[int, Problem]) -> BatchBuilder:
        """See `ClipReader.create_builder`."""
        return _CpuBatchBuilder(self, row_count)

    def submit_batches(self, epoch: int, batches: list[list[int]], pools: WorkerPools) -> Iterator[PendingBatch]:
        """See `ClipReader.submit_batches`."""
        return (submit_batch([self], indices, partial(self._plan_clips, epoch), pools) for indices in batches)

    def _plan_clips(self, epoch: int, sample_index: int) -> list[PlannedClip]:
        settings = self.settings
        source = open_video(settings.samples[sample_index])
        if settings.training and settings.config.prepared:
            from fastvar.data.transcode_cache import TranscodedVideo

            source = TranscodedVideo(source, settings.config)
        random = create_sample_random(settings.seed, epoch, sample_index) if settings.training else None
        return [PlannedClip(source, self.sampler.sample_clip(source, random), random)]


class _CpuBatchBuilder(BatchBuilder):
    def __init__(self, reader: CpuClipReader, row_count: int) -> None:
        self._reader, self._clips = reader, reader.buffers.allocate_tensor((row_count, *reader.clips_shape))

    def add_clip(self, row: int, clip: PlannedClip) -> None:
        render_clip(clip, self._reader.settings.normalization, self._clips[row])

    def collect_clips(self, rows: list[int]) -> Tensor:
        clips = self._clips if len(rows) == len(self._clips) else self._clips[rows]
        return self._reader.buffers.copy_to_device(clips).flatten(0, 1).movedim(-1, 2)


def render_clip(clip: PlannedClip, normalization: Normalization, out: Tensor) -> None:
    """Decode, crop, resize and normalize the RGB `clip` into `out` [views, N, H, W, 3], on the CPU."""
    frames, (_, order) = clip.decode_frames(), deduplicate_indices(clip.plan)
    color_matrix = frames.color_matrix[::-1] if normalization.bgr else frames.color_matrix
    color_table = _get_color_table(color_matrix.tobytes(), normalization)
    for view, view_out in zip(clip.plan.views, out, strict=True):
        transform_frames(frames, order, view, color_table, view_out)


@lru_cache(64)
def _get_color_table(color_matrix: bytes, normalization: Normalization) -> np.ndarray:
    matrix = np.frombuffer(color_matrix, np.float32).reshape(-1, 4)
    return build_color_table(matrix, normalization.mean, normalization.std)
