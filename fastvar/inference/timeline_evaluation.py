"""Evaluation of a model's timelines on annotated recordings, and the file that holds them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastvar.config.conversion import to_plain
from fastvar.datasets.recordings import list_recordings
from fastvar.devices.distributed import SINGLE_PROCESS_GROUP, ProcessGroup
from fastvar.inference.excerpts import Excerpt, detect_events, list_scored_windows, plan_excerpts
from fastvar.inference.scoring import score_streams
from fastvar.inference.timeline_model import create_timeline_model
from fastvar.metrics.scores import deduplicate_problems, fuse_scores
from fastvar.metrics.temporal import Comparison, Detection, compute_timeline_metrics
from fastvar.runs.model_file import StoredModel
from fastvar.structures.samples import Dataset, Sample
from fastvar.structures.timeline import Recording, Segment
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import read_json, write_json

TRADE_OFF_THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_EXCERPT_WINDOW_COUNT = 128


@dataclass(frozen=True)
class TimelineEvaluation:
    """The true and detected events of each recording, and their metrics as JSON values."""

    comparisons: list[Comparison]
    metrics: dict[str, Any]


def evaluate_timelines(
    model: StoredModel,
    dataset: Dataset,
    dtype: torch.dtype = torch.float32,
    group: ProcessGroup = SINGLE_PROCESS_GROUP,
    *,
    window: float | None = None,
    step: float | None = None,
    threshold: float | None = None,
    max_window_count: int | None = None,
) -> TimelineEvaluation:
    """Compare the timelines of `model` with the recordings of `dataset.test`, in `dtype`, sharded over `group`.

    `window`, `step` and `threshold` are those of `create_timeline_model`. Of more than `max_window_count` windows,
    evenly spaced excerpts are scored. The metrics are those of `compute_timeline_metrics`, and `trade_off`: the
    recall and the false alarms with each of `TRADE_OFF_THRESHOLDS`.
    """
    model, settings = create_timeline_model(model, window, step, threshold)
    recordings = list_recordings(dataset, dataset.test, settings.background)
    excerpts = plan_excerpts(recordings, settings.window_seconds, settings.step_seconds)
    total_seconds = sum(excerpt.recording.end - excerpt.recording.start for excerpt in excerpts)
    if max_window_count:
        excerpts = _subsample_excerpts(excerpts, max_window_count)
    samples = [sample for excerpt in excerpts for sample in excerpt.list_samples()]
    if group.is_main_process:
        print_notice(f"Scoring {len(samples)} windows of {settings.window_seconds:g} s in the test recordings.")
    streams = {name: stream for name, stream in model.streams.items() if stream.weight}
    scores = fuse_scores(score_streams(streams, samples, model.classes, dtype, group), model.weights)
    if not scores.samples:
        example = f"; {scores.skipped[0].path}: {scores.skipped[0].reason}" if scores.skipped else ""
        raise UserError(f"none of the test recordings has a window that can be read{example}")
    pairs = [(e.recording, rows) for e, rows in zip(excerpts, list_scored_windows(excerpts, scores), strict=True)]
    comparisons, trade_off = [detect_events(*pair, settings) for pair in pairs], []
    for value in TRADE_OFF_THRESHOLDS:
        candidate = replace(settings, threshold=value, start_thresholds=())
        metrics = compute_timeline_metrics([detect_events(*pair, candidate) for pair in pairs])
        trade_off.append({"threshold": value} | {key: metrics[key] for key in ("recall", "false_alarms_per_hour")})
    metrics = compute_timeline_metrics(comparisons) | {
        "total_seconds": total_seconds,
        "trade_off": trade_off,
        "window_seconds": settings.window_seconds,
        "step_seconds": settings.step_seconds,
        "skipped": to_plain(deduplicate_problems([*dataset.skipped, *scores.skipped])),
        "leaked": to_plain(dataset.leaked),
    }
    return TimelineEvaluation(comparisons, metrics)


def _subsample_excerpts(excerpts: list[Excerpt], max_window_count: int) -> list[Excerpt]:
    if (window_count := sum(map(len, excerpts))) <= max_window_count:
        return excerpts
    parts = [part for excerpt in excerpts for part in excerpt.split_windows(_EXCERPT_WINDOW_COUNT)]
    count = max(1, len(parts) * max_window_count // window_count)
    return [parts[index] for index in (2 * np.arange(count) + 1) * len(parts) // (2 * count)]


def write_timelines(path: Path, comparisons: Sequence[Comparison], model_checksum: str | None) -> None:
    """Write `comparisons` to the JSON file `path`."""
    recordings = [
        {
            "path": str(item.recording.video.path),
            "fps": item.recording.video.fps,
            "start": item.recording.start,
            "end": item.recording.end,
            "events": [{"start": e.start, "end": e.end, "label": e.label} for e in item.recording.events],
            "detections": list(map(asdict, item.detections)),
        }
        for item in comparisons
    ]
    write_json(path, "scores", {"model": model_checksum, "recordings": recordings})


def read_timelines(path: Path) -> list[Comparison]:
    """Read the file that `write_timelines` wrote to `path`."""
    comparisons = []
    for record in read_json(path, "scores")["recordings"]:
        events = tuple(Segment(**event, confidence=None) for event in record["events"])
        recording = Recording(Sample(Path(record["path"]), fps=record["fps"]), record["start"], record["end"], events)
        comparisons.append(Comparison(recording, tuple(Detection(**values) for values in record["detections"])))
    return comparisons
