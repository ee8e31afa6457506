"""The settings that distinguish one run from another, and the directory name that they give it."""

import hashlib
import re
from pathlib import Path
from typing import Any

from fastvar.config.conversion import AUTO
from fastvar.config.data import MODALITIES
from fastvar.datasets.factory import read_inputs
from fastvar.recipes.config import DEFAULT_MODEL, Config
from fastvar.runs.inputs import RunRequest, find_changes, format_differences
from fastvar.runs.run_directory import RunDirectory, resolve_data_path
from fastvar.utils.console import print_notice

# These affect how a run is computed, and may change when it resumes.
_EXECUTION_KEYS = (
    "data.workers",
    "data.backend",
    "data.nvdec_share",
    "train.accumulate",
    "train.cuda_graph",
    "train.checkpoint_minutes",
)


def get_run_settings(config: Config) -> dict[str, Any]:
    """Return the settings that may not change when a run resumes, keyed as in `Config.to_flat`."""
    return {key: value for key, value in config.to_flat().items() if not key.endswith(_EXECUTION_KEYS)}


def get_default_run_directory(
    parent: Path,
    label: str,
    config: Config,
    data: Path,
    split: int,
    precision: str,
    kernels: str,
    *,
    include_epochs: bool = False,
) -> RunDirectory:
    """Return the directory in `parent` that holds this run under any label, or else a new one.

    Its name is `LABEL-splitN-seedN-DIGEST`. The digest omits settings at their defaults, so that a new setting does not
    change it.

    Args:
        parent: The directory of all runs.
        label: The readable start of a new directory's name.
        config: The settings, before `auto` is resolved.
        data: The data set's path.
        split: Which of its official splits.
        precision: Any text that identifies the requested precision.
        kernels: "fused" or "reference".
        include_epochs: Give each `train.epochs` its own run, for comparison. Otherwise, more epochs extend the run.
    """
    defaults = config.get_defaults().to_flat() | {f"{name}.model.name": DEFAULT_MODEL for name in config.streams}
    settings = sorted(
        (key, value)
        for key, value in get_run_settings(config).items()
        if value != defaults[key] and (include_epochs or not key.endswith(".train.epochs"))
    )
    if not set(config.streams) <= set(MODALITIES):  # the default names, whose order is fixed
        settings.append(("streams", list(config.streams)))
    digest = hashlib.sha256(repr((settings, str(resolve_data_path(data)), precision, kernels)).encode()).hexdigest()
    suffix = f"-split{split}-seed{config.seed}-{digest[:10]}"
    return RunDirectory(min(parent.glob(f"*{suffix}"), default=parent / (re.sub(r"[^\w.-]", "_", label) + suffix)))


def select_run_version(first: RunDirectory, request: RunRequest) -> tuple[RunDirectory, RunDirectory | None]:
    """Return the one of `first`, `first-v2`, ... that `request` continues, or else a new one, and its predecessor.

    `first` is from `get_default_run_directory`, so these runs differ only in their inputs and epochs.
    """
    names = (path.name.removeprefix(f"{first.path.name}-v") for path in first.path.parent.glob("*-v*"))
    numbers = [1, *sorted(int(name) for name in names if name.isdecimal())]
    runs = [_get_version(first, number) for number in numbers]
    if not (started_runs := [run for run in runs if run.is_started]):
        return runs[-1], None
    dataset = read_inputs(request.data, request.config.data, request.split)
    added_epochs, differences = {}, []
    for run in started_runs:
        epoch_changes = {
            name: stream.train.epoch_count - stored.train.epoch_count
            for name, stored in run.read_config().streams.items()
            if (stream := request.config.streams[name]).train.epochs != AUTO
        }
        differences = find_changes(run, request, dataset).list_lines()
        differences += [f"{name} had {-count} more epochs" for name, count in epoch_changes.items() if count < 0]
        if not differences:
            added_epochs[run] = sum(epoch_changes.values())
    if added_epochs:
        return min(added_epochs, key=added_epochs.__getitem__), None
    print_notice(f"{started_runs[-1].path} has other inputs, and is kept:{format_differences(differences)}")
    return _get_version(first, numbers[-1] + runs[-1].is_started), started_runs[-1]


def _get_version(first: RunDirectory, number: int) -> RunDirectory:
    return RunDirectory(f"{first.path}-v{number}") if number > 1 else first
