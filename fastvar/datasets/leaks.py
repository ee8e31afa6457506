"""Excludes evaluation clips that training saw, and warns of other relations between the clips of a data set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastvar.datasets.matching import find_overlaps
from fastvar.datasets.validation import create_problem, load_metadata
from fastvar.structures.fingerprints import create_clip_records
from fastvar.structures.samples import ClipKey, Dataset, Problem, Sample
from fastvar.utils.errors import UserError


def get_copy_key(sample: Sample, video_keys: Mapping[Path, str]) -> ClipKey:
    """Return a key that is equal for the same interval of copies of a video. `video_keys` are a `DatasetScan`'s."""
    return video_keys[sample.path], sample.seconds, sample.frames


def exclude_split_leaks(
    samples: list[Sample], video_keys: Mapping[Path, str]
) -> tuple[list[Sample], dict[str, list[Problem]]]:
    """Return `samples` with no split for clips that overlap one of an earlier split, and those clips by split."""
    samples = list(samples)
    problems: dict[str, list[Problem]] = {}
    ids = {key: index for index, key in enumerate(video_keys.values())}
    video_ids = np.array([ids[video_keys[sample.path]] for sample in samples], np.int64)
    for split, earlier_splits in (("val", ["train"]), ("test", ["train", "val"])):
        splits = np.array([sample.split for sample in samples], str)
        is_later, is_earlier = splits == split, np.isin(splits, earlier_splits)
        is_shared = np.isin(video_ids, np.intersect1d(video_ids[is_later], video_ids[is_earlier]))
        rows, earlier_rows = np.flatnonzero(is_later & is_shared), np.flatnonzero(is_earlier & is_shared)
        clips, references = (
            create_clip_records(load_metadata(samples[row] for row in part)) for part in (rows, earlier_rows)
        )
        matches = find_overlaps(clips, references, (video_ids[rows], video_ids[earlier_rows]))
        problems[split] = []
        for row, original_row in zip(rows[matches >= 0], earlier_rows[matches[matches >= 0]], strict=True):
            original = samples[original_row]
            reason = f"duplicates the {original.split} video {original.path}"
            problems[split].append(_create_leak_problem(samples[row], reason))
            samples[row] = replace(samples[row], split="")
    return samples, problems


def exclude_seen_clips(dataset: Dataset, seen_clips: np.ndarray, model_name: str) -> Dataset:
    """Return `dataset` with the test samples that overlap `seen_clips` moved to `leaked`.

    Args:
        dataset: A test sample without metadata, whose video is gone, is kept.
        seen_clips: `CLIP_DTYPE` [N].
        model_name: The model that was trained on those, for messages.
    """
    matches = iter(find_overlaps(create_clip_records(s.metadata for s in dataset.test if s.metadata), seen_clips))
    return exclude_test_samples(dataset, [bool(s.metadata and next(matches) >= 0) for s in dataset.test], model_name)


def exclude_test_samples(dataset: Dataset, is_leaked: Sequence[bool], model_name: str) -> Dataset:
    """Move the test samples that `is_leaked` marks, which `model_name` saw, to `leaked`. At least one must remain."""
    if dataset.test and all(is_leaked):
        raise UserError(
            f"{model_name} was trained on all {len(dataset.test)} test videos, or on copies of them, such as "
            f"{dataset.test[0].path}. A score would be meaningless: test on other videos, or use fastvar predict"
        )
    pairs = list(zip(dataset.test, is_leaked, strict=True))
    reason = f"was seen in the training of {model_name}"
    leaked = [_create_leak_problem(sample, reason) for sample, is_seen in pairs if is_seen]
    return replace(dataset, test=[sample for sample, is_seen in pairs if not is_seen], leaked=dataset.leaked + leaked)


def _create_leak_problem(sample: Sample, reason: str) -> Problem:
    subject = f"this {sample.split} video"
    if interval := sample.seconds or sample.frames:
        subject += f" from {interval[0]:g} to {interval[1]:g}{' s' if sample.seconds else ''}"
    return create_problem(sample, f"{subject} {reason}, so it is not scored")


def find_duplicates(samples: list[Sample], video_keys: Mapping[Path, str]) -> list[Problem]:
    """Return warnings for `samples` that repeat a clip under another label, or on another line."""
    first_by_key: dict[ClipKey, Sample] = {}
    problems = []
    for sample in samples:
        first = first_by_key.setdefault(get_copy_key(sample, video_keys), sample)
        if first.class_name != sample.class_name:
            reason = f"is identical to {first.path}, which is labelled {first.class_name}"
            problems.append(create_problem(sample, reason))
        elif first is not sample and (first.path, first.split) == (sample.path, sample.split):
            problems.append(create_problem(sample, "is listed again, and counts each time"))
    return problems


def find_shared_groups(samples: list[Sample], splits: Sequence[str], path: str | Path) -> list[Problem]:
    """Return one warning for the data set `path` if `samples` of `splits` share a group with training clips."""
    groups = {sample.group for sample in samples if sample.split == "train"}
    if not (shared := [sample for sample in samples if sample.split in splits and sample.group in groups]):
        return []
    reason = (
        f"{len(shared)} val or test clips, such as {shared[0].path.name}, share a group or recording with "
        "training clips, which inflates the score. data.partition=groups generates a new split"
    )
    return [Problem(str(path), reason)]
