"""Computes logits from test clips, for validation, evaluation and prediction.

A video's scores do not depend on its batch, because every forward pass of a network has the same shape.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastvar.data.batch import DeferredClips, render_clips
from fastvar.data.loader import ClipLoader, read_test_clips
from fastvar.data.multi_stream import MultiStreamBatch, iterate_sample_batches
from fastvar.data.reader import ClipReader, ReaderSettings
from fastvar.data.reader_factory import create_clip_reader
from fastvar.data.samplers import count_views, get_clips_shape, list_epoch_batches
from fastvar.data.worker_pools import compute_worker_count
from fastvar.devices.distributed import SINGLE_PROCESS_GROUP, ProcessGroup
from fastvar.inference.feature_cache import FeatureCache, compute_clip_identity, list_clip_identities
from fastvar.inference.scoring_graphs import embed_passes
from fastvar.metrics.scores import Scores, deduplicate_problems
from fastvar.models.network import Network
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Problem, Sample
from fastvar.utils.console import print_notice
from fastvar.video.source import VideoSource

# The maximum pixels and clips in one forward pass. A single video is padded to a whole pass, so passes are small.
_PASS_LIMITS = {"cuda": (32 * 224 * 224, 4), "cpu": (32 * 128 * 128, 4)}
_GPU_PASSES_PER_BATCH = 4  # a loader's fixed costs are per batch
_CACHE_BATCH_SIZE = 256  # videos
_NOTICE_INTERVAL_SECONDS = 30.0


class FeatureBatch(NamedTuple):
    """The features of the videos that all streams could read.

    Attributes:
        features: For each stream, float32 [len(indices), D] on its device. It is empty without `indices`.
        indices: The videos' sample indices.
        problems: The other videos of the batch.
        embed_seconds: The time that the networks took, if they are frozen.
    """

    features: list[Tensor]
    indices: list[int]
    problems: Iterable[Problem]
    embed_seconds: float = 0.0


def _compute_pass_size(network: Network, device: torch.device, pixels_per_clip: int, view_count: int) -> int:
    """Return the number of clips in a forward pass: a multiple of `view_count` if one video's pixels fit."""
    max_pixels, max_clips = (network.pass_limits or _PASS_LIMITS)[device.type]
    clip_count = max(1, min(max(max_clips, view_count), max_pixels // pixels_per_clip))
    return clip_count - clip_count % view_count if clip_count > view_count else clip_count


def _compute_batch_size(streams: Sequence[Stream]) -> int:
    """Return a number of videos that fills whole forward passes of all `streams`."""
    videos_per_pass = []
    for stream in streams:
        view_count, *clip_shape, _ = get_clips_shape(stream.data)
        videos_per_pass.append(
            max(1, _compute_pass_size(stream.network, stream.device, math.prod(clip_shape), view_count) // view_count)
        )
    min_size = max(2, min(videos_per_pass)) * (_GPU_PASSES_PER_BATCH if streams[0].device.type == "cuda" else 1)
    multiple = math.lcm(*videos_per_pass)
    return -(-min_size // multiple) * multiple


@torch.no_grad()
def embed_videos(network: Network, clips: Tensor, view_count: int, dtype: torch.dtype) -> Tensor:
    """Return the float32 features [B, D] of `clips` [B · view_count, N, C, H, W], averaged over each video's views."""
    _, frame_count, _, height, width = clips.shape
    size = _compute_pass_size(network, clips.device, frame_count * height * width, view_count)
    passes = list(clips.split(size))
    if padding := size - len(passes[-1]):
        pixels = passes[-1].movedim(2, -1)
        passes[-1] = torch.cat([pixels, pixels.new_zeros(padding, *pixels.shape[1:])]).movedim(-1, 2)
    return torch.cat(embed_passes(network, passes, dtype))[: len(clips)].unflatten(0, (-1, view_count)).mean(1)


@torch.no_grad()
def compute_outputs(stream: Stream, clips: Tensor | DeferredClips, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `compute_head_outputs` for test `clips` [B · views, N, C, H, W]. The network must be in eval mode."""
    return compute_head_outputs(stream, _embed_stream_clips(stream, clips, dtype))


def _embed_stream_clips(stream: Stream, clips: Tensor | DeferredClips, dtype: torch.dtype) -> Tensor:
    return embed_videos(stream.network, render_clips(clips), count_views(stream.data), dtype)


@torch.no_grad()
def compute_head_outputs(stream: Stream, features: Tensor) -> Tensor:
    """Return float32 [B, K + 1] for the `features` [B, D] of `embed_videos`: K logits, then the novelty.

    The novelty is 0 if the stream has no detector.
    """
    head, detector, features = stream.network.head, stream.novelty_detector, features.double()
    # The head is linear, so it can follow the mean. In float32 its rounding would depend on a video's row.
    logits = torch.nn.functional.linear(features, head.weight.double(), head.bias.double())
    novelty = detector(features) if detector else logits.new_zeros(len(logits))
    return torch.cat([logits, novelty[:, None]], 1).float()


def compute_stream_outputs(
    streams: Sequence[Stream], stream_clips: Sequence[Tensor | DeferredClips], dtype: torch.dtype
) -> Tensor:
    """Return `compute_outputs` for each of the S `streams` and its clips, as float32 [S, B, K + 1]."""
    return torch.stack([compute_outputs(*pair, dtype) for pair in zip(streams, stream_clips, strict=True)])


def read_stream_clips(stream: Stream, video: VideoSource, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the test clips [views, N, C, H, W] of `video` for `stream`, on its device."""
    return read_test_clips(video, stream.data, stream.normalization, stream.device, dtype)


def create_test_readers(streams: Sequence[Stream], dtype: torch.dtype, world_size: int = 1) -> list[ClipReader]:
    """Return a reader of test clips in `dtype` for each of `streams`, in one of `world_size` processes."""
    worker_count = max(compute_worker_count(stream.data, world_size) for stream in streams)
    return [
        create_clip_reader(ReaderSettings(stream.data, stream.normalization, stream.device, dtype, False, worker_count))
        for stream in streams
    ]


def iterate_test_batches(
    streams: Sequence[Stream],
    samples: Sequence[Sample],
    dtype: torch.dtype = torch.float32,
    on_open: Callable[[int, VideoSource], object] = lambda *_: None,
) -> Iterator[MultiStreamBatch]:
    """Yield the test clips of `samples` for all `streams`. See `iterate_sample_batches`."""
    batches = list_epoch_batches(len(samples), _compute_batch_size(streams), 0, 1, None)
    return iterate_sample_batches(create_test_readers(streams, dtype), samples, batches, on_open)


def create_evaluation_loader(
    stream: Stream,
    samples: Sequence[Sample],
    dtype: torch.dtype = torch.float32,
    group: ProcessGroup = SINGLE_PROCESS_GROUP,
) -> ClipLoader:
    """Return a loader of the test clips of `samples` for one stream, which can resume and caches flow in memory."""
    return ClipLoader(
        list(samples),
        stream.data,
        stream.normalization,
        training=False,
        batch_size=_compute_batch_size([stream]) * group.size,
        device=stream.device,
        dtype=dtype,
        rank=group.rank,
        world_size=group.size,
    )


def iterate_features(
    streams: Sequence[Stream],
    samples: Sequence[Sample],
    dtype: torch.dtype = torch.float32,
    group: ProcessGroup = SINGLE_PROCESS_GROUP,
) -> Generator[FeatureBatch, None, None]:
    """Yield the features of this rank's shard of `samples`, in any order. Those of frozen streams are cached."""
    for stream in streams:
        stream.network.eval()
    caches = [FeatureCache(stream, dtype) for stream in streams]
    batches = list_epoch_batches(len(samples), _compute_batch_size(streams) * group.size, group.rank, group.size, None)
    shard = [index for batch in batches for index in batch]
    # By the positions of the streams that missed, then by sample index, the features of every stream.
    misses: dict[tuple[int, ...], dict[int, list[Tensor | None]]] = defaultdict(dict)
    for first in range(0, len(shard), _CACHE_BATCH_SIZE):
        indices = shard[first : first + _CACHE_BATCH_SIZE]
        identities: list[str | None] = [None] * len(indices)
        if any(cache.is_enabled for cache in caches):
            identities = list_clip_identities([samples[index] for index in indices])
        for index, *rows in zip(indices, *(cache.get_many(identities) for cache in caches), strict=True):
            misses[tuple(position for position, row in enumerate(rows) if row is None)][index] = rows
        if hits := misses.pop((), None):
            features = [_stack_rows(hits.values(), position, stream) for position, stream in enumerate(streams)]
            yield FeatureBatch(features, list(hits), [])
    for positions, rows_by_index in misses.items():
        missing_pairs = [(streams[position], caches[position]) for position in positions]
        for batch in _compute_features(missing_pairs, samples, list(rows_by_index), dtype, group):
            features_by_position, indices = dict(zip(positions, batch.features, strict=False)), batch.indices
            features = [
                features_by_position[position]
                if position in positions
                else _stack_rows((rows_by_index[index] for index in indices), position, stream)
                for position, stream in enumerate(streams if indices else ())
            ]
            yield batch._replace(features=features)


def gather_features(
    streams: Sequence[Stream], samples: Sequence[Sample], group: ProcessGroup = SINGLE_PROCESS_GROUP
) -> tuple[list[Sample], list[Tensor]]:
    """Return the N readable `samples` and each stream's float32 CPU features [N, D], on every rank of `group`."""
    shard: dict[int, list[Tensor]] = {}
    notice_time = time.perf_counter()
    for batch in iterate_features(streams, samples, group=group):
        shard |= {index: rows for index, *rows in zip(batch.indices, *map(Tensor.cpu, batch.features), strict=True)}
        if group.is_main_process and time.perf_counter() - notice_time > _NOTICE_INTERVAL_SECONDS:
            print_notice(f"Read the features of {min(len(shard) * group.size, len(samples))} of {len(samples)} clips.")
            notice_time = time.perf_counter()
    rows_by_index = dict(item for part in group.all_gather_objects(shard) for item in part.items())
    indices = sorted(rows_by_index)
    columns = zip(*(rows_by_index[index] for index in indices), strict=True)
    return [samples[i] for i in indices], list(map(torch.stack, columns)) or [torch.empty(0, 0)] * len(streams)


def _stack_rows(rows: Iterable[list[Any]], position: int, stream: Stream) -> Tensor:
    return torch.stack([row[position] for row in rows]).to(stream.device)


def _compute_features(
    stream_caches: Sequence[tuple[Stream, FeatureCache]],
    samples: Sequence[Sample],
    indices: list[int],
    dtype: torch.dtype,
    group: ProcessGroup,
) -> Iterator[FeatureBatch]:
    """Yield the features of the `samples` at `indices`, and store each under the identity of the file that was read."""
    streams, identities = [stream for stream, _ in stream_caches], {}
    is_cached, batch_size = any(cache.is_enabled for _, cache in stream_caches), _compute_batch_size(streams)

    def record_identity(index: int, source: VideoSource) -> None:
        identities[index] = compute_clip_identity(source) if is_cached else ""

    batches = [indices[first : first + batch_size] for first in range(0, len(indices), batch_size)]
    readers = create_test_readers(streams, dtype, group.size)
    for stream_clips, batch_indices, problems in iterate_sample_batches(readers, samples, batches, record_identity):
        features, start = [], time.perf_counter()
        if batch_indices:
            for (stream, cache), clips in zip(stream_caches, stream_clips, strict=True):
                features.append(_embed_stream_clips(stream, clips, dtype))
                if cache.is_enabled:
                    cache.put_many(
                        dict(zip((identities[index] for index in batch_indices), features[-1].cpu(), strict=True))
                    )
        yield FeatureBatch(features, batch_indices, problems.values(), time.perf_counter() - start)


def score_streams(
    streams: Mapping[str, Stream],
    samples: Sequence[Sample],
    classes: list[str],
    dtype: torch.dtype = torch.float32,
    group: ProcessGroup = SINGLE_PROCESS_GROUP,
) -> dict[str, Scores]:
    """Return each stream's scores for the `samples` that all `streams` can read, in order, on every rank of `group`."""
    stream_list = list(streams.values())
    batches = iterate_features(stream_list, samples, dtype, group)
    return dict(zip(streams, _score_batches(stream_list, batches, samples, classes, group), strict=True))


def score_samples(
    stream: Stream,
    samples: Sequence[Sample],
    classes: list[str],
    dtype: torch.dtype = torch.float32,
    group: ProcessGroup = SINGLE_PROCESS_GROUP,
    *,
    loader: ClipLoader | None = None,
    after_batch: Callable[[], object] = lambda: None,
) -> Scores:
    """Like `score_streams` for one stream, uncached. Calls may share the `loader` of `create_evaluation_loader`."""
    stream.network.eval()
    batches = (loader or create_evaluation_loader(stream, samples, dtype, group)).iterate_epoch(0)
    rows = (
        FeatureBatch(
            [_embed_stream_clips(stream, batch.source, dtype)] if batch.indices else [], batch.indices, batch.skipped
        )
        for batch in batches
    )
    return _score_batches([stream], rows, samples, classes, group, after_batch)[0]


def _score_batches(
    streams: Sequence[Stream],
    batches: Iterable[FeatureBatch],
    samples: Sequence[Sample],
    classes: list[str],
    group: ProcessGroup,
    after_batch: Callable[[], object] = lambda: None,
) -> list[Scores]:
    indices: list[int] = []
    skipped: list[Problem] = []
    outputs = [torch.empty(len(streams), 0, len(classes) + 1, device=streams[0].device)]
    for features, batch_indices, problems, _ in batches:
        skipped += problems
        if batch_indices:
            indices += batch_indices
            outputs.append(torch.stack([compute_head_outputs(*pair) for pair in zip(streams, features, strict=True)]))
        after_batch()
    shards = group.all_gather_objects((indices, torch.cat(outputs, 1).cpu().numpy(), skipped))
    indices = [index for shard in shards for index in shard[0]]
    all_outputs = np.concatenate([shard[1] for shard in shards], 1)[:, np.argsort(indices)]
    skipped = deduplicate_problems(problem for shard in shards for problem in shard[2])
    skipped.sort(key=lambda problem: problem.path)
    scored_samples = [samples[index] for index in sorted(indices)]
    return [
        Scores(
            classes,
            list(scored_samples),
            rows[:, :-1].copy(),
            list(skipped),
            novelty=rows[:, -1].copy() if stream.novelty_detector else None,
        )
        for stream, rows in zip(streams, all_outputs, strict=True)
    ]
