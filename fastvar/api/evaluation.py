"""`fastvar.evaluate_model`, and the part of `fastvar evaluate` that it shares."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastvar.api.session import isolate_call
from fastvar.devices.distributed import SINGLE_PROCESS_GROUP, ProcessGroup
from fastvar.inference.evaluation import evaluate_clips, select_test_dataset
from fastvar.inference.recognizer import Recognizer, load
from fastvar.inference.timeline_evaluation import evaluate_timelines, write_timelines
from fastvar.metrics.scores import write_scores
from fastvar.recipes.files import parse_overrides
from fastvar.runs.model_file import StoredModel
from fastvar.runs.run_directory import RunDirectory, resolve_data_path
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import read_checksum


class Evaluation(NamedTuple):
    """The JSON-serializable `metrics`, and a function that writes each video's scores to a path."""

    metrics: dict[str, Any]
    write_scores: Callable[[Path], None]


def evaluate_model(
    model: Recognizer | str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    *,
    split: int | None = None,
    timeline: bool = False,
    window: float | None = None,
    step: float | None = None,
    threshold: float | None = None,
) -> dict[str, Any]:
    """Return the metrics that `fastvar evaluate --json` prints. It writes no scores file.

    Args:
        model: From `load` or `train_model`, or a run directory or a model file.
        data: Labeled videos: their test list if they have one, else all. By default, the run's own test list.
        overrides: `key=value` settings that say how `data` is read, such as "data.columns.label=kind".
        split: Which official split's test list, from 1. By default the run's.
        timeline: Whether to score the timelines of whole recordings, and not each labeled clip.
        window: With `timeline`, as for `Recognizer.timeline`.
        step: Likewise.
        threshold: Likewise.
    """
    options = select_timeline_options(timeline, window, step, threshold)
    parse_overrides(overrides)
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if not isinstance(model, Recognizer) or model.stored_model.path is None:
        raise UserError(
            f"model must come from fastvar.load or be a path, not a {type(model).__name__}; "
            "write a network to a file with fastvar.save_model first"
        )
    stored_model, run = model.stored_model, find_model_run(model.stored_model.path)
    if run.model.is_file() and read_checksum(run.model, "model") not in (None, stored_model.checksum):
        run = RunDirectory(run.model)  # the run was trained again, so its lists are another model's
    data_path = None if data is None else resolve_data_path(Path(data))
    with isolate_call("fused"):
        return run_evaluation(stored_model, run, data_path, split, overrides, options, model.dtype).metrics


def select_timeline_options(
    timeline: bool, window: float | None, step: float | None, threshold: float | None
) -> dict[str, float] | None:
    """Return the options that are given, by name, or None without `timeline`."""
    values = {"window": window, "step": step, "threshold": threshold}
    options = {name: value for name, value in values.items() if value is not None}
    if options and not timeline:
        raise UserError(f"--{next(iter(options))} needs --timeline")
    return options if timeline else None


def find_model_run(model_path: Path) -> RunDirectory:
    """Return the run whose model is `model_path`. For any other file, even in a run's directory, it does not exist."""
    run = RunDirectory(model_path.parent)
    return run if model_path == run.model else RunDirectory(model_path)


def run_evaluation(
    model: StoredModel,
    run: RunDirectory,
    data: Path | None,
    split: int | None,
    overrides: Sequence[str],
    timeline_options: Mapping[str, Any] | None,
    dtype: torch.dtype,
    group: ProcessGroup = SINGLE_PROCESS_GROUP,
) -> Evaluation:
    """Score the clips of `select_test_dataset`, or with `timeline_options` its recordings, sharded over `group`."""
    dataset = group.run_on_main_process(lambda: select_test_dataset(run, model, data, split, overrides))
    if timeline_options is None:
        scores, metrics = evaluate_clips(model, dataset, dtype, group)
        return Evaluation(metrics, partial(write_scores, scores=scores))
    result = evaluate_timelines(model, dataset, dtype, group, **timeline_options)
    return Evaluation(
        result.metrics | {"model": model.checksum},
        lambda path: write_timelines(path, result.comparisons, model.checksum),
    )
