"""The interfaces between the loaders and the code that reads one kind of clip on one kind of device."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fastvar.config.data import DataConfig
from fastvar.data.batch import DeferredClips
from fastvar.data.samplers import ClipPlan, ClipSampler
from fastvar.data.worker_pools import WorkerPools
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Problem, Sample
from fastvar.utils.errors import UserError, VideoError
from fastvar.video.frame_batch import FrameBatch
from fastvar.video.source import VideoSource

READ_TIMEOUT_SECONDS = 900.0  # for one job, which may have to index a file and solve its flow


@dataclass(frozen=True)
class ReaderSettings:
    """What is constant for a reader.

    Attributes:
        device: Where the clips are returned, in `dtype`.
        training: Whether clips are augmented.
        worker_count: The number of threads that call the reader at once.
        samples: The data set that `submit_batches` indexes.
        seed: Of the augmentation.
    """

    config: DataConfig
    normalization: Normalization
    device: torch.device
    dtype: torch.dtype = torch.float32
    training: bool = False
    worker_count: int = 1
    samples: Sequence[Sample] = ()
    seed: int = 0


class SharedFrames:
    """The frames `indices` of `source`, which several clips read. They are decoded once, on first use."""

    def __init__(self, source: VideoSource, indices: Sequence[int]) -> None:
        self._source, self._indices = source, sorted(set(indices))
        self._frames: FrameBatch | None = None

    def select_frames(self, indices: list[int]) -> FrameBatch:
        """Return the frames at the distinct, ascending `indices` of the source."""
        frames = self._frames = self._frames or self._source.decode_frames(self._indices)
        if indices == self._indices:
            return frames
        rows = np.searchsorted(self._indices, indices)
        return FrameBatch(tuple(plane[rows] for plane in frames.planes), frames.color_matrix, frames.orientation)


class PlannedClip(NamedTuple):
    """A clip to read. `random` is a training sample's generator, after it has drawn `plan`."""

    source: VideoSource
    plan: ClipPlan
    random: Random | None = None
    shared_frames: SharedFrames | None = None

    def decode_frames(self) -> FrameBatch:
        """Return the distinct frames of an RGB plan in ascending order, decoded by the CPU. Raises VideoError."""
        indices = sorted(set(self.plan.indices))
        return self.shared_frames.select_frames(indices) if self.shared_frames else self.source.decode_frames(indices)


class BatchBuilder(Protocol):
    """Assembles one batch: `add_clip` for each row, then `start_rendering`, then `collect_clips`."""

    def add_clip(self, row: int, clip: PlannedClip) -> None:
        """Read `clip` into `row`. Threads may add different rows at once. Raises VideoError."""

    def start_rendering(self, jobs: Sequence[Future[None]]) -> list[Future[None]]:
        """Schedule the work that follows the `jobs` that call `add_clip`, and return the jobs that do it."""
        return []

    def collect_clips(self, rows: list[int]) -> Tensor | DeferredClips:
        """Return the clips [len(rows) · views, N, C, H, W] of `rows` on the device, once all jobs have finished."""


@dataclass
class PendingBatch:
    """A batch that is being read.

    Attributes:
        sample_indices: One for each row.
        jobs: Each with the indices of the samples that it reads.
        problems: The unreadable videos by row. The jobs add to it.
        collectors: For each stream, its builder's `collect_clips`.
        labels: int64 [rows] on the device, if they have been uploaded and no row can fail.
    """

    sample_indices: list[int]
    jobs: list[tuple[Future[Any], list[int]]]
    problems: dict[int, Problem]
    collectors: list[Callable[[list[int]], Tensor | DeferredClips]]
    labels: Tensor | None = None

    def collect_clips(
        self, samples: Sequence[Sample]
    ) -> tuple[list[Tensor | DeferredClips], list[int], dict[int, Problem]]:
        """Wait for the jobs. Return each stream's clips, their indices in `samples`, and the other indices' problems.

        Raises:
            UserError: A job has not finished after READ_TIMEOUT_SECONDS.
        """
        for job, indices in self.jobs:
            if not job.done() and not wait([job], READ_TIMEOUT_SECONDS).done:
                paths = " or ".join(dict.fromkeys(str(samples[index].path) for index in indices))
                raise UserError(
                    f"{paths}: reading timed out after {READ_TIMEOUT_SECONDS:g} s. Check its disk, or remove the file"
                )
            job.result()
        rows = [row for row in range(len(self.sample_indices)) if row not in self.problems]
        problems = {self.sample_indices[row]: self.problems[row] for row in sorted(self.problems)}
        return [collect(rows) for collect in self.collectors], [self.sample_indices[row] for row in rows], problems


class ClipReader(Protocol):
    """Turns clip plans into a stream's input. `create_clip_reader` selects the implementation.

    Attributes:
        shares_frames: Whether it decodes through `PlannedClip.decode_frames`.
        max_prefetched_videos: The number of videos whose clips fit its memory budget for prefetching.
        async_batch_count: The number of batches that it renders in the background at once.
    """

    settings: ReaderSettings
    sampler: ClipSampler
    shares_frames: bool
    max_prefetched_videos: int
    async_batch_count: int

    def create_builder(self, row_count: int, problems: dict[int, Problem]) -> BatchBuilder:
        """Return a builder for clips of any sources. It adds the rows that fail in rendering to `problems`."""

    def submit_batches(self, epoch: int, batches: list[list[int]], pools: WorkerPools) -> Iterator[PendingBatch]:
        """Start reading each batch of indices into `settings.samples` when the iterator reaches it."""


def submit_batch(
    readers: Sequence[ClipReader],
    sample_indices: list[int],
    plan_clips: Callable[[int], Sequence[PlannedClip]],
    pools: WorkerPools,
) -> PendingBatch:
    """Start one job for each sample. `plan_clips` runs in it, and maps the sample's index to a clip for each reader."""
    problems: dict[int, Problem] = {}
    builders = [reader.create_builder(len(sample_indices), problems) for reader in readers]

    def add_clips(row: int, sample_index: int) -> None:
        try:
            for builder, clip in zip(builders, plan_clips(sample_index), strict=True):
                builder.add_clip(row, clip)
        except VideoError as error:
            problems[row] = Problem(error.path, error.reason)

    video_jobs = [pools.submit_video_job(add_clips, row, index) for row, index in enumerate(sample_indices)]
    jobs = [(job, [index]) for job, index in zip(video_jobs, sample_indices, strict=True)]
    jobs += [(job, sample_indices) for builder in builders for job in builder.start_rendering(video_jobs)]
    return PendingBatch(sample_indices, jobs, problems, [builder.collect_clips for builder in builders])


def compute_prefetch_depth(readers: Sequence[ClipReader], batch_size: int) -> int:
    """Return a number of batches of `batch_size` videos with which one slow video leaves no thread idle.

    The readers' memory budgets limit it, but it is at least 1.
    """
    worker_count = max(reader.settings.worker_count for reader in readers)
    depth = max(2, -(-4 * worker_count // batch_size) + max(reader.async_batch_count for reader in readers))
    return max(1, min(depth, *(reader.max_prefetched_videos // batch_size for reader in readers)))
