"""Fits the novelty detector of a stream that was trained by gradient descent."""

from collections.abc import Iterator

import av.filter
import numpy as np
import torch
from numpy.typing import ArrayLike

from fastvar.data.samplers import count_views
from fastvar.devices.distributed import ProcessGroup
from fastvar.inference.scoring import embed_videos, gather_features, read_stream_clips
from fastvar.streams.novelty import MIN_SAMPLE_COUNT, NoveltyDetector, fit_novelty_detector, select_reference_rows
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Dataset
from fastvar.video.source import ArraySource

_MIN_CLIP_COUNT, _CLIPS_PER_CLASS = 48, 4
_MARGIN = 1.25  # training has pulled the embeddings of its own clips together
_BLANK_SHAPE = (4, 240, 320, 3)


def fit_embedding_detector(stream: Stream, dataset: Dataset, group: ProcessGroup) -> NoveltyDetector | None:
    """Return a detector from the embeddings of a few clips of `dataset`, in every process of `group`.

    Validation clips come first, since the network has not been trained on them. Such a network often embeds blank
    footage among its classes, so the detector also gets generated examples of that.
    """
    count = max(_MIN_CLIP_COUNT, _CLIPS_PER_CLASS * len(dataset.classes))
    samples = [dataset.val[row] for row in select_reference_rows(dataset.val, count)]
    samples += [dataset.train[row] for row in select_reference_rows(dataset.train, count - len(samples))]
    samples, (features,) = gather_features([stream], samples, group)
    if len(samples) < MIN_SAMPLE_COUNT:
        return None
    return fit_novelty_detector(features, samples, _MARGIN, embed_blank_videos(stream))


def embed_blank_videos(stream: Stream) -> torch.Tensor:
    """Return the features [Q,D] that `stream` gives generated blank footage, on the CPU."""
    clips = (read_stream_clips(stream, video) for video in _generate_blank_videos())
    return torch.cat(
        [embed_videos(stream.network, clip, count_views(stream.data), torch.float32) for clip in clips]
    ).cpu()


def _generate_blank_videos() -> Iterator[ArraySource]:
    """Yield uniform colors, the standard color bars, and noise."""
    frame_count, height, width, _ = _BLANK_SHAPE
    patterns: list[ArrayLike] = [*np.linspace(0, 255, 9), (0, 0, 255)]
    for name in ("smptebars", "smptehdbars", "pal75bars", "pal100bars"):
        graph = av.filter.Graph()
        graph.link_nodes(graph.add(name, f"size={width}x{height}"), graph.add("buffersink")).configure()
        patterns.append(graph.vpull().to_ndarray(format="rgb24"))
    generator = np.random.default_rng(0)
    for amplitude, channel_count in ((127, 3), (127, 1), (50, 3), (50, 1)):
        patterns.append(128 + generator.integers(-amplitude, amplitude, (frame_count, height, width, channel_count)))
    for pattern in patterns:
        yield ArraySource(np.broadcast_to(pattern, _BLANK_SHAPE).astype(np.uint8, order="C"))
