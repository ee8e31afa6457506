"""Reads the test clips of several streams at once. A video is opened once, and RGB streams share one decode of it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from fastvar.data.batch import DeferredClips, render_clips
from fastvar.data.reader import ClipReader, PlannedClip, SharedFrames, compute_prefetch_depth, submit_batch
from fastvar.data.samplers import ClipPlan
from fastvar.data.worker_pools import WorkerPools
from fastvar.structures.samples import Problem, Sample
from fastvar.utils.errors import VideoError
from fastvar.video.factory import open_video
from fastvar.video.source import VideoSource


class PlannedVideo(NamedTuple):
    """A source, with one test plan for each reader."""

    source: VideoSource
    plans: list[ClipPlan]


class MultiStreamBatch(NamedTuple):
    """The test clips of the videos that all streams could read.

    Attributes:
        clips: For each reader, [len(indices) · views, N, C, H, W].
        indices: The videos' sample indices, ascending.
        problems: The other videos of the batch, by sample index.
    """

    clips: list[Tensor | DeferredClips]
    indices: list[int]
    problems: dict[int, Problem]


def plan_video(readers: Sequence[ClipReader], source: VideoSource) -> PlannedVideo:
    """Sample the test clips of `source`. Raises VideoError if it is too short for one of the `readers`."""
    return PlannedVideo(source, [reader.sampler.sample_clip(source) for reader in readers])


def read_planned_videos(readers: Sequence[ClipReader], videos: Iterable[PlannedVideo], count: int) -> list[Tensor]:
    """Read the next `count` of `videos` on this thread, one at a time. Raises VideoError.

    Returns:
        For each reader, clips [count · views, N, C, H, W].
    """
    problems: dict[int, Problem] = {}
    builders = [reader.create_builder(count, problems) for reader in readers]
    for row, video in enumerate(islice(videos, count)):
        for builder, clip in zip(builders, _list_clips(readers, video), strict=True):
            builder.add_clip(row, clip)
    for job in [job for builder in builders for job in builder.start_rendering([])]:
        job.result()
    for problem in problems.values():
        raise VideoError(problem.path, problem.reason)
    return [render_clips(builder.collect_clips(list(range(count)))) for builder in builders]


def iterate_sample_batches(
    readers: Sequence[ClipReader],
    samples: Sequence[Sample],
    batches: list[list[int]],
    on_open: Callable[[int, VideoSource], object] = lambda *_: None,
) -> Iterator[MultiStreamBatch]:
    """Yield the `batches` of indices into `samples`, which a thread pool prefetches.

    `on_open` is called on a worker thread with the index and the source of each sample that opens.
    """

    def plan_clips(sample_index: int) -> list[PlannedClip]:
        source = open_video(samples[sample_index])
        on_open(sample_index, source)
        return _list_clips(readers, plan_video(readers, source))

    depth = compute_prefetch_depth(readers, max([1, *map(len, batches)]))
    with closing(WorkerPools(max(reader.settings.worker_count for reader in readers), depth + 1)) as pools:
        submitted = (submit_batch(readers, indices, plan_clips, pools) for indices in batches)
        pending = deque(islice(submitted, depth))
        while pending:
            pending.extend(islice(submitted, 1))
            yield MultiStreamBatch(*pending.popleft().collect_clips(samples))


def _list_clips(readers: Sequence[ClipReader], video: PlannedVideo) -> list[PlannedClip]:
    source, plans = video
    rgb_plans = [plan for reader, plan in zip(readers, plans, strict=True) if reader.shares_frames]
    shared = (
        SharedFrames(source, [index for plan in rgb_plans for index in plan.indices]) if len(rgb_plans) > 1 else None
    )
    return [PlannedClip(source, plan, shared_frames=shared) for plan in plans]
