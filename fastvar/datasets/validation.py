"""Validation of a data set's annotations against the contents of its videos."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fastvar.datasets.background import create_background_samples, get_interval_seconds
from fastvar.datasets.groups import match_group_pattern, merge_groups, parse_source_name
from fastvar.datasets.layouts.annotations import Annotations
from fastvar.datasets.layouts.labels import get_label_indices, normalize_label
from fastvar.datasets.matching import cluster_copies
from fastvar.structures.fingerprints import decode_fingerprints
from fastvar.structures.samples import BACKGROUND, DEFAULT_FPS, ClipMetadata, Problem, Sample
from fastvar.utils.errors import VideoError
from fastvar.video.frame_index import VideoMetadata
from fastvar.video.index_cache import count_sample_frames, index_videos

_MAX_OVERRUN_SECONDS = 1.0  # a clip may end this long after its video without a warning


@dataclass(frozen=True)
class DatasetScan:
    """The readable samples of a data set in annotation order, each with its label, group and metadata."""

    description: str
    classes: list[str]
    samples: list[Sample]
    video_indexes: dict[Path, VideoMetadata]
    video_keys: dict[Path, str]  # equal for copies of one video
    skipped: list[Problem]
    warnings: list[Problem]
    annotated_splits: Sequence[str] = ()  # set by `assign_splits`: each sample's `split` before the assignment
    leaked: Sequence[Problem] = ()  # also set by it; see `Dataset`


def scan_samples(
    annotations: Annotations, background: bool = False, group_pattern: str | None = None, fps: float = DEFAULT_FPS
) -> DatasetScan:
    """Index the videos of `annotations`. With `background`, add samples for the gaps between annotated intervals.

    `group_pattern` and `fps` are the settings `data.group_pattern` and `data.fps`.
    """
    samples, classes = annotations.samples, annotations.classes
    if fps != DEFAULT_FPS:
        samples = [replace(sample, fps=fps) for sample in samples]
    results = index_videos((sample.path for sample in samples if not sample.error_message), fps)
    indexes = {path: index for path, index in results.items() if isinstance(index, VideoMetadata)}
    if background and (gaps := create_background_samples(samples, indexes)):
        aliases = {name for name in {sample.class_name for sample in samples} if normalize_label(name) == BACKGROUND}
        samples = [replace(s, class_name=BACKGROUND) if s.class_name in aliases else s for s in samples] + gaps
        classes = classes and [*(name for name in classes if normalize_label(name) != BACKGROUND), BACKGROUND]
    readable, skipped, warnings = [], [], list(annotations.warnings)
    for sample in samples:
        if sample.error_message:
            skipped.append(create_problem(sample, sample.error_message))
        elif isinstance(index := results[sample.path], VideoError):
            skipped.append(Problem(str(sample.path), index.reason))
        else:
            try:
                metadata = _create_metadata(sample, index)
            except VideoError as error:
                skipped.append(create_problem(sample, error.reason))
                continue
            warnings += _find_clip_warnings(sample, index)
            if sample.seconds and sample.seconds[1] == math.inf:
                sample = replace(sample, seconds=(sample.seconds[0], index.duration_seconds + _MAX_OVERRUN_SECONDS))
            readable.append((sample, metadata))
    class_names = {sample.class_name for sample, _ in readable}
    classes = classes or sorted(class_names - {""})
    labels = get_label_indices(class_names, classes)
    video_keys = _compute_video_keys(indexes)
    groups = merge_groups([_get_group_keys(sample, video_keys[sample.path], group_pattern) for sample, _ in readable])
    samples = [
        replace(sample, label=labels[sample.class_name], group=group, metadata=metadata)
        for (sample, metadata), group in zip(readable, groups, strict=True)
    ]
    skipped, warnings = list(dict.fromkeys(skipped)), list(dict.fromkeys(warnings))
    return DatasetScan(annotations.layout, classes, samples, indexes, video_keys, skipped, warnings)


def load_metadata(samples: Iterable[Sample]) -> list[ClipMetadata]:
    """Return the metadata of the readable `samples`. Only samples that carry none are indexed."""
    samples = list(samples)
    unindexed = [sample for sample in samples if not sample.metadata]
    indexed = scan_samples(Annotations("", unindexed)).samples if unindexed else []
    return [sample.metadata for sample in samples + indexed if sample.metadata]


def _create_metadata(sample: Sample, index: VideoMetadata) -> ClipMetadata:
    count = count_sample_frames(sample) if sample.seconds or sample.frames else index.frame_count
    aspect_ratio = index.width * index.pixel_aspect / index.height
    start, end = get_interval_seconds(sample, index)
    end = min(end, index.duration_seconds)
    fractions = start / index.duration_seconds, end / index.duration_seconds
    return ClipMetadata(count, end - start, aspect_ratio, index.digest, index.fingerprint, *fractions)


def _find_clip_warnings(sample: Sample, index: VideoMetadata) -> list[Problem]:
    warnings = [Problem(str(sample.path), index.warning)] if index.warning else []
    if sample.seconds and index.duration_seconds + _MAX_OVERRUN_SECONDS < sample.seconds[1] < math.inf:
        reason = (
            f"the clip ends at {sample.seconds[1]:g} s "
            f"but the video at {index.duration_seconds:g} s, so it was truncated"
        )
        warnings.append(create_problem(sample, reason))
    return warnings


def create_problem(sample: Sample, reason: str) -> Problem:
    """Return a problem for `sample`, with the annotation line that lists it appended to `reason`."""
    return Problem(str(sample.path), f"{reason} ({sample.origin})" if sample.origin else reason)


def _compute_video_keys(indexes: dict[Path, VideoMetadata]) -> dict[Path, str]:
    """Return "~" and the smallest digest among the copies of each video. "~" sorts after any readable group name."""
    ids = cluster_copies(decode_fingerprints(index.fingerprint for index in indexes.values())).tolist()
    pairs = sorted(zip((index.digest for index in indexes.values()), ids, strict=True), reverse=True)
    key_by_id = {video_id: f"~{digest}" for digest, video_id in pairs}
    return {path: key_by_id[video_id] for path, video_id in zip(indexes, ids, strict=True)}


def _get_group_keys(sample: Sample, video_key: str, group_pattern: str | None) -> list[str]:
    """Return the identifiers of a clip's source. None contains a directory, so moving the data preserves a split."""
    name = match_group_pattern(group_pattern, sample.path) if group_pattern else ""
    return [key for key in (video_key, parse_source_name(sample.path.name), sample.group, name) if key]
