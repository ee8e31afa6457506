"""Trains several configs over splits and seeds.

Every stream is a run of its own, in a directory that its settings name. So configs that share a stream train it once,
and a config with several streams only fuses such runs.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from fastvar.config.data import DataConfig, get_split_options
from fastvar.datasets.factory import inspect_dataset
from fastvar.datasets.layouts.detection import read_layout
from fastvar.datasets.splits import validate_trainable
from fastvar.experiments.variants import Variant
from fastvar.recipes.config import Config
from fastvar.runs.inputs import RunRequest
from fastvar.runs.run_directory import RunDirectory, resolve_data_path
from fastvar.runs.run_identity import get_default_run_directory, select_run_version
from fastvar.training.pipeline import train
from fastvar.training.run_fusion import fuse_runs
from fastvar.training.runtime import Runtime
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError


@dataclass
class Trial:
    """The run of one variant on one split with one seed."""

    variant: Variant
    split: int
    seed: int
    run: RunDirectory


def list_default_splits(data: Path, config: DataConfig | None = None) -> list[int]:
    """Return the numbers of the data set's official splits, up to the usual three, or `[1]` if it has none."""
    splits = [1]
    if read_layout(data, 1, config).has_numbered_splits:
        for split in (2, 3):
            try:
                read_layout(data, split, config)
            except UserError:
                break
            splits.append(split)
    return splits


def validate_splits(variants: Sequence[Variant], data: Path, splits: Sequence[int], needs_validation: bool) -> None:
    """Raise `UserError` before any training if a split cannot be trained on, or lacks needed validation videos."""
    split_configs = {str(get_split_options(variant.config.data)): variant.config.data for variant in variants}
    for config, split in product(split_configs.values(), splits):
        scan = inspect_dataset(data, config, split)
        validate_trainable(scan, data)
        if needs_validation and not any(sample.split == "val" for sample in scan.samples):
            raise UserError(f"--score val needs validation videos, and split {split} has none; raise data.holdout")


def run_trials(
    variants: Sequence[Variant],
    data: Path,
    splits: Sequence[int],
    seeds: Sequence[int],
    output_directory: Path,
    runtime: Runtime,
) -> list[Trial]:
    """Complete a run for every seed, split and variant. The variants vary fastest, for early comparisons."""
    trials = []
    cases = list(product(seeds, splits, variants))
    for case_number, (seed, split, variant) in enumerate(cases, 1):
        if runtime.group.is_main_process:
            print_notice(f"[{case_number}/{len(cases)}] {variant.name}, split {split}, seed {seed}")
        run = _complete_run(
            replace(variant.config, seed=seed), Path(variant.recipe).stem, data, split, output_directory, runtime
        )
        trials.append(Trial(variant, split, seed, run))
    return trials


def _complete_run(
    config: Config, label: str, data: Path, split: int, output_directory: Path, runtime: Runtime
) -> RunDirectory:
    run = runtime.group.run_on_main_process(
        lambda: get_default_run_directory(
            output_directory, label, config, data, split, str(runtime.dtype), runtime.kernels, include_epochs=True
        )
    )
    if len(config.streams) == 1:
        request, first = RunRequest(config, resolve_data_path(data), split), run
        # Without a predecessor, so that all variants are tested on the same videos.
        run, _ = runtime.group.run_on_main_process(lambda: select_run_version(first, request))
        train(config, data, run, runtime, split)
        return run
    stream_runs = [
        _complete_run(
            Config({name: stream}, seed=config.seed), f"{label}-{name}", data, split, output_directory, runtime
        )
        for name, stream in config.streams.items()
    ]
    versions = [re.findall(r"-v\d+$", stream_run.path.name) for stream_run in stream_runs]
    if any(versions):  # the inputs have changed since the first fusion
        run = RunDirectory(str(run.path) + "".join(version[0] if version else "-v1" for version in versions))
    runtime.group.run_on_main_process(lambda: None if run.is_finished else fuse_runs(stream_runs, run, config.fusion))
    return run
