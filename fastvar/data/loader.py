"""Divides a data set into batches, and prefetches them from a `ClipReader`."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from fastvar.config.data import DataConfig
from fastvar.data.batch import Batch, upload_array
from fastvar.data.multi_stream import plan_video, read_planned_videos
from fastvar.data.reader import PendingBatch, ReaderSettings, compute_prefetch_depth
from fastvar.data.reader_factory import create_clip_reader
from fastvar.data.samplers import count_views, list_epoch_batches
from fastvar.data.worker_pools import WorkerPools, compute_worker_count
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from fastvar.utils.errors import UserError
from fastvar.video.source import VideoSource


class ClipLoader:
    """Yields each sample once an epoch. Its clip depends only on `seed`, the epoch and its index in `samples`.

    Args:
        training: Whether samples are shuffled and augmented. Otherwise they come in order, with the test views.
        batch_size: The number of videos in a batch, over all ranks.
        device: Where the clips are returned, in `dtype`.
        rank: Which of the `world_size` shards of each batch is read.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        config: DataConfig,
        normalization: Normalization,
        *,
        training: bool,
        batch_size: int,
        device: torch.device | str,
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if batch_size < 1:
            raise UserError(f"the batch size must be 1 or more, not {batch_size}")
        self.samples, self.config, self.normalization = samples, config, normalization
        self.training, self.batch_size, self.seed = training, batch_size, seed
        self.rank, self.world_size = rank, world_size
        self.view_count = count_views(config, training)
        self.worker_count = compute_worker_count(config, world_size)
        self.reader = create_clip_reader(
            ReaderSettings(
                config, normalization, torch.device(device), dtype, training, self.worker_count, samples, seed
            )
        )
        self.device = self.reader.settings.device
        self._prefetch_depth = compute_prefetch_depth([self.reader], -(-batch_size // world_size))
        self._next_epoch: int | None = None  # the successor of the last epoch that was completed
        self._prefetched: tuple[WorkerPools, deque[PendingBatch]] | None = None  # its first batches

    def __len__(self) -> int:
        return -(-len(self.samples) // self.batch_size)

    def iterate_epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """Yield the batches of `epoch` from batch index `start` on. This rank's shard of a batch may be empty."""
        pools, pending = self._take_prefetched(epoch, start)
        depth, batches = self._prefetch_depth, self._list_batches(epoch)[start:]
        submitted = self.reader.submit_batches(epoch, batches[len(pending) :], pools)
        # Once epochs are consecutive, a reader that renders in the background is kept busy across their boundaries.
        if self.reader.async_batch_count and self.training and epoch == self._next_epoch and len(batches) > 1:
            next_batches = self._list_batches(epoch + 1)[:depth]
            submitted = chain(submitted, self.reader.submit_batches(epoch + 1, next_batches, pools))
        are_pools_retained = False
        try:
            for remaining_count in reversed(range(len(batches))):
                pending.extend(islice(submitted, max(0, depth + 1 - len(pending))))
                collected = [self._collect_batch(pending.popleft())]
                if not remaining_count:
                    self._next_epoch, are_pools_retained = epoch + 1, bool(pending)
                    self._prefetched = (pools, pending) if pending else None
                yield collected.pop()  # a local name would keep the batch's memory from being reused
        finally:
            if not are_pools_retained:
                pools.close()

    def _take_prefetched(self, epoch: int, start: int) -> tuple[WorkerPools, deque[PendingBatch]]:
        """Return the pools and the batches that the previous epoch submitted for this one, or new pools and none."""
        prefetched, self._prefetched = self._prefetched, None
        if prefetched and (epoch, start) == (self._next_epoch, 0):
            return prefetched
        if prefetched:
            prefetched[0].close()
        return WorkerPools(self.worker_count, self._prefetch_depth + 1), deque()

    def _list_batches(self, epoch: int) -> list[list[int]]:
        order_key = (self.seed, epoch) if self.training else None
        return list_epoch_batches(len(self.samples), self.batch_size, self.rank, self.world_size, order_key)

    def _collect_batch(self, pending: PendingBatch) -> Batch:
        (clips,), indices, problems = pending.collect_clips(self.samples)
        labels = pending.labels
        if labels is None:
            labels = upload_array(np.array([self.samples[index].label for index in indices], np.int64), self.device)
        return Batch(clips, labels, indices, list(problems.values()))


def read_test_clips(
    source: VideoSource,
    config: DataConfig,
    normalization: Normalization,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Return the clips [views, N, C, H, W] that a loader with `training=False` yields for `source`."""
    readers = [create_clip_reader(ReaderSettings(config, normalization, torch.device(device), dtype))]
    return read_planned_videos(readers, [plan_video(readers, source)], 1)[0]
