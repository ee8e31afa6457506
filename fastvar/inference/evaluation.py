"""Evaluation of a stored model on its run's test list or on other data."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastvar.config.conversion import to_plain
from fastvar.config.data import LAYOUT_SETTINGS, DataConfig
from fastvar.datasets.factory import open_dataset, open_test_dataset, read_inputs, relabel_test_split
from fastvar.datasets.leaks import exclude_seen_clips, exclude_test_samples
from fastvar.devices.distributed import SINGLE_PROCESS_GROUP, ProcessGroup
from fastvar.inference.scoring import score_streams
from fastvar.metrics.classification import compute_metrics
from fastvar.metrics.scores import Scores, deduplicate_problems, fuse_scores
from fastvar.recipes.config import parse_layout_config
from fastvar.runs.inputs import find_data_changes, format_differences, restore_dataset
from fastvar.runs.model_file import StoredModel
from fastvar.runs.provenance import collect_training_clips
from fastvar.runs.run_directory import RunDirectory
from fastvar.structures.samples import BACKGROUND, DEFAULT_SPLIT_NUMBER, Dataset, get_clip_name
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError


def select_test_dataset(
    run: RunDirectory, model: StoredModel, data: Path | None, split: int | None, overrides: Sequence[str] = ()
) -> Dataset:
    """Return the data set whose `test` samples `model` is evaluated on: as it is now, without what training saw.

    Args:
        run: The model's run directory, which need not exist.
        model: Supplies the classes, the training clips and how label files are read.
        data: A labeled data set. None selects the run's own test list.
        split: The number of an official split, or None for the run's.
        overrides: `key=value` settings that say how `data` is read, such as `data.columns.label=kind`.
    """
    if overrides and data is None:
        raise UserError(f"{overrides[0]} says how other data is read; name that data with --data")
    record = run.read_record() if run.record.exists() else None
    if record and data is None and split in (None, record["split"]):
        return _open_own_test_list(run, model)
    if data is None and record is None:
        raise UserError(f"{run.path} has no record of its test list; name labeled videos with --data")
    root = data or Path(record["data"])  # type: ignore[index]
    is_own_data = record is not None and str(root) == record["data"]
    if split is None:
        split = record["split"] if record and is_own_data else DEFAULT_SPLIT_NUMBER
    config = next(iter(model.streams.values())).data
    if not is_own_data:  # other data has its own layout, but frame directories keep the rate that prediction uses
        config = replace(config, **{name: getattr(DataConfig(), name) for name in LAYOUT_SETTINGS if name != "fps"})
    config = parse_layout_config(overrides, config)
    dataset = open_test_dataset(root, model.classes, split=split, background=BACKGROUND in model.classes, config=config)
    return _exclude_training_clips(dataset, run, model)


def _open_own_test_list(run: RunDirectory, model: StoredModel) -> Dataset:
    """Return the stored test list or, if the data has been edited since, the current one."""
    record, config = run.read_record(), run.read_config().data
    if not (data := Path(record["data"])).exists():
        raise UserError(f"the run's data set, {data}, does not exist; name labeled videos with --data")
    current = read_inputs(data, config, record["split"])
    if edits := find_data_changes(run, current, data).edits:
        print_notice(f"{data} has changed since training, and is scored as it is now:{format_differences(edits)}")
        dataset = open_dataset(data, config, record["split"], run.read_dataset())
        return _exclude_training_clips(relabel_test_split(dataset, model.classes, data), run, model)
    dataset = restore_dataset(run, current)
    is_checked = model.training_clips is not None or config.partition == "clips"
    return dataset if is_checked else _exclude_training_clips(dataset, run, model)


def _exclude_training_clips(dataset: Dataset, run: RunDirectory, model: StoredModel) -> Dataset:
    if model.training_clips is not None:
        return exclude_seen_clips(dataset, model.training_clips, "the model")
    if not run.has_record():
        print_notice("This model file does not record its training videos, so they cannot be left out of the score.")
        return dataset
    dataset = exclude_seen_clips(dataset, collect_training_clips(run), "the model")
    # 0.3.0 stored no fingerprints, so a training video that has moved is known only by its name and size.
    videos, stored = run.read_record().get("videos", {}), run.read_dataset()
    lost_names = {get_clip_name(s, s.path.parent) for s in stored.train + stored.val if not s.path.exists()}
    keys = {
        (Path(name).name, size)
        for name, (_, role, size) in videos.items()
        if role != "test" and Path(name).name in lost_names
    }
    is_leaked = [
        s.path.is_file() and (get_clip_name(s, s.path.parent), s.path.stat().st_size) in keys for s in dataset.test
    ]
    return exclude_test_samples(dataset, is_leaked, "the model")


def evaluate_clips(
    model: StoredModel, dataset: Dataset, dtype: torch.dtype = torch.float32, group: ProcessGroup = SINGLE_PROCESS_GROUP
) -> tuple[Scores, dict[str, Any]]:
    """Return the fused scores and metrics of `model` on `dataset.test`, in `dtype`, sharded over `group`."""
    streams = score_streams(model.streams, dataset.test, model.classes, dtype, group)
    scores = fuse_scores(streams, model.weights)
    if not scores.samples:
        example = f"; {scores.skipped[0].path}: {scores.skipped[0].reason}" if scores.skipped else ""
        raise UserError(f"none of the {len(dataset.test)} test videos could be read{example}")
    scores.skipped = deduplicate_problems([*dataset.skipped, *scores.skipped])
    scores.model_checksum = model.checksum
    by_stream = {"streams": {name: result.top1 for name, result in streams.items()}} if len(streams) > 1 else {}
    return scores, compute_metrics(scores) | by_stream | {"leaked": to_plain(dataset.leaked), "model": model.checksum}


def get_scores_filename(data: Path | None, split: int | None, overrides: Sequence[str] = ()) -> str:
    """Return a file name that is specific to the arguments, so that evaluations do not overwrite each other."""
    digest = hashlib.sha256(b"\0".join(map(os.fsencode, [str(data), *overrides]))).hexdigest()[:6]
    name = "evaluation" if data is None else f"evaluation-{data.stem}-{digest}"
    return f"{name}.json" if split is None else f"{name}-split{split}.json"
