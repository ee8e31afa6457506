"""The report's images of a model: its filters, flow, attention, most confident errors and suspected label errors.

Images that need a video are omitted if the video is unreadable.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastvar.inference.scoring import read_stream_clips
from fastvar.metrics.scores import Scores
from fastvar.ops.tvl1.solver import tvl1
from fastvar.optical_flow.visualization import colorize_flow
from fastvar.reporting.images import (
    RgbImage,
    encode_data_url,
    overlay_attention,
    render_filters,
    resize_frames,
    tile_images,
)
from fastvar.runs.model_file import StoredModel
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Sample, parse_sample
from fastvar.utils.errors import VideoError
from fastvar.video.factory import open_video
from fastvar.video.source import VideoSource

MAX_MISCLASSIFICATIONS = 8
STRIP_FRAME_COUNT = 6
MAX_ATTEMPTS = 3  # videos to try for one image
FLOW_HEIGHT = 192


@dataclass
class Misclassification:
    """A sample whose held-out prediction differs from its label."""

    sample: Sample
    true_class: str
    predicted_class: str
    probability: float  # of the predicted class
    image_url: str | None


@dataclass
class SampleImage:
    """An image that was rendered from `sample`, as a data URL."""

    sample: Sample
    image_url: str


@dataclass
class FilterImage:
    """The filters of a stream's first convolution, as a data URL."""

    image_url: str
    is_color: bool  # otherwise each input channel is a gray tile


@dataclass
class Examples:
    """The images of one run. `filters` and `attention` are keyed by stream name, for the streams that have them."""

    misclassifications: list[Misclassification]
    label_errors: list[Misclassification]
    flow: SampleImage | None
    filters: dict[str, FilterImage] = field(default_factory=dict)
    attention: dict[str, SampleImage] = field(default_factory=dict)


def render_examples(model: StoredModel, scores: Scores, label_errors: Sequence[dict[str, Any]]) -> Examples:
    """Return the images of `model`, for samples selected by its test `scores` and for the first of `label_errors`."""
    true_probabilities = scores.probabilities[np.arange(len(scores.samples)), scores.labels]
    best_samples = [scores.samples[row] for row in np.argsort(-true_probabilities, kind="stable")[:MAX_ATTEMPTS]]
    examples = Examples(
        _find_misclassifications(scores),
        list(map(_render_label_error, label_errors[:MAX_MISCLASSIFICATIONS])),
        _render_first_readable(best_samples, _render_flow),
    )
    for name, stream in model.streams.items():
        if (convolution := stream.network.first_convolution) is not None:
            weight = convolution.weight.detach().float().cpu().numpy()
            image_url = encode_data_url(render_filters(weight, stream.normalization.bgr), "png")
            examples.filters[name] = FilterImage(image_url, is_color=weight.shape[1] == 3)
        if stream.network.has_attention and (
            image := _render_first_readable(best_samples, partial(_render_attention, stream))
        ):
            examples.attention[name] = image
    return examples


def render_film_strip(sample: Sample) -> str | None:
    """Return a row of frames of `sample` as a data URL, or None if it cannot be read."""
    return _render_sample(sample, _render_strip)


def _render_sample(sample: Sample, render: Callable[[VideoSource], RgbImage]) -> str | None:
    try:
        return encode_data_url(render(open_video(sample)))
    except VideoError:
        return None


def _render_first_readable(samples: Sequence[Sample], render: Callable[[VideoSource], RgbImage]) -> SampleImage | None:
    return next((SampleImage(sample, url) for sample in samples if (url := _render_sample(sample, render))), None)


def _find_misclassifications(scores: Scores) -> list[Misclassification]:
    confidences, predictions = scores.probabilities.max(1), scores.predictions
    error_rows = np.flatnonzero(predictions != scores.labels)
    errors = []
    for row in error_rows[np.argsort(-confidences[error_rows], kind="stable")][:MAX_MISCLASSIFICATIONS]:
        sample = scores.samples[row]
        names = scores.classes[sample.label], scores.classes[predictions[row]]
        errors.append(Misclassification(sample, *names, float(confidences[row]), render_film_strip(sample)))
    return errors


def _render_label_error(record: dict[str, Any]) -> Misclassification:
    sample = parse_sample(record["path"], -1, "", record["seconds"], record["frames"])
    names = record["label"], record["suggested_label"]
    return Misclassification(sample, *names, record["suggested_probability"], render_film_strip(sample))


def _select_strip_indices(count: int) -> list[int]:
    return [(2 * index + 1) * count // (2 * STRIP_FRAME_COUNT) for index in range(STRIP_FRAME_COUNT)]


def _render_strip(video: VideoSource) -> RgbImage:
    frames = resize_frames(video.read_frames(_select_strip_indices(len(video))).numpy(), 112, video.aspect_ratio)
    return tile_images(frames, STRIP_FRAME_COUNT)


def _render_flow(video: VideoSource) -> RgbImage:
    middle = (len(video) - 1) // 2
    pair = resize_frames(video.read_frames([middle, middle + 1]).numpy(), FLOW_HEIGHT, video.aspect_ratio)
    gray = np.stack([np.asarray(Image.fromarray(frame).convert("L")) for frame in pair])
    return tile_images([*pair, colorize_flow(tvl1(torch.from_numpy(gray))[0].numpy())], 3)


@torch.no_grad()
def _render_attention(stream: Stream, video: VideoSource) -> RgbImage:
    """Return a row of the network's input frames, above the same frames weighted by its attention."""
    clip, normalization = read_stream_clips(stream, video)[:1], stream.normalization
    maps = stream.network.attention(clip)[0].numpy()
    # The T maps belong to the last T frames.
    pixels = clip[0, -len(maps) :].movedim(1, -1).numpy() * normalization.std + normalization.mean
    frames = np.rint(pixels[..., ::-1] if normalization.bgr else pixels).clip(0, 255).astype(np.uint8)
    steps = sorted(set(_select_strip_indices(len(maps))))
    overlays = [overlay_attention(frames[step], maps[step]) for step in steps]
    return tile_images(resize_frames([*frames[steps], *overlays], 160, 1.0), len(steps))
