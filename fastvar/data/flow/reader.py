"""Reads flow clips from the flow store. If the flow is in memory, an epoch is one upload of plans."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import partial
from itertools import accumulate, chain, pairwise

import numpy as np
from torch import Tensor

from fastvar.data.batch import DeferredClips, upload_array
from fastvar.data.flow.rendering import DeferredFlowClips, FlowRenderer
from fastvar.data.flow.sampler import FlowClipPlans, FlowClipSampler
from fastvar.data.reader import BatchBuilder, PendingBatch, PlannedClip, ReaderSettings
from fastvar.data.samplers import ClipSampler, count_views
from fastvar.data.worker_pools import WorkerPools
from fastvar.optical_flow.fields import FieldFormat
from fastvar.optical_flow.store import LoadedFields, VideoFlow, get_flow_store
from fastvar.structures.samples import Problem, Sample
from fastvar.utils.errors import VideoError
from fastvar.video.factory import open_video
from fastvar.video.source import VideoSource

PREFETCH_BYTES = 512 << 20  # of records in the batches that are prefetched
MAX_PLANNED_STACKS = 8192  # in one upload of plans


@dataclass
class _LoadedBatch:
    """The plans of B videos, and the records at `addresses` [B, N, L] that `blocks` hold in memory."""

    plans: FlowClipPlans
    addresses: np.ndarray
    blocks: list[Tensor]

    def create_clips(self, renderer: FlowRenderer, rows: list[int]) -> Tensor | DeferredClips:
        return renderer.create_clips(self.plans.select_rows(rows), self.addresses[rows], self.blocks)


class FlowClipReader:
    """The `ClipReader` for optical flow.

    In training, `submit_batches` retains the flow that it reads in the store. Otherwise it does so from its second
    pass on, so that validation is served from memory and a single pass over many videos does not fill it.
    """

    shares_frames = False  # only the fields that are not cached need frames
    async_batch_count = 0

    def __init__(self, settings: ReaderSettings) -> None:
        self.settings, config, samples = settings, settings.config, settings.samples
        self._batch_sampler = FlowClipSampler(config)
        self.sampler: ClipSampler = self._batch_sampler
        self.store = get_flow_store(settings.device)
        self.renderer = FlowRenderer(self.store, config, settings.normalization, settings.dtype)
        self._stack_count = config.get_segment_count(settings.training)
        self._view_count = count_views(config, settings.training)
        self.max_prefetched_videos = PREFETCH_BYTES // (self._stack_count * config.channels * math.prod(config.resize))
        # An epoch may repeat a sample. A video is identified by the first index at which it occurs.
        first_indices: dict[Sample, int] = {}
        self._video_ids = np.array([first_indices.setdefault(s, index) for index, s in enumerate(samples)], np.int64)
        self._labels = np.array([sample.label for sample in samples], np.int64)
        self._flows: dict[int, VideoFlow] = {}  # of the videos that have been opened
        self._empty_flow = VideoFlow(None, FieldFormat.from_config(config, 1.0), np.zeros(1, np.int64))
        self._pass_count = 0

    def create_builder(self, row_count: int, problems: dict[int, Problem]) -> BatchBuilder:
        """See `ClipReader.create_builder`. The fields that it loads are not retained."""
        field_indices = np.zeros((row_count, self._stack_count, self.settings.config.flow_length), np.int64)
        sizes, boxes = np.zeros((row_count, 2), np.int64), np.zeros((row_count, self._view_count, 4))
        plans = FlowClipPlans(field_indices, sizes, boxes, np.ones(row_count))
        return _FlowBatchBuilder(self, _LoadedBatch(plans, np.zeros_like(field_indices), []))

    def submit_batches(self, epoch: int, batches: list[list[int]], pools: WorkerPools) -> Iterator[PendingBatch]:
        """See `ClipReader.submit_batches`. A batch whose fields are all in memory needs no job."""
        self._pass_count += 1
        stacks_per_batch = max([1, *map(len, batches)]) * self._stack_count * self._view_count
        group_length = max(1, MAX_PLANNED_STACKS // stacks_per_batch)
        for first in range(0, len(batches), group_length):
            group = batches[first : first + group_length]
            for sample_indices, batch in zip(group, self._create_resident_batches(epoch, group), strict=True):
                yield batch or self._submit_batch(epoch, sample_indices, pools)

    def _submit_batch(self, epoch: int, sample_indices: list[int], pools: WorkerPools) -> PendingBatch:
        problems: dict[int, Problem] = {}
        job = pools.submit_batch_job(self._load_batch, epoch, sample_indices, problems, pools)
        jobs = [(job, sample_indices)]
        return PendingBatch(
            sample_indices, jobs, problems, [lambda rows: job.result().create_clips(self.renderer, rows)]
        )

    def _create_resident_batches(self, epoch: int, batches: list[list[int]]) -> Iterator[PendingBatch | None]:
        """Plan and upload all `batches` at once. Yield None for each that needs a field that is not in memory."""
        if not (self._flows and any(batches) and self.renderer.uses_kernel):
            yield from [None] * len(batches)
            return
        sample_indices = np.fromiter(chain.from_iterable(batches), np.int64)
        plans, addresses, flows = self._plan_clips(epoch, sample_indices, self._flows)
        blocks = [block for flow in flows for block in flow.blocks]
        device_plans = self.renderer.upload_plans(plans, addresses, blocks)
        labels = upload_array(self._labels[sample_indices], self.settings.device)
        is_resident = (addresses.min((1, 2)) > 0).tolist()

        def slice_clips(first: int, stop: int, _rows: list[int]) -> DeferredClips:
            batch_plans = device_plans[first * self._view_count : stop * self._view_count]
            return DeferredFlowClips(batch_plans, self.renderer, blocks)

        for batch, (first, stop) in zip(batches, pairwise(accumulate(map(len, batches), initial=0)), strict=True):
            if all(is_resident[first:stop]):
                yield PendingBatch(batch, [], {}, [partial(slice_clips, first, stop)], labels[first:stop])
            else:
                yield None

    def _plan_clips(
        self, epoch: int, sample_indices: np.ndarray, flows_by_id: dict[int, VideoFlow]
    ) -> tuple[FlowClipPlans, np.ndarray, list[VideoFlow]]:
        """Return the plans, their records' addresses [B, N, L] (0 where not retained), and the distinct videos."""
        video_ids, flow_indices = np.unique(self._video_ids[sample_indices], return_inverse=True)
        flows = [flows_by_id.get(video_id, self._empty_flow) for video_id in video_ids.tolist()]
        field_counts = np.array([len(flow.addresses) for flow in flows])
        sizes = np.array([flow.field_format.size for flow in flows])[flow_indices]
        if self.settings.training:
            plans = self._batch_sampler.sample_training_clips(
                field_counts[flow_indices], sizes, self.settings.seed, epoch, sample_indices
            )
        else:
            plans = self._batch_sampler.sample_test_clips(field_counts[flow_indices], sizes)
        table_offsets = (field_counts.cumsum() - field_counts)[flow_indices, None, None]
        return plans, np.concatenate([flow.addresses for flow in flows])[table_offsets + plans.field_indices], flows

    def _load_batch(
        self, epoch: int, sample_indices: list[int], problems: dict[int, Problem], pools: WorkerPools
    ) -> _LoadedBatch:
        """Open a batch's videos and load its missing fields, on a background thread. Add failed rows to `problems`."""
        video_ids = self._video_ids[sample_indices]
        flows = {video_id: flow for video_id in video_ids.tolist() if (flow := self._flows.get(video_id))}
        videos: dict[int, VideoSource] = {}

        def open_flow(video_id: int) -> None:
            videos[video_id] = open_video(self.settings.samples[video_id])
            flows[video_id] = self._flows[video_id] = self.store.get_video_flow(videos[video_id], self.settings.config)

        def load_fields(video_id: int) -> LoadedFields:
            video = videos[video_id] if video_id in videos else open_video(self.settings.samples[video_id])
            if video.cache_key != flows[video_id].video_key:
                raise VideoError(self.settings.samples[video_id].path, "changed while it was being read")
            field_indices = plans.field_indices[video_ids == video_id]
            retain = self.settings.training or self._pass_count > 1
            return self.store.load_fields(flows[video_id], video, field_indices, retain)

        opened = pools.map_videos(open_flow, sorted(set(video_ids.tolist()) - flows.keys()))
        # An empty batch is planned with one placeholder row, which gives its arrays their shapes.
        plans, addresses, _ = self._plan_clips(epoch, np.array(sample_indices or [0]), flows)
        incomplete_ids = set(video_ids[~addresses[: len(video_ids)].all((1, 2))].tolist()) & flows.keys()
        results = {**opened, **pools.map_videos(load_fields, sorted(incomplete_ids))}
        blocks = [block for flow in flows.values() for block in flow.blocks]
        for video_id, result in results.items():
            rows = np.flatnonzero(video_ids == video_id)
            if isinstance(result, LoadedFields):
                addresses[rows] = result.addresses
                blocks += result.transient_blocks
            elif isinstance(result, VideoError):
                self._flows.pop(video_id, None)  # it is opened again when it is next sampled
                problems |= dict.fromkeys(rows.tolist(), Problem(result.path, result.reason))
        return _LoadedBatch(plans, addresses, blocks)


class _FlowBatchBuilder(BatchBuilder):
    def __init__(self, reader: FlowClipReader, batch: _LoadedBatch) -> None:
        self._reader, self._batch = reader, batch

    def add_clip(self, row: int, clip: PlannedClip) -> None:
        store, batch, plans = self._reader.store, self._batch, self._batch.plans
        flow = store.get_video_flow(clip.source, self._reader.settings.config)
        plans.field_indices[row].flat = clip.plan.indices
        plans.sizes[row], plans.boxes[row] = flow.field_format.size, [astuple(view) for view in clip.plan.views]
        loaded = store.load_fields(flow, clip.source, plans.field_indices[row], retain=False)
        batch.addresses[row] = loaded.addresses
        batch.blocks.extend([*flow.blocks, *loaded.transient_blocks])

    def collect_clips(self, rows: list[int]) -> Tensor | DeferredClips:
        return self._batch.create_clips(self._reader.renderer, rows)
