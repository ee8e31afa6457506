"""A whole run: each stream trained in turn, then the validation and test lists scored."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastvar.data.dali.description import describe_scoring_rule
from fastvar.datasets.factory import open_dataset
from fastvar.inference.references import fit_embedding_detector
from fastvar.inference.scoring import score_streams
from fastvar.metrics.scores import Scores
from fastvar.models.registry import TrainerKind
from fastvar.ops.autotune import start_autotuner
from fastvar.ops.flow.flow_render import RENDER_FLOW
from fastvar.ops.tuning.warmup import start_compilation, start_verification
from fastvar.ops.tvl1.solver import TVL1
from fastvar.optical_flow.store import release_prepared_flow
from fastvar.recipes.config import Config, StreamConfig
from fastvar.runs.inputs import RunRequest
from fastvar.runs.model_file import build_stream
from fastvar.runs.resume import begin_run, lock_run
from fastvar.runs.run_directory import RunDirectory, resolve_data_path
from fastvar.streams.fusion import select_fusion_weights
from fastvar.streams.novelty import fit_novelty_detector
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Dataset, Problem, Sample
from fastvar.training.auto_config import compute_median_duration, compute_sample_budget, resolve_auto_config
from fastvar.training.cache_warmup import precompute_flow, should_precompute_flow
from fastvar.training.finetuning import FinetuneTrainer
from fastvar.training.gradient_trainer import GradientTrainer
from fastvar.training.linear_probe import LinearProbeTrainer
from fastvar.training.profiler import profile_steps
from fastvar.training.results import StreamResult, write_results
from fastvar.training.runtime import Runtime, seed_torch
from fastvar.training.stream_trainer import FitResult, Trainer, check_unreadable_count
from fastvar.training.timeline.stage import train_timeline
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError

_TRAINER_TYPES: dict[TrainerKind, type[Trainer]] = {
    TrainerKind.GRADIENT: GradientTrainer,
    TrainerKind.LINEAR_PROBE: LinearProbeTrainer,
    TrainerKind.FINETUNE: FinetuneTrainer,
}


def train(
    config: Config,
    data: Path,
    run: RunDirectory,
    runtime: Runtime,
    split: int = 1,
    profile: bool = False,
    *,
    may_extend: bool = True,
    previous: RunDirectory | None = None,
) -> bool:
    """Train whatever remains of a run, and write its results. Every process of `runtime.group` must call this.

    Args:
        config: The run's settings, which may include `auto` values.
        data: The data set's directory or list file.
        run: The run directory, which may be new, interrupted or finished.
        runtime: The device, dtype, kernels and process group.
        split: Which of the data set's official splits, from 1.
        profile: Whether to profile a few steps of each stream that takes gradient steps first.
        may_extend: Whether more epochs extend `run`. Otherwise they replace it, as other data or weights do.
        previous: The run on an earlier version of the data, whose drawn test list a new `run` continues.

    Returns:
        False if the run was already finished.
    """
    group, data = runtime.group, resolve_data_path(data)
    if group.is_main_process:
        start_autotuner(runtime.device)
        start_compilation(runtime.device, runtime.dtype, torch.float32)  # the final scores are computed in float32
    with ExitStack() as stack:
        stack.callback(release_prepared_flow)

        def open_run() -> tuple[RunDirectory, Dataset | None, Config, list[str]]:
            predecessor = run if run.is_started else previous
            opened_dataset = open_dataset(data, config.data, split, predecessor.read_dataset() if predecessor else None)
            stack.enter_context(lock_run(run, config.streams))
            budget = compute_sample_budget(runtime.device, runtime.dtype, group.size)
            training_run, dataset, resolved_config = begin_run(
                run,
                RunRequest(config, data, split, may_extend),
                opened_dataset,
                partial(resolve_auto_config, config, opened_dataset.train, budget, device_type=runtime.device.type),
            )
            if dataset:
                _print_run_header(resolved_config, dataset, run, runtime)
            resumed_names = [name for name in config.streams if training_run.get_checkpoint_path(name).exists()]
            return training_run, dataset, resolved_config, resumed_names

        auto_notes = {name: stream.model.describe_auto() for name, stream in config.streams.items()}
        # A finished run is extended or replaced in a subdirectory, which `lock_run` commits on exit.
        run, dataset, config, resumed_names = group.run_on_main_process(open_run)
        if dataset is None:
            return False
        if group.is_main_process and any(stream.data.is_flow for stream in config.streams.values()):
            start_verification(runtime.device, TVL1, RENDER_FLOW)
        # All are built first, so that an error in the last does not wait for the others to be trained.
        streams = {
            name: _build_stream(config, name, dataset, runtime, name in resumed_names) for name in config.streams
        }
        if not resumed_names and group.is_main_process:
            for name, stream in streams.items():
                plan = _TRAINER_TYPES[stream.spec.trainer].describe_plan(stream, config.streams[name].train, dataset)
                print_notice(f"Plan for {name}: {plan}. {auto_notes[name]}".rstrip())
        _precompute_flow_streams(
            [config.streams[name] for name in streams if name not in resumed_names], dataset, runtime
        )
        if profile and group.is_main_process:
            for name, stream in streams.items():
                if stream.spec.trainer is TrainerKind.GRADIENT:
                    profile_steps(name, stream, config.streams[name].train, dataset, runtime, run.get_trace_path(name))
                else:
                    print_notice(f"{name} starts from a frozen backbone, so it is not profiled.")
        fit_results = {
            name: _TRAINER_TYPES[stream.spec.trainer](
                name, stream, config.streams[name].train, config.seed, dataset, run, runtime
            ).fit_stream()
            for name, stream in streams.items()
        }
        if group.is_main_process:
            print_notice(f"Scoring {len(dataset.val)} validation and {len(dataset.test)} test videos.")
        start = time.perf_counter()
        out_of_fold_scores = {name: fit.held_out_scores for name, fit in fit_results.items() if fit.held_out_scores}
        validation_scores = _score_validation(streams, out_of_fold_scores, dataset, runtime)
        weights, _ = select_fusion_weights(validation_scores, config.fusion, out_of_fold_scores)
        _fit_novelty_detectors(streams, fit_results, weights, dataset, runtime)
        test_scores = _score_split(streams, dataset.test, dataset, runtime)
        test_seconds = (time.perf_counter() - start) / len(streams)  # the summary adds those of all streams
        results = {
            name: _create_stream_result(
                name,
                streams[name],
                fit_result,
                (validation_scores[name], test_scores[name]),
                test_seconds,
                dataset,
                data,
                runtime,
            )
            for name, fit_result in fit_results.items()
        }
        used_streams = {name: stream for name, stream in streams.items() if weights[name]}
        timeline = train_timeline(used_streams, list(out_of_fold_scores), config, dataset, group)
        group.run_on_main_process(
            lambda: write_results(run, results, config.fusion, compute_median_duration(dataset.train), timeline)
        )
    return True


def _print_run_header(config: Config, dataset: Dataset, run: RunDirectory, runtime: Runtime) -> None:
    processes = f" in {runtime.group.size} processes" if runtime.group.size > 1 else ""
    print_notice(
        f"{len(dataset.classes)} classes; {len(dataset.train)} training, {len(dataset.val)} validation and "
        f"{len(dataset.test)} test videos. Training on {runtime.device.type}{processes}, in {runtime.dtype_name}, "
        f"into {run.path}."
    )
    streams = [stream for stream in config.streams.values() if stream.data.prepared]
    if streams and not any(stream.can_read_prepared for stream in streams):
        print_notice(
            "data.prepared=true has no effect: only an RGB stream that is trained for epochs reads the copies."
        )


def _build_stream(config: Config, name: str, dataset: Dataset, runtime: Runtime, is_resumed: bool) -> Stream:
    seed_torch(runtime.device, config.seed)
    model, data = config.streams[name].model, config.streams[name].data
    load_pretrained = not is_resumed or bool(model.architecture)  # checkpoints omit a frozen encoder
    return build_stream(
        model, data, len(dataset.classes), kernels=runtime.kernels, load_pretrained=load_pretrained, name=name
    )


def _precompute_flow_streams(configs: list[StreamConfig], dataset: Dataset, runtime: Runtime) -> None:
    for config in filter(should_precompute_flow, configs):
        if runtime.group.is_main_process:
            print_notice("Solving optical flow.")
        precompute_flow(dataset, config, len(dataset.train), runtime.device, runtime.group)


def _fit_novelty_detectors(
    streams: dict[str, Stream],
    fit_results: dict[str, FitResult],
    weights: dict[str, float],
    dataset: Dataset,
    runtime: Runtime,
) -> None:
    """Give each frozen stream a detector. The others get one only if no frozen stream's fusion weight is above 0."""
    uses_frozen_stream = any(weights[name] for name, result in fit_results.items() if result.features is not None)
    for name, stream in streams.items():
        features, scores, detector = fit_results[name].features, fit_results[name].held_out_scores, None
        if features is not None and scores:
            block_count, block_index = len(stream.network.block_priors), stream.network.content_block
            detector = fit_novelty_detector(features, scores.samples, 1.0, None, block_count, block_index)
        elif not uses_frozen_stream:
            detector = fit_embedding_detector(stream, dataset, runtime.group)
        stream.novelty_detector = detector and detector.to(stream.device)


def _score_validation(
    streams: dict[str, Stream], out_of_fold_scores: dict[str, Scores], dataset: Dataset, runtime: Runtime
) -> dict[str, Scores]:
    """A head that was fitted to the validation videos has `out_of_fold_scores` for them instead."""
    stream_scores = {name: scores.select_samples(dataset.val) for name, scores in out_of_fold_scores.items()}
    if other_streams := {name: stream for name, stream in streams.items() if name not in stream_scores}:
        stream_scores |= _score_split(other_streams, dataset.val, dataset, runtime)
    return {name: stream_scores[name] for name in streams}


def _score_split(
    streams: dict[str, Stream], samples: Sequence[Sample], dataset: Dataset, runtime: Runtime
) -> dict[str, Scores]:
    """Score in fp32 whatever the training dtype, so that `evaluate` and `predict` give the same scores."""
    stream_scores = score_streams(streams, samples, dataset.classes, group=runtime.group)
    for scores in stream_scores.values():
        check_unreadable_count(len(samples) - len(scores.samples), samples, scores.skipped)
        if not np.isfinite(scores.logits).all():
            raise UserError("training diverged: the model's scores are not finite. Train with a lower train.lr.")
    return stream_scores


def _create_stream_result(
    name: str,
    stream: Stream,
    fit_result: FitResult,
    scores: tuple[Scores, Scores],
    test_seconds: float,
    dataset: Dataset,
    data: Path,
    runtime: Runtime,
) -> StreamResult:
    train_state = fit_result.train_state
    train_seconds, waiting_seconds, validation_seconds = (
        sum(row[key] for row in train_state.history)
        for key in ("train_seconds", "waiting_seconds", "validation_seconds")
    )
    has_stepped = fit_result.first_step_seconds is not None
    metadata: dict[str, Any] = {
        "videos_per_second": sum(row["videos_per_second"] * row["train_seconds"] for row in train_state.history)
        / train_seconds,
        "seconds": {
            "data": waiting_seconds,
            "steps": train_seconds - waiting_seconds,
            "validation": validation_seconds,
            "test": test_seconds,
        },
        "first_step_seconds": fit_result.first_step_seconds,
        "host_seconds_per_step": float(np.median(fit_result.host_seconds_per_step)) if has_stepped else None,
        "epochs": {name: train_state.epoch},
        "kept_epoch": {name: train_state.best_epoch},
        "kernel_selection": {name: train_state.kernel_selection},
        "scoring_decoder": {name: {} if stream.data.is_flow else describe_scoring_rule(stream.data, runtime.device)},
        "data": str(data),
        "description": dataset.description,
        "train_videos": len(dataset.train),
        "val_videos": len(dataset.val),
        "device": runtime.device.type,
        "dtype": runtime.dtype_name,
        "kernels": runtime.kernels,
        "processes": runtime.group.size,
    }
    skipped = [*dataset.skipped, *(Problem(*entry) for entry in train_state.skipped.items())]
    train_scores = fit_result.held_out_scores and fit_result.held_out_scores.select_samples(dataset.train)
    return StreamResult(stream, *scores, skipped, metadata, train_scores)
