"""The one rule for "the same video": finds copies, overlapping clips and shared camera views by fingerprint."""

from collections.abc import Iterator

import numpy as np

from fastvar.structures.samples import TIMESTAMP_RESOLUTION_SECONDS

Pairs = tuple[np.ndarray, np.ndarray]  # two index arrays of equal length

# A copy's descriptor differs by a fraction of its level, plus the noise of lossy coding.
_MAX_RELATIVE_ERROR = 0.25
_MAX_RESAMPLED_RELATIVE_ERROR = 0.45  # of the motion at another frame rate, which has other frames
_CODING_NOISE = 0.25  # in luma levels
_MIN_COPY_COSINE = 0.8  # even where the motion is hardly above the noise
_MAX_FROZEN_LEVEL = 0.02  # the motion level of a video whose frames are all the same, in luma levels
_MIN_FROZEN_COSINE = 0.995  # of the appearance, which is all that identifies such a video
_MAX_COLOR_ERROR = 12  # covers a mislabeled color matrix or range
_MIN_VIEW_COSINE = 0.6

_BLOCK_SIZE = 128
_ROUND_COUNT = 12
_MAX_EXHAUSTIVE_COUNT = _BLOCK_SIZE * _ROUND_COUNT  # comparing all pairs costs no more than the rounds
_MAX_NEIGHBOR_COUNT = 4  # of a video in one block, which bounds the pairs of a large cluster


def cluster_copies(videos: np.ndarray) -> np.ndarray:
    """Return an id [N] for each of `videos`, of `FINGERPRINT_DTYPE`, that is equal for copies of one video."""
    _, first_indices, content_ids = np.unique(videos["content"], return_index=True, return_inverse=True)
    videos = videos[first_indices]
    pairs = [
        _filter_copies(videos, candidates) for candidates in _iter_similar_pairs(videos["motion"], _MIN_COPY_COSINE)
    ]
    static = np.flatnonzero(videos["motion_level"] < _CODING_NOISE)
    if (videos["motion_level"] < _MAX_FROZEN_LEVEL).any():
        for first, second in _iter_similar_pairs(videos["appearance"][static], _MIN_FROZEN_COSINE):
            pairs.append(_filter_copies(videos, (static[first], static[second]), is_frozen=True))
    return _find_components(len(videos), pairs)[content_ids]


def cluster_views(videos: np.ndarray) -> np.ndarray:
    """Return an id [N] for each of `videos`, of `FINGERPRINT_DTYPE`, that is equal for videos of one camera view."""
    return _find_components(len(videos), list(_iter_similar_pairs(videos["view"], _MIN_VIEW_COSINE)))


def find_overlaps(clips: np.ndarray, references: np.ndarray, video_ids: Pairs | None = None) -> np.ndarray:
    """Return, for each of `clips`, the index of one of `references` that shows some of its frames, or -1.

    Args:
        clips: `CLIP_DTYPE` [N].
        references: `CLIP_DTYPE` [M].
        video_ids: The ids from `cluster_copies` for both arrays, if they are known.
    """
    if not (len(clips) and len(references)):
        return np.full(len(clips), -1)
    if video_ids is None:
        ids = cluster_copies(np.concatenate([clips["video"], references["video"]]))
        video_ids = ids[: len(clips)], ids[len(clips) :]
    # Intervals are within [0, 1], so twice the id puts those of all videos on one axis.
    offsets, reference_offsets = 2.0 * video_ids[0], 2.0 * video_ids[1]
    order = np.argsort(reference_offsets + references["start"])
    starts, ends = ((reference_offsets + references[name])[order] for name in ("start", "end"))
    latest_ending = np.maximum.accumulate(np.where(ends == np.maximum.accumulate(ends), np.arange(len(ends)), 0))

    def find_references(margins: np.ndarray) -> np.ndarray:
        margins = np.minimum(margins / clips["video"]["duration"], (clips["end"] - clips["start"]) / 4)
        started_counts = np.searchsorted(starts, offsets + clips["end"] - margins)
        rows = latest_ending[started_counts - 1]
        return np.where((started_counts > 0) & (ends[rows] > offsets + clips["start"] + margins), order[rows], -1)

    # Adjacent cuts do not overlap, even where the durations of two copies differ slightly.
    candidates = find_references(np.full(len(clips), TIMESTAMP_RESOLUTION_SECONDS))
    duration_errors = np.abs(clips["video"]["duration"] - references["video"]["duration"][candidates])
    return np.where(candidates < 0, -1, find_references(TIMESTAMP_RESOLUTION_SECONDS + duration_errors))


def _filter_copies(videos: np.ndarray, pairs: Pairs, is_frozen: bool = False) -> Pairs:
    """Return those of the candidate `pairs` that agree in length, color, appearance and motion."""
    first, second = videos[pairs[0]], videos[pairs[1]]
    has_same_frames = np.isclose(first["frame_count"], second["frame_count"], rtol=0.01, atol=2)
    is_copy = has_same_frames | np.isclose(first["duration"], second["duration"], rtol=0.01, atol=0.15)
    is_copy &= np.abs(first["color"].astype(int) - second["color"]).max(axis=1) <= _MAX_COLOR_ERROR
    is_copy &= _is_within_error(first, second, "appearance", _MAX_RELATIVE_ERROR)
    if is_frozen:
        is_copy &= np.minimum(first["motion_level"], second["motion_level"]) < _MAX_FROZEN_LEVEL
    else:
        first_fps, second_fps = (part["frame_count"] / part["duration"] for part in (first, second))
        is_resampled = ~np.isclose(first_fps, second_fps, rtol=0.1)
        max_errors = np.where(is_resampled & ~has_same_frames, _MAX_RESAMPLED_RELATIVE_ERROR, _MAX_RELATIVE_ERROR)
        is_copy &= _is_within_error(first, second, "motion", max_errors)
    return pairs[0][is_copy], pairs[1][is_copy]


def _is_within_error(first: np.ndarray, second: np.ndarray, name: str, max_errors: np.ndarray | float) -> np.ndarray:
    levels = first[f"{name}_level"], second[f"{name}_level"]
    differences = _normalize(first[name]) * levels[0][:, None] - _normalize(second[name]) * levels[1][:, None]
    return np.linalg.norm(differences, axis=1) <= np.hypot(max_errors * np.maximum(*levels), _CODING_NOISE)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(min=1)[:, None]


def _iter_similar_pairs(vectors: np.ndarray, min_cosine: float) -> Iterator[Pairs]:
    """Yield pairs of rows of int8 `vectors` [N, D] with a cosine of `min_cosine` or more, in O(N log N) time.

    Each round sorts the rows by the signs of some columns, which similar rows share, and compares all rows within
    blocks of that order. A pair may be yielded in several rounds.
    """
    count, dimension = vectors.shape
    if count < 2:
        return
    round_count, block_size = (1, count) if count <= _MAX_EXHAUSTIVE_COUNT else (_ROUND_COUNT, _BLOCK_SIZE)
    unit_vectors = np.pad(_normalize(vectors), ((0, 1), (0, 0)))  # the zero row fills the last block
    signs, is_earlier = vectors > 0, np.tri(block_size, k=-1, dtype=bool)
    for round_index in range(round_count):
        columns = (round_index * dimension // round_count + np.arange(32)) % dimension
        codes = np.ascontiguousarray(np.packbits(signs[:, columns], axis=1)).view(">u4")[:, 0].astype(np.uint32)
        blocks = np.pad(np.argsort(codes, stable=True), (0, -count % block_size), constant_values=count)
        pairs = []
        for rows in blocks.reshape(-1, block_size):
            block = unit_vectors[rows]
            cosines = block @ block.T
            if len(matched := np.flatnonzero(((cosines >= min_cosine) & is_earlier).any(axis=1))):
                cosines = (cosines * is_earlier)[matched]
                nearest = np.argsort(-cosines, axis=1)[:, :_MAX_NEIGHBOR_COUNT]
                first, rank = np.nonzero(np.take_along_axis(cosines, nearest, axis=1) >= min_cosine)
                pairs.append((rows[matched[first]], rows[nearest[first, rank]]))
        if pairs:
            yield _concatenate_pairs(pairs)


def _concatenate_pairs(pairs: list[Pairs]) -> Pairs:
    return np.concatenate([first for first, _ in pairs]), np.concatenate([second for _, second in pairs])


def _find_components(count: int, pairs: list[Pairs]) -> np.ndarray:
    if not any(len(first) for first, _ in pairs):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = _concatenate_pairs(pairs)
    return connected_components(coo_array((np.ones(len(edges[0])), edges), (count, count)), directed=False)[1]
