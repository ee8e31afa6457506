"""The folds of leave-one-group-out cross-validation."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastvar.structures.samples import Sample

TIME_BLOCK_COUNT = 5
_MAX_GROUP_FRACTION = 2 / 3  # of all samples
_MAX_CLASS_FRACTION = 0.85  # of a class's samples, in a fold that appearance merges
_MIN_MERGED_COSINE = 0.3
_MAX_MERGED_FOLD_COUNT = 4096  # clustering is quadratic in it


def assign_folds(samples: Sequence[Sample], features: ArrayLike = (), block_count: int = 0) -> np.ndarray:
    """Return a fold index for each of `samples`, int64 [N], with no index unused. A fold is a group, or else a file.

    A group that holds most samples is divided into `TIME_BLOCK_COUNT` folds, each with a contiguous part of every
    class. So are all groups if most samples belong to a class with one group.

    If `features` [N,D] has `block_count` blocks, folds are merged whose first blocks, their appearance, are similar.
    Clips of one recording often lack a group, and validation within a recording rewards recognizing the recording.
    """
    labels = np.array([sample.label for sample in samples], np.int64)
    groups = np.unique([sample.group or str(sample.path) for sample in samples], return_inverse=True)[1]
    is_divided = np.bincount(groups)[groups] > _MAX_GROUP_FRACTION * len(samples)
    if 2 * find_validatable_rows(labels, groups).sum() < len(samples):
        is_divided[:] = True
    divided_rows = defaultdict(list)
    for row in np.flatnonzero(is_divided).tolist():
        divided_rows[groups[row], labels[row]].append(row)
    blocks = np.zeros_like(groups)
    for rows in divided_rows.values():
        rows.sort(key=lambda row: (samples[row].path, samples[row].seconds or samples[row].frames or ()))
        blocks[rows] = np.arange(len(rows)) * TIME_BLOCK_COUNT // len(rows)
    folds = np.unique(groups * TIME_BLOCK_COUNT + blocks, return_inverse=True)[1]
    if not block_count:
        return folds
    return _merge_similar_folds(folds, labels, np.split(np.asarray(features), block_count, axis=1)[0])


def _merge_similar_folds(folds: np.ndarray, labels: np.ndarray, appearance: np.ndarray) -> np.ndarray:
    """Cluster `folds` by average linkage. Labels only limit a cluster's size, so that the scores stay unbiased."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    if not 2 < (fold_count := folds.max() + 1) <= _MAX_MERGED_FOLD_COUNT:
        return folds
    std = appearance.std(0)
    centers = np.zeros((fold_count, appearance.shape[1]), np.float32)
    np.add.at(centers, folds, (appearance - appearance.mean(0)) / (std + 0.1 * std.mean() + 1e-12))
    centers /= np.linalg.norm(centers, axis=1, keepdims=True).clip(min=1e-12)
    merges = linkage(squareform((1 - centers @ centers.T).clip(min=0), checks=False), "average")

    class_counts = np.zeros((2 * fold_count - 1, labels.max() + 1))  # by node of the dendrogram
    np.add.at(class_counts, (folds, labels), 1)
    limits = _MAX_CLASS_FRACTION * np.bincount(labels)
    clusters = folds.copy()
    for node, (first, second, distance, _) in enumerate(merges, fold_count):
        class_counts[node] = class_counts[int(first)] + class_counts[int(second)]
        if distance <= 1 - _MIN_MERGED_COSINE and (class_counts[node] <= limits).all():
            clusters[(clusters == first) | (clusters == second)] = node
    return np.unique(clusters, return_inverse=True)[1]


def find_validatable_rows(labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return whether each sample's class also occurs outside its fold, bool [N], for `labels` and `folds` [N]."""
    return np.bincount(np.unique(np.stack([labels, folds]), axis=1)[0])[labels] > 1
