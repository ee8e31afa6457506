"""Measures how far a clip's features are from those of the training clips."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastvar.metrics.folds import assign_folds
from fastvar.structures.samples import Sample

MAX_REFERENCE_COUNT = 1024
MAX_SKETCH_WIDTH = 2048
MIN_SAMPLE_COUNT = 8  # fewer give no estimate of the threshold
NEIGHBOR_COUNT = 5
_REJECTED_FRACTION = 0.015  # of familiar clips, by one stream
_MIN_BLANK_RATIO = 2.0
_MIN_DISTANCE = 1e-3


class NoveltyDetector(nn.Module):
    """Features [B,D] -> novelty [B]: the distance to the nearest references, scaled so that above 1 is unfamiliar.

    It uses only standard ONNX operators, and the arguments are its `state_dict`.

    Args:
        mean: The features' mean [D].
        scale: Their inverse standard deviation [D], with the random signs of a count sketch.
        references: The float16 sketches [M,W] of training clips.
        threshold: The largest familiar distance, a scalar.
        blanks: The sketches [Q,W] of blank clips, if any.
        blank_threshold: The largest familiar ratio of that distance to the distance from `blanks`, a scalar.
    """

    def __init__(
        self,
        mean: Tensor,
        scale: Tensor,
        references: Tensor,
        threshold: Tensor,
        blanks: Tensor,
        blank_threshold: Tensor,
    ) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(mean), nn.Buffer(scale)
        self.references, self.threshold = nn.Buffer(references), nn.Buffer(threshold)
        self.blanks, self.blank_threshold = nn.Buffer(blanks), nn.Buffer(blank_threshold)

    def forward(self, features: Tensor) -> Tensor:
        sketches = _compute_sketches(features, self.mean, self.scale)
        distances = _average_nearest(_compute_distances(sketches, self.references))
        if not len(self.blanks):
            return distances / self.threshold
        blank_ratios = _compute_blank_ratios(distances, sketches, self.blanks)
        return torch.maximum(distances / self.threshold, blank_ratios / self.blank_threshold)


def fit_novelty_detector(
    features: Tensor,
    samples: Sequence[Sample],
    margin: float = 1.0,
    blank_features: Tensor | None = None,
    block_count: int = 0,
    block_index: int = 0,
) -> NoveltyDetector | None:
    """Return a detector for `features` [N,D] of `samples`, or None for fewer than `MIN_SAMPLE_COUNT`.

    The threshold is `margin` times a high quantile of the samples' distances to the references of other folds. A clip
    is also unfamiliar if it is much nearer to one of `blank_features` [Q,D] than any of the samples is. Of
    features in `block_count` blocks, only block `block_index` is compared.
    """
    if len(samples) < MIN_SAMPLE_COUNT:
        return None
    std, mean = torch.std_mean(features, 0)
    signs = 2 * torch.randint(2, mean.shape, generator=torch.Generator().manual_seed(0)) - 1
    width = len(mean) // max(1, block_count)
    is_compared = torch.arange(len(mean)) // width == block_index
    scale = is_compared * signs / (std + 0.1 * std[is_compared].mean() + 1e-6) / width**0.5
    sketches = torch.cat([_compute_sketches(chunk, mean, scale) for chunk in features.split(MAX_REFERENCE_COUNT)])
    folds = torch.from_numpy(assign_folds(samples, features, block_count))
    rows = select_reference_rows(samples, MAX_REFERENCE_COUNT)
    references = sketches[rows].half()
    distances = _compute_distances(sketches, references).masked_fill_(folds[:, None] == folds[rows], torch.inf)
    held_out_distances = _average_nearest(distances)
    if not (is_finite := held_out_distances.isfinite()).any():
        return None
    held_out_distances = held_out_distances[is_finite]
    margin *= 1 + 1 / (int(folds.max()) + 1)  # few folds underestimate the quantile
    threshold = margin * held_out_distances.quantile(1 - _REJECTED_FRACTION).clamp(min=_MIN_DISTANCE)
    blanks, blank_threshold = sketches[:0].clone(), torch.tensor(_MIN_BLANK_RATIO)
    if blank_features is not None:
        blanks = _compute_sketches(blank_features, mean, scale)
        blank_ratios = _compute_blank_ratios(held_out_distances, sketches[is_finite], blanks)
        blank_threshold = blank_threshold.maximum(margin * blank_ratios.max())
    return NoveltyDetector(mean, scale, references, threshold, blanks, blank_threshold)


def select_reference_rows(samples: Sequence[Sample], count: int) -> list[int]:
    """Return the ascending indices of at most `count` of `samples`, taken from the classes in turn, at random."""
    rows = np.random.default_rng(0).permutation(len(samples))
    labels = np.array([samples[row].label for row in rows], np.int64)
    ranks = np.zeros(len(rows), np.int64)
    for label in np.unique(labels):
        ranks[labels == label] = np.arange((labels == label).sum())
    return sorted(rows[np.argsort(ranks, kind="stable")[:count]].tolist())


def _compute_sketches(features: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Return the standardized `features` [B,D], summed into at most `MAX_SKETCH_WIDTH` buckets."""
    width = min(len(mean), MAX_SKETCH_WIDTH)
    return F.pad((features - mean) * scale, (0, -len(mean) % width)).unflatten(1, (-1, width)).sum(1)


def _compute_distances(sketches: Tensor, references: Tensor) -> Tensor:
    references = references.to(sketches.dtype)
    squared_norms = sketches.square().sum(1, keepdim=True) + references.square().sum(1)
    return (squared_norms - 2 * sketches @ references.T).clamp(min=0).sqrt()


def _compute_blank_ratios(distances: Tensor, sketches: Tensor, blanks: Tensor) -> Tensor:
    return distances / _compute_distances(sketches, blanks).amin(1).clamp(min=_MIN_DISTANCE)


def _average_nearest(distances: Tensor) -> Tensor:
    return distances.topk(min(NEIGHBOR_COUNT, distances.shape[1] // 4), largest=False).values.mean(1)
