"""Training by gradient descent."""

from dataclasses import replace

import torch
from torch import Tensor

from fastvar.config.training import TrainConfig
from fastvar.data.batch import Batch
from fastvar.data.loader import ClipLoader
from fastvar.metrics.scores import Scores
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Dataset
from fastvar.training.auto_config import list_epoch_samples
from fastvar.training.progress import get_process_age_seconds
from fastvar.training.runtime import Runtime, seed_torch
from fastvar.training.step import out_of_memory
from fastvar.training.step.optimizer import compute_learning_rate
from fastvar.training.step.train_step import TrainStep
from fastvar.training.stream_trainer import StreamTrainer
from fastvar.utils.errors import UserError


def create_training_loader(
    stream: Stream, dataset: Dataset, batch_size: int, seed: int, runtime: Runtime
) -> ClipLoader:
    """Return this process's loader of shuffled, augmented clips of `dataset.train`, `batch_size` over all processes."""
    return ClipLoader(
        dataset.train,
        stream.data,
        stream.normalization,
        training=True,
        batch_size=batch_size,
        device=runtime.device,
        dtype=runtime.dtype,
        seed=seed,
        rank=runtime.group.rank,
        world_size=runtime.group.size,
    )


def run_step(step: TrainStep, batch: Batch, full_batch_size: int, video_count: int = 0) -> None:
    """Call `step` on `batch`, and turn running out of memory into a `UserError` that names settings that fit."""
    try:
        step(batch.source, batch.labels, full_batch_size, video_count)
        return
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory.is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback would retain the failed step's memory.
    raise UserError(out_of_memory.create_memory_hint(step, batch.clips, batch.labels))


class GradientTrainer(StreamTrainer):
    """Runs `train.epochs` epochs of the optimizer and the schedule that `train.*` describes."""

    status_without_loss = "every update overflowed"

    @classmethod
    def describe_plan(cls, stream: Stream, config: TrainConfig, dataset: Dataset) -> str:
        clip_count = len(list_epoch_samples(dataset.train, config))
        return f"{stream.describe()}, {config.epoch_count} epochs of {clip_count} clips"

    @property
    def epoch_count(self) -> int:
        return self.config.epoch_count

    def _create_state_tensors(self) -> None:
        self.step = TrainStep(self.stream.network, self.config, self.runtime.device, self.runtime.dtype, self.group)

    def _get_state_tensors(self) -> dict[str, Tensor]:
        return self.step.get_state()

    def _create_loader(self) -> ClipLoader:
        dataset = replace(self.dataset, train=list_epoch_samples(self.dataset.train, self.config))
        return create_training_loader(self.stream, dataset, self.config.batch_size, self.seed, self.runtime)

    def _resume(self) -> None:
        self.step.kernel_selection = self.train_state.kernel_selection
        if self.runtime.dtype != torch.float16:  # the run may have begun on another GPU
            self.step.loss_scale.fill_(1)
        if self.group.is_main_process:
            self.step.totals.copy_(torch.tensor(self.train_state.totals, dtype=torch.float64))

    def _train_batch(self, batch: Batch, video_count: int) -> None:
        train_state = self.train_state
        self.step.optimizer.set_learning_rate(self._get_learning_rate(self._step_count))
        seed_torch(self.runtime.device, self.seed, train_state.epoch, train_state.batch, self.group.rank)
        run_step(self.step, batch, min(self.config.batch_size, len(self.loader.samples)), video_count)
        train_state.kernel_selection = self.step.kernel_selection
        self.first_step_seconds = self.first_step_seconds or get_process_age_seconds()

    def _get_learning_rate(self, step_index: int) -> float:
        plateau_count = self.train_state.plateaus if self.dataset.val else None
        return compute_learning_rate(self.config, step_index, self.epoch_count * len(self.loader), plateau_count)

    def _update_totals(self) -> None:
        """Read the device's running totals, and stop a run that has diverged."""
        self.train_state.totals = self.group.all_reduce_sum(self.step.totals.tolist())
        # fp16 takes some overflows to find its loss scale.
        max_overflow_count = min(30 if self.runtime.dtype == torch.float16 else 10, self.epoch_count * len(self.loader))
        if (overflow_count := int(self.step.consecutive_overflow_count)) >= max_overflow_count:
            raise self._create_divergence_error(
                f"the loss or its gradient has not been finite for {overflow_count} steps"
            )

    def _finalize_weights(self) -> None:
        self.step.broadcast_statistics()
        self.step.totals.zero_()  # `train_state.totals` has them
        if self.step.graphs and self.dataset.val:
            self.step.graphs.release_scarce_memory()

    def _record_validation(self, scores: Scores) -> None:
        train_state = self.train_state
        train_state.stale_epochs = 0 if scores.top1 > train_state.best_top1 else train_state.stale_epochs + 1
        if train_state.stale_epochs == self.config.patience:
            train_state.plateaus, train_state.stale_epochs = train_state.plateaus + 1, 0
        if (scores.top1, -scores.loss) > (train_state.best_top1, -train_state.best_loss):
            train_state.best_epoch, train_state.best_top1, train_state.best_loss = (
                train_state.epoch + 1,
                scores.top1,
                scores.loss,
            )
            if self.config.keep == "best":
                state = self._get_weights()
                self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def _get_weights(self) -> dict[str, Tensor]:
        """Return the live tensors that `best_weights` copies."""
        return self.stream.network.state_dict()

    def _can_save(self) -> bool:
        return not self.step.consecutive_overflow_count

    def _create_divergence_error(self, reason: str) -> UserError:
        self.writer.wait()
        checkpoint = f" The last good checkpoint is kept in {self.writer.path}." if self.writer.path.exists() else ""
        precision = ", or without --amp" if self.runtime.dtype == torch.float16 else ""
        return UserError(
            f"{super()._create_divergence_error(reason)}{checkpoint} "
            f"Train into another --out with a train.lr below {self.config.lr:g}{precision}."
        )
