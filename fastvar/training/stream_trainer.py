"""The interface of trainers, and the epoch loop of one stream, with its validation, checkpoints and interrupts."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fastvar.config.conversion import from_plain, to_plain
from fastvar.config.training import TrainConfig
from fastvar.data.batch import Batch
from fastvar.data.loader import ClipLoader
from fastvar.inference.scoring import create_evaluation_loader, score_samples
from fastvar.inference.scoring_graphs import release_graphs
from fastvar.metrics.scores import Scores
from fastvar.runs.checkpoint import CheckpointWriter, TrainState, read_checkpoint
from fastvar.runs.migrations import migrate_state_dict
from fastvar.runs.run_directory import RunDirectory
from fastvar.streams.stream import Stream
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Dataset, Problem, Sample
from fastvar.training.interrupts import Interrupted, SignalHandler
from fastvar.training.progress import ProgressReporter, StepTimer
from fastvar.training.runtime import Runtime
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import add_prefix, select_by_prefix

_MIN_GPU_CHECKPOINT_SECONDS = 30.0  # between the checkpoints that end epochs, which a GPU may run several a second
_LOG_INTERVAL_SECONDS = 1.0  # between reads of the running loss, each of which waits for the device


@dataclass(frozen=True)
class FitResult:
    """The final state and the timings of `Trainer.fit_stream`."""

    train_state: TrainState
    first_step_seconds: float | None  # from the start of the process to its first weight update
    host_seconds_per_step: list[float]  # the training thread's CPU time, for each epoch of this process
    # For a head that was fitted to the training and validation videos, in that order: their out-of-fold scores.
    held_out_scores: Scores | None = None
    features: Tensor | None = None  # float32 [N,D] on the CPU, with the rows of `held_out_scores`


def check_unreadable_count(unreadable_count: int, samples: Sequence[Sample], problems: Sequence[Problem]) -> None:
    """Raise `UserError` if all of `samples` have become unreadable, or more than two and more than a tenth."""
    if unreadable_count > max(2, len(samples) // 10) or unreadable_count == len(samples) > 0:
        example = f", such as {problems[-1].path} ({problems[-1].reason})" if problems else ""
        raise UserError(
            f"{unreadable_count} of {len(samples)} videos can no longer be read{example}. Is their disk still "
            "mounted? Once they are back, run the same command to resume."
        )


class Trainer(ABC):
    """Trains the stream `name` of `run`, from its checkpoint if it has one. Every process of the group takes part."""

    def __init__(
        self,
        name: str,
        stream: Stream,
        config: TrainConfig,
        seed: int,
        dataset: Dataset,
        run: RunDirectory,
        runtime: Runtime,
    ) -> None:
        self.name, self.stream, self.config, self.seed = name, stream, config, seed
        self.dataset, self.run, self.runtime, self.group = dataset, run, runtime, runtime.group
        stream.network.to(runtime.device)
        self.train_state = TrainState()
        self.writer = CheckpointWriter(run.get_checkpoint_path(name))
        self.signal_handler = SignalHandler()

    @classmethod
    @abstractmethod
    def describe_plan(cls, stream: Stream, config: TrainConfig, dataset: Dataset) -> str:
        """Return what will be trained and for how long, as a phrase."""

    @abstractmethod
    def fit_stream(self) -> FitResult:
        """Do the remaining training, and leave the weights to keep in the stream's network."""

    def _raise_if_interrupted(self) -> None:
        if signal_number := max(self.group.all_gather_objects(self.signal_handler.signal_number)):
            raise Interrupted(signal_number)

    def _record_skipped(self, problems: list[Problem]) -> None:
        for problem in problems:
            if problem.path not in self.train_state.skipped and self.group.is_main_process:
                print_notice(f"Skipping {problem.path}: {problem.reason}")
            self.train_state.skipped.setdefault(problem.path, problem.reason)

    def _read_checkpoint(self) -> dict[str, Tensor]:
        """Restore `train_state` and the stream's normalization, and return the checkpoint's tensors."""
        tensors, self.train_state, normalization, version = read_checkpoint(self.writer.path)
        self.stream.normalization = self.stream.network.normalization = from_plain(Normalization, normalization)
        return migrate_state_dict(tensors, self.stream.model, version)

    def _restore_tensors(self, destinations: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
        for name, tensor in destinations.items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise UserError(f"{self.writer.path} does not fit the model: {name} is missing, or has another shape")
            tensor.copy_(tensors[name])


class StreamTrainer(Trainer):
    """A trainer that runs epochs over a loader's batches."""

    status_without_loss: ClassVar[str]  # what the progress line shows while there is no training loss

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.best_weights: dict[str, Tensor] = {}
        self._create_state_tensors()
        is_resumed = self.writer.path.exists()
        if is_resumed:
            self._load_checkpoint()
        self.loader = self._create_loader()  # after the checkpoint, which holds the normalization
        if is_resumed:
            self._resume()
        self.validation_stream, self.validation_dtype = self._get_validation_input()
        self.validation_loader = create_evaluation_loader(
            self.validation_stream, self.dataset.val, self.validation_dtype, self.group
        )
        self.progress: ProgressReporter | None = None
        self.saved_at = time.monotonic()
        self.first_step_seconds: float | None = None
        self.host_seconds_per_step: list[float] = []

    def fit_stream(self) -> FitResult:
        """Train the remaining epochs, and leave the weights to keep in the stream's network."""
        train_state = self.train_state
        with self.signal_handler, ExitStack() as stack:
            if self.group.is_main_process:
                if (train_state.epoch or train_state.batch) and train_state.epoch < self.epoch_count:
                    print_notice(
                        f"Resuming {self.name} at epoch {train_state.epoch + 1}, batch {train_state.batch + 1}."
                    )
                progress = ProgressReporter(
                    self.run,
                    self.name,
                    train_state.history,
                    self.epoch_count,
                    len(self.loader),
                    self.status_without_loss,
                    self.runtime.on_epoch,
                )
                self.progress = stack.enter_context(progress)
            stack.callback(self.writer.wait)
            while self.train_state.epoch < self.epoch_count:
                self._train_epoch()
                self._end_epoch()
        release_graphs(self.stream.network)
        self._raise_if_interrupted()
        if self.best_weights:
            self._load_weights(self.best_weights)
        else:
            self.train_state.best_epoch = self.train_state.epoch
        return FitResult(self.train_state, self.first_step_seconds, self.host_seconds_per_step)

    @property
    @abstractmethod
    def epoch_count(self) -> int:
        """The total number of epochs."""

    @abstractmethod
    def _create_state_tensors(self) -> None:
        """Allocate what `_get_state_tensors` returns."""

    @abstractmethod
    def _get_state_tensors(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint holds. Restoring copies into them."""

    @abstractmethod
    def _create_loader(self) -> ClipLoader: ...

    @abstractmethod
    def _resume(self) -> None:
        """Derive the remaining state from the restored tensors and `train_state`."""

    @abstractmethod
    def _train_batch(self, batch: Batch, video_count: int) -> None:
        """Process this process's `batch`. `video_count`, above 0, is its size over all processes."""

    @abstractmethod
    def _finalize_weights(self) -> None:
        """Bring the network to the state in which the epoch is validated, the same in every process."""

    def _get_validation_input(self) -> tuple[Stream, torch.dtype]:
        """Return the stream and the dtype that validate an epoch. One view and a few segments suffice to compare."""
        data = self.stream.data
        segment_count = min(data.get_segment_count(training=False), max(4, data.segments))
        return replace(self.stream, data=replace(data, test_views=1, test_segments=segment_count)), self.runtime.dtype

    def _load_weights(self, weights: dict[str, Tensor]) -> None:
        self.stream.network.load_state_dict(weights)

    def _update_totals(self) -> None:
        """Update `train_state.totals` during an epoch."""

    def _record_validation(self, scores: Scores) -> None:
        """Update the schedule and `best_weights` with the epoch's validation `scores`."""

    def _get_learning_rate(self, step_index: int) -> float | None:
        return None

    def _can_save(self) -> bool:
        """Return whether the state is good enough to replace the last checkpoint."""
        return True

    def _create_divergence_error(self, reason: str) -> UserError:
        return UserError(f"training diverged in epoch {self.train_state.epoch + 1}: {reason}.")

    @property
    def _step_count(self) -> int:
        return self.train_state.epoch * len(self.loader) + self.train_state.batch

    def _train_epoch(self) -> None:
        train_state, timer = self.train_state, StepTimer(self.runtime.device)
        self.stream.network.train()
        logged_at = time.perf_counter()
        first_batch, start_thread_time = train_state.batch, time.thread_time()
        start, waiting_offset = logged_at - train_state.seconds, train_state.waiting - train_state.seconds

        def log_metrics() -> None:
            timer.collect_timings()
            train_state.seconds = time.perf_counter() - start
            train_state.waiting = max(0.0, waiting_offset + train_state.seconds - timer.seconds)
            self._update_totals()
            if self.progress:
                self.progress.show_progress(self._create_metrics_row())

        with closing(self.loader.iterate_epoch(train_state.epoch, train_state.batch)) as batches:  # type: ignore[type-var]
            for batch in batches:
                # Every process must log, save and stop at the same step, regardless of its local clock and signals.
                should_log = time.perf_counter() - logged_at > _LOG_INTERVAL_SECONDS
                should_save = time.monotonic() - self.saved_at >= 60 * self.config.checkpoint_minutes
                video_count, unreadable_count, *flag_sums = self.group.all_reduce_sum(
                    [
                        len(batch.labels),
                        len(batch.skipped),
                        should_log,
                        should_save and self.group.is_main_process,
                        self.signal_handler.signal_number,
                    ]
                )
                should_log, should_save, should_stop = map(bool, flag_sums)
                if unreadable_count:
                    self._record_unreadable(int(unreadable_count), batch.skipped)
                if video_count:
                    with timer.time_step():
                        self._train_batch(batch, int(video_count))
                train_state.batch += 1
                if should_log or should_save or should_stop:
                    log_metrics()
                    logged_at = time.perf_counter()
                if should_stop:
                    self._save_and_stop()
                if (
                    should_save and not unreadable_count
                ):  # during an outage, the checkpoint from before it is the better one
                    self._save_checkpoint()
        self.host_seconds_per_step.append(
            (time.thread_time() - start_thread_time) / max(1, train_state.batch - first_batch)
        )
        log_metrics()

    def _create_metrics_row(self) -> dict[str, Any]:
        train_state = self.train_state
        loss, correct_count, video_count, overflow_count = train_state.totals
        read_count = min(train_state.batch * self.loader.batch_size, len(self.loader.samples)) - train_state.lost
        return {
            "stream": self.name,
            "epoch": train_state.epoch + 1,
            "steps": self._step_count,
            "lr": self._get_learning_rate(self._step_count - 1),
            "train_loss": loss / video_count if video_count else None,
            "train_top1": correct_count / video_count if video_count else None,
            "overflows": int(overflow_count),
            "videos_per_second": read_count / train_state.seconds,
            "train_seconds": train_state.seconds,
            "waiting_seconds": train_state.waiting,
        }

    def _end_epoch(self) -> None:
        self._finalize_weights()
        row, start = self._create_metrics_row(), time.perf_counter()
        row |= self._validate() if self.dataset.val else {"val_loss": None, "val_top1": None}
        row["validation_seconds"] = time.perf_counter() - start
        history = [*self.train_state.history, row]
        self.train_state = replace(
            self.train_state,
            epoch=row["epoch"],
            batch=0,
            history=history,
            totals=[0.0] * 4,
            lost=0,
            seconds=0,
            waiting=0,
        )
        is_last = self.train_state.epoch == self.epoch_count
        is_recent = (
            self.runtime.device.type == "cuda" and time.monotonic() - self.saved_at < _MIN_GPU_CHECKPOINT_SECONDS
        )
        if is_last or not is_recent:
            self._save_checkpoint(force=is_last)
        if self.progress:
            self.progress.record_epoch(history)

    def _validate(self) -> dict[str, float]:
        def stop_if_interrupted() -> None:
            if any(self.group.all_reduce_sum([self.signal_handler.signal_number])):
                self._save_and_stop()

        dataset = self.dataset
        scores = score_samples(
            self.validation_stream,
            dataset.val,
            dataset.classes,
            self.validation_dtype,
            self.group,
            loader=self.validation_loader,
            after_batch=stop_if_interrupted,
        )
        check_unreadable_count(len(dataset.val) - len(scores.samples), dataset.val, scores.skipped)
        self._record_skipped(scores.skipped)
        if not np.isfinite(scores.logits).all():
            raise self._create_divergence_error("the validation scores are not finite")
        self._record_validation(scores)
        return {"val_loss": scores.loss, "val_top1": scores.top1}

    def _record_unreadable(self, count: int, local_problems: list[Problem]) -> None:
        problems = [problem for shard in self.group.all_gather_objects(local_problems) for problem in shard]
        self.train_state.lost += count
        check_unreadable_count(self.train_state.lost, self.loader.samples, problems)
        self._record_skipped(problems)

    def _save_and_stop(self) -> None:
        self._save_checkpoint(force=True)
        self.writer.wait()
        raise Interrupted(max(self.group.all_gather_objects(self.signal_handler.signal_number)))

    def _save_checkpoint(self, force: bool = False) -> None:
        """Unless `force`, skip the checkpoint while the last is still being written or `_can_save` is false."""
        if self.group.is_main_process and (force or (not self.writer.is_busy and self._can_save())):
            tensors = self._get_state_tensors() | add_prefix("best", self.best_weights)
            self.writer.write(tensors, self.train_state, to_plain(self.stream.normalization))
            self.saved_at = time.monotonic()

    def _load_checkpoint(self) -> None:
        tensors = self._read_checkpoint()
        self.best_weights = {name: tensor.clone() for name, tensor in select_by_prefix("best", tensors).items()}
        self._restore_tensors(self._get_state_tensors(), tensors)
