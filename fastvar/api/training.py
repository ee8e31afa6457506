"""`fastvar.train_model`, and the part of `fastvar train` that it shares."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch

from fastvar.api.session import isolate_call
from fastvar.datasets.demo import get_demo_dataset
from fastvar.devices.distributed import join_process_group
from fastvar.devices.selection import select_dtype
from fastvar.inference.recognizer import Recognizer, load
from fastvar.recipes.config import load_config
from fastvar.recipes.files import list_recipes, parse_overrides
from fastvar.runs.compatibility import reset_missing_settings
from fastvar.runs.inputs import RunRequest
from fastvar.runs.outputs import REPORT, validate_output_file
from fastvar.runs.run_directory import RunDirectory, resolve_data_path
from fastvar.runs.run_identity import get_default_run_directory, select_run_version
from fastvar.training.interrupts import Interrupted
from fastvar.training.pipeline import train
from fastvar.training.runtime import Runtime
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError

_UNLOGGED_KEYS = ("version", "per_class")  # class names may not be valid metric names


def train_model(
    data: str | os.PathLike[str],
    output_directory: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] = "default",
    overrides: Sequence[str] = (),
    *,
    split: int = 1,
    device: str | torch.device | None = None,
    amp: bool = False,
    kernels: str = "fused",
    callback: Callable[[dict[str, float]], object] | None = None,
) -> Recognizer:
    """Train as `fastvar train` does, and return the model as `load` does. The same call again resumes the run.

    Args:
        data: The labeled videos: a directory or a label file.
        output_directory: The run directory. By default it is under runs/, and named after the settings.
        config: A recipe's name, or a YAML file.
        overrides: `key=value` settings, such as "train.epochs=30".
        split: Which of the data set's official splits, from 1.
        device: By default, a GPU if there is one.
        amp: Whether to train in mixed precision.
        kernels: "fused" for fastvar's kernels, or "reference" for PyTorch's operators.
        callback: Called with the numbers of each epoch, named as "rgb/val_top1" is, and last with those of the
            summary, named as "summary/top1" is. "step" counts the calls from 0.
    """
    if callback is not None and not callable(callback):
        raise UserError(f"callback must be a function of one dict, not {type(callback).__name__}")
    steps = count()

    def log_metrics(prefix: str, values: Mapping[str, Any]) -> None:
        if callback is not None:
            callback({"step": next(steps)} | _flatten_numbers(prefix, values))

    with isolate_call(kernels), join_process_group(str(device or "auto")) as (group, process_device):
        runtime = Runtime(
            process_device,
            select_dtype(process_device, amp),
            kernels,
            group,
            lambda row: log_metrics(row["stream"], row),
        )
        paths = Path(data), None if output_directory is None else Path(output_directory)
        try:
            run, has_trained = train_run(*paths, os.fspath(config), overrides, runtime, split=split, amp=amp)
        except Interrupted as interruption:
            if interruption.status == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None
            raise SystemExit(interruption.status) from None
        group.run_on_main_process(lambda: update_report(run, is_stale=has_trained))
        if group.is_main_process:
            log_metrics("summary", run.read_summary())
    return load(run.path, process_device, kernels=kernels)


def train_run(
    data: Path | None,
    output_directory: Path | None,
    config_name: str,
    overrides: Sequence[str],
    runtime: Runtime,
    *,
    split: int,
    amp: bool,
    profile: bool = False,
) -> tuple[RunDirectory, bool]:
    """Select the run directory and train what remains of it. Return it, and False if it was already finished.

    `data` is None for the demo set. The other parameters are as for `train_model`. Raises `Interrupted`.
    """
    config, group = load_config(config_name, overrides), runtime.group
    label = "-".join([Path(config_name).stem, *([data.stem] if data else [])])
    data_path = data or group.run_on_main_process(get_demo_dataset)
    precision = "amp" if amp else "float32"  # not the dtype, which may change with the device
    # A recipe's own schedule is not a request to extend a trial run.
    keys = parse_overrides(overrides)
    may_extend = config_name not in list_recipes() or any(key.endswith("train.epochs") for key in keys)

    def select_run() -> tuple[RunDirectory, RunDirectory | None]:
        first = get_default_run_directory(Path("runs"), label, config, data_path, split, precision, runtime.kernels)
        return select_run_version(first, RunRequest(config, resolve_data_path(data_path), split, may_extend))

    run, previous = (
        (RunDirectory(output_directory), None) if output_directory else group.run_on_main_process(select_run)
    )
    config = group.run_on_main_process(lambda: reset_missing_settings(run, config, overrides))
    try:
        has_trained = train(config, data_path, run, runtime, split, profile, may_extend=may_extend, previous=previous)
    except Interrupted:
        if group.is_main_process:
            print_notice(f"Stopped, and saved in {run.path}. Run the same command to resume.")
        raise
    if group.is_main_process and not has_trained:
        print_notice(f"{run.path} is already finished. Give more --epochs to extend it, or another --out.")
    return run, has_trained


def update_report(run: RunDirectory, is_stale: bool) -> None:
    """Write the HTML report of the finished `run` if it `is_stale` or missing."""
    from fastvar.reporting.html.page import write_report  # imports matplotlib

    if is_stale or not run.report.exists():
        validate_output_file("--out", run.report, REPORT)
        write_report([run.path], run.report)


def _flatten_numbers(name: str, value: Any) -> dict[str, float]:
    """Return the numbers in the nested mappings of `value`, by their keys joined with slashes."""
    if not isinstance(value, Mapping):
        return {name: value} if isinstance(value, int | float) and not isinstance(value, bool) else {}
    parts = (_flatten_numbers(f"{name}/{key}", item) for key, item in value.items() if key not in _UNLOGGED_KEYS)
    return {key: number for part in parts for key, number in part.items()}
