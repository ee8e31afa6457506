"""Fills the cache with the transcoded videos or the flow that training on a data set reads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import inf
from threading import Event

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from fastvar.config.data import DataConfig
from fastvar.data.samplers import sample_clip_indices
from fastvar.data.transcode_cache import open_transcoded_video
from fastvar.devices.distributed import SINGLE_PROCESS_GROUP, ProcessGroup
from fastvar.optical_flow.fields import fill_disk_cache, get_spans
from fastvar.optical_flow.store import FlowStore, VideoFlow, get_flow_store
from fastvar.recipes.config import StreamConfig
from fastvar.structures.samples import Dataset, Problem, Sample
from fastvar.utils.errors import VideoError
from fastvar.utils.ranks import get_local_world_size
from fastvar.utils.thread_pool import get_cpu_count
from fastvar.video.factory import open_video
from fastvar.video.source import VideoSource

_CHUNK_FIELD_COUNT = 256
_MAX_THREAD_COUNT = 64


@dataclass
class WarmupResult:
    """How many of a data set's videos are cached, and the unreadable ones."""

    total_count: int
    ready_count: int  # excludes skipped videos, and those beyond the cache's capacity
    skipped: list[Problem]


def warm_cache(
    dataset: Dataset,
    config: DataConfig,
    device: torch.device,
    group: ProcessGroup = SINGLE_PROCESS_GROUP,
    max_field_count: float = inf,
    retain: bool = False,
) -> WarmupResult:
    """Cache transcoded training videos for RGB; for flow, all training fields and those that scoring reads.

    Args:
        dataset: The videos.
        config: The stream's `data` settings.
        device: Where flow is solved.
        group: The processes that divide the videos among themselves.
        max_field_count: Training videos with more flow fields are left to be solved on demand.
        retain: Also keep the flow in memory, until `release_prepared_flow` or the next such call.
    """
    jobs = [(sample, True) for sample in dataset.train]
    if config.is_flow:
        jobs += [(sample, False) for sample in dataset.val + dataset.test]
    is_cache_full = Event()
    flows: list[VideoFlow] = []

    def fill_cache(sample: Sample, training: bool) -> bool:
        if not config.is_flow:
            return open_transcoded_video(sample, config).fill_cache()
        video, store = open_video(sample), get_flow_store(device)
        flow = store.get_video_flow(video, config)
        if retain:
            flows.append(flow)
        field_count = len(flow.addresses)
        if training and field_count > max_field_count:
            return True
        field_indices = np.arange(field_count) if training else np.unique(sample_clip_indices(field_count, config))
        return _fill_flow(store, flow, video, field_indices, retain)

    def run_job(job: tuple[Sample, bool]) -> bool | Problem:
        try:
            if not is_cache_full.is_set() and fill_cache(*job):
                return True
        except VideoError as error:
            return Problem(error.path, error.reason)
        is_cache_full.set()
        return False

    shard = jobs[group.rank :: group.size]
    core_count = max(1, get_cpu_count() // get_local_world_size())
    waits_for_gpu = config.is_flow and torch.device(device).type == "cuda"
    pool = ThreadPoolExecutor(config.workers or min(_MAX_THREAD_COUNT, core_count * (2 if waits_for_gpu else 1)))
    console = Console(stderr=True)
    try:
        is_hidden = not (group.is_main_process and console.is_terminal)
        results = list(track(pool.map(run_job, shard), config.modality, len(shard), console=console, disable=is_hidden))
    finally:
        pool.shutdown(cancel_futures=True)
    if retain:
        get_flow_store(device).prepared_videos = flows
    results = [result for shard_results in group.all_gather_objects(results) for result in shard_results]
    return WarmupResult(len(jobs), results.count(True), [result for result in results if isinstance(result, Problem)])


def should_precompute_flow(config: StreamConfig) -> bool:
    """Return whether epochs repeat videos. Otherwise the first steps would wait for flow that is needed much later."""
    return config.data.is_flow and config.train.epoch_size > 0


def precompute_flow(
    dataset: Dataset,
    config: StreamConfig,
    video_count: int,
    device: torch.device,
    group: ProcessGroup = SINGLE_PROCESS_GROUP,
) -> None:
    """Solve, in one sequential pass, each video whose fields training on `video_count` videos would all read."""
    if should_precompute_flow(config):
        clips_per_video = config.train.epoch_count * max(1, config.train.epoch_size / video_count)
        max_field_count = clips_per_video * config.data.segments * config.data.flow_length
        warm_cache(dataset, config.data, device, group, max_field_count, retain=True)


def _fill_flow(store: FlowStore, flow: VideoFlow, video: VideoSource, field_indices: np.ndarray, retain: bool) -> bool:
    """Return False at the first fields that neither the disk cache nor, with `retain`, memory has capacity for."""

    def fill_chunk(chunk: np.ndarray) -> bool:
        if retain:
            return store.load_fields(flow, video, chunk, retain=True).is_stored
        spans = get_spans(video, chunk.tolist(), flow.field_format.fps)
        return fill_disk_cache(video, spans, flow.field_format, store.device)

    return all(
        map(fill_chunk, np.split(field_indices, range(_CHUNK_FIELD_COUNT, len(field_indices), _CHUNK_FIELD_COUNT)))
    )
