"""Fuses trained streams, and writes the model, scores and summary that complete a run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from fastvar.config.conversion import to_plain
from fastvar.config.training import FusionConfig
from fastvar.inference.timeline_evaluation import write_timelines
from fastvar.metrics.classification import compute_metrics
from fastvar.metrics.label_errors import find_label_errors
from fastvar.metrics.scores import (
    Scores,
    align_scores,
    concatenate_scores,
    deduplicate_problems,
    fuse_scores,
    write_scores,
)
from fastvar.recipes.config import get_model_scores_name
from fastvar.recipes.files import FUSED
from fastvar.runs.extension import archive_stale_scores
from fastvar.runs.model_file import StoredModel, save_model
from fastvar.runs.provenance import collect_training_clips
from fastvar.runs.run_directory import RunDirectory
from fastvar.streams.fusion import select_fusion_weights, select_validatable_scores
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Problem
from fastvar.training.timeline.stage import TimelineResult
from fastvar.utils.serialization import write_json

PER_STREAM_KEYS = ("epochs", "kept_epoch", "kernel_selection", "scoring_decoder")  # summary entries keyed by stream
_SHARED_KEYS = ("data", "description", "train_videos", "val_videos", "device", "dtype", "kernels", "processes")


@dataclass
class StreamResult:
    """A trained stream with its scores."""

    stream: Stream
    validation_scores: Scores
    test_scores: Scores
    skipped: list[Problem]  # while indexing and training
    metadata: dict[str, Any]  # the summary's entries about training, as for a run of this stream alone
    # Out-of-fold, like `validation_scores`, for a cross-validated stream. None for one trained by gradient descent.
    train_scores: Scores | None = None


def write_results(
    run: RunDirectory,
    results: dict[str, StreamResult],
    fusion: FusionConfig,
    clip_seconds: float | None,
    timeline: TimelineResult | None = None,
) -> None:
    """Fuse or calibrate the streams, then write the model, the scores and, last, the summary.

    Args:
        run: The locked run directory.
        results: By stream name, in the order of `fusion.weights`.
        fusion: How the streams are weighted.
        clip_seconds: The median duration of the training clips, if known.
        timeline: What was fitted to the windows of recordings, if anything.
    """
    validation_scores = {name: result.validation_scores for name, result in results.items()}
    test_scores = {name: result.test_scores for name, result in results.items()}
    metadata = _merge_metadata([result.metadata for result in results.values()])
    train_scores = {name: result.train_scores for name, result in results.items() if result.train_scores}
    out_of_fold_scores = {
        name: concatenate_scores(train_scores[name], validation_scores[name]) for name in train_scores
    }
    weights, is_learned = select_fusion_weights(validation_scores, fusion, out_of_fold_scores)
    metadata["suspected_label_errors"] = find_label_errors(
        _fuse_out_of_fold_scores(out_of_fold_scores, weights) or fuse_scores(validation_scores, weights)
    )
    if len(results) == 1:  # its scores are the model's, so they include the weight
        validation_scores, test_scores = (
            dict.fromkeys(scores, fuse_scores(scores, weights)) for scores in (validation_scores, test_scores)
        )
    else:
        validation_scores, test_scores = (
            {**align_scores(scores), FUSED: fuse_scores(scores, weights)} for scores in (validation_scores, test_scores)
        )
        metadata["streams"] = {name: test_scores[name].top1 for name in results}
        metadata["fusion"] = {"weights": weights, "learned": is_learned}
    model_scores = test_scores[get_model_scores_name(results)]
    streams = {name: replace(result.stream, weight=weights[name]) for name, result in results.items()}
    top1 = {name: scores.top1 for name, scores in test_scores.items()}
    model = StoredModel(model_scores.classes, streams, clip_seconds, top1, training_clips=collect_training_clips(run))
    model.timeline = timeline.timeline if timeline else None
    model_checksum = save_model(run.model, model)
    archive_stale_scores(run, model_checksum)
    if timeline:
        write_timelines(run.timelines, timeline.evaluation.comparisons, model_checksum)
        metadata["timeline"], metadata["seconds"]["timeline"] = timeline.evaluation.metrics, timeline.seconds
    skipped = [problem for result in results.values() for problem in result.skipped]
    for split, scores_by_name in (("train", train_scores), ("val", validation_scores), ("test", test_scores)):
        for name, scores in scores_by_name.items():
            write_scores(run.get_scores_path(name, split), replace(scores, model_checksum=model_checksum))
            skipped += scores.skipped
    metrics = compute_metrics(model_scores) | {"skipped": to_plain(deduplicate_problems(skipped))}
    metrics["leaked"] = to_plain(run.read_dataset().leaked)
    model_metadata = {"model": model_checksum, "classes": model_scores.classes, "clip_seconds": clip_seconds}
    write_json(run.summary, "summary", metrics | metadata | model_metadata, indent=2)


def _fuse_out_of_fold_scores(out_of_fold_scores: dict[str, Scores], weights: dict[str, float]) -> Scores | None:
    """Return None if no cross-validated stream has a weight above 0."""
    if not any(weights[name] for name in out_of_fold_scores):
        return None
    return select_validatable_scores(fuse_scores(out_of_fold_scores, weights))


def _merge_metadata(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the metadata of a run that trains `parts` in turn. Summaries of earlier releases lack some keys."""
    durations = [part["seconds"]["data"] + part["seconds"]["steps"] for part in parts]
    video_count = sum(part["videos_per_second"] * seconds for part, seconds in zip(parts, durations, strict=True))
    stepped = [part for part in parts if part.get("first_step_seconds") is not None]
    return {
        "videos_per_second": video_count / sum(durations),
        "seconds": {phase: sum(part["seconds"][phase] for part in parts) for phase in parts[0]["seconds"]},
        "first_step_seconds": stepped[0]["first_step_seconds"] if stepped else None,
        "host_seconds_per_step": median(part["host_seconds_per_step"] for part in stepped) if stepped else None,
        **{key: {name: value for part in parts for name, value in part[key].items()} for key in PER_STREAM_KEYS},
        **{key: parts[0].get(key) for key in _SHARED_KEYS},
    }
