"""Training of a linear probe: each video's features, from the cache or the backbone, then a ridge regression."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor

from fastvar.config.conversion import to_plain
from fastvar.config.training import TrainConfig
from fastvar.inference.scoring import iterate_features
from fastvar.inference.scoring_graphs import release_graphs
from fastvar.metrics.scores import Scores
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Dataset, Problem, Sample
from fastvar.training.progress import ProgressReporter
from fastvar.training.ridge import fit_ridge
from fastvar.training.stream_trainer import FitResult, Trainer, check_unreadable_count
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import add_prefix

_LOG_INTERVAL_SECONDS = 1.0


class LinearProbeTrainer(Trainer):
    """Fits `Network.head` to the features of the test views of the training and validation videos.

    It checkpoints only its result: an interrupted run finds its features in the cache.
    """

    @classmethod
    def describe_plan(cls, stream: Stream, config: TrainConfig, dataset: Dataset) -> str:
        segment_count = stream.data.get_segment_count(training=False)
        return f"a linear head on a frozen {stream.describe()}, {segment_count} frames a video"

    def fit_stream(self) -> FitResult:
        state = add_prefix("network", self.stream.network.get_checkpoint_state())
        if self.writer.path.exists():
            tensors = self._read_checkpoint()
            self._restore_tensors(state, tensors)
            if "probe.features" in tensors and self.train_state.epoch:  # 0.3.0's head, which has not seen validation
                self.train_state.best_epoch = self.train_state.epoch
                return FitResult(self.train_state, None, [])
        with ExitStack() as stack:
            progress = self.open_progress(stack)
            features, scores, row = self.fit_head(progress)
            if not self.train_state.epoch:
                self.train_state.history, self.train_state.epoch, self.train_state.batch = [row], 1, 0
            self.train_state.best_epoch = 1
            if progress:
                self.writer.write(state, self.train_state, to_plain(self.stream.normalization))
                self.writer.wait()
                progress.record_epoch(self.train_state.history)
        return FitResult(self.train_state, None, [], scores, features)

    def open_progress(self, stack: ExitStack) -> ProgressReporter | None:
        """Return the main process's reporter, which `stack` closes, or None in the other processes."""
        if not self.group.is_main_process:
            return None
        video_count = len(self.dataset.train) + len(self.dataset.val)
        return stack.enter_context(
            ProgressReporter(self.run, self.name, [], 1, video_count, "reading features", self.runtime.on_epoch)
        )

    def fit_head(self, progress: ProgressReporter | None) -> tuple[Tensor, Scores, dict[str, Any]]:
        """Fit the head, and return the features [N,D], their out-of-fold scores, and a line of metrics.jsonl."""
        dataset = self.dataset
        samples = dataset.train + dataset.val
        with self.signal_handler:
            features, is_read, problems, row = self._gather_features(samples, progress)
        self._raise_if_interrupted()
        training_count = int(is_read[: len(dataset.train)].sum())
        check_unreadable_count(len(dataset.train) - training_count, dataset.train, problems)
        check_unreadable_count(int((~is_read[len(dataset.train) :]).sum()), dataset.val, problems)
        self._record_skipped(problems)
        if not is_read.all():
            features, samples = features[is_read], [samples[index] for index in is_read.nonzero()]
        if not features.isfinite().all():
            raise UserError(
                "the backbone's features are not finite. On a GPU, --kernels reference computes them in float32; "
                "otherwise its weights are damaged"
            )
        priors = self.stream.network.block_priors
        weight, bias, scores = self.group.run_on_main_process(
            lambda: fit_ridge(features, samples, dataset.classes, block_priors=priors)
        )
        self.stream.network.head.load_state_dict({"weight": weight, "bias": bias})
        for split, rows in (("train", range(training_count)), ("val", range(training_count, len(samples)))):
            part = scores.select_rows(rows)
            row[f"{split}_loss"], row[f"{split}_top1"] = (part.loss, part.top1) if rows else (None, None)
        return features, scores, row | {"validation_seconds": 0.0}

    def _gather_features(
        self, samples: Sequence[Sample], progress: ProgressReporter | None
    ) -> tuple[Tensor, Tensor, list[Problem], dict[str, Any]]:
        """Return features [N,D], whether each sample could be read, the problems of the others, and the timings.

        The features are float32 whatever the run's dtype, like those that the model is scored with.
        """
        parts: list[tuple[list[int], Tensor]] = []
        problems: list[Problem] = []
        video_count, embed_seconds, start = 0, 0.0, time.perf_counter()
        logged_at = start
        with closing(iterate_features([self.stream], samples, group=self.group)) as batches:
            for batch in batches:
                parts += [(batch.indices, values.cpu()) for values in batch.features]
                problems += batch.problems
                embed_seconds += batch.embed_seconds
                video_count = min(len(samples), video_count + len(batch.indices) * self.group.size)
                if progress and time.perf_counter() - logged_at > _LOG_INTERVAL_SECONDS:
                    progress.show_progress(self._create_metrics_row(video_count, start, embed_seconds))
                    logged_at = time.perf_counter()
                if self.signal_handler.signal_number:
                    break
        release_graphs(self.stream.network)
        features = torch.zeros(len(samples), self.stream.network.head.in_features)
        is_read = torch.zeros(len(samples), dtype=torch.bool)
        shards = self.group.all_gather_objects((parts, problems))
        for indices, values in (part for shard in shards for part in shard[0]):
            features[indices], is_read[indices] = values, True
        row = self._create_metrics_row(int(is_read.sum()), start, embed_seconds)
        return features, is_read, [problem for shard in shards for problem in shard[1]], row

    def _create_metrics_row(self, video_count: int, start: float, embed_seconds: float) -> dict[str, Any]:
        seconds = time.perf_counter() - start
        return {
            "stream": self.name,
            "epoch": 1,
            "steps": video_count,
            "lr": None,
            "train_loss": None,
            "train_top1": None,
            "overflows": 0,
            "videos_per_second": video_count / seconds,
            "train_seconds": seconds,
            "waiting_seconds": seconds - embed_seconds,
        }
