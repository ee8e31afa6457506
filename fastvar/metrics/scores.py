"""Per-video scores, their fusion across streams, and their file format."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fastvar.config.conversion import to_plain
from fastvar.metrics.tasks import DEFAULT_TASK
from fastvar.structures.samples import Problem, Sample, get_clip_key, parse_sample
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import read_json, write_json

Logits = TypeVar("Logits", np.ndarray, Tensor)

NOVELTY_THRESHOLD = 1.0  # footage with a higher novelty is unlike anything in training
_OPTIONAL_ARRAYS = ("novelty", "strict_logits")


@dataclass
class Scores:
    """The logits of one model or stream for N samples and K classes."""

    classes: list[str]
    samples: list[Sample]
    logits: np.ndarray  # float32 [N, K]
    skipped: list[Problem] = field(default_factory=list)
    model_checksum: str | None = None  # of the model file that produced the logits, if known
    novelty: np.ndarray | None = None  # float32 [N]; None if the model has no novelty detector
    # Like out-of-fold `logits`, with similar clips also held out. None unless the head was calibrated on those.
    strict_logits: np.ndarray | None = None

    @property
    def labels(self) -> np.ndarray:
        """The true class indices, int64 [N]."""
        return np.array([sample.label for sample in self.samples], dtype=np.int64)

    @property
    def predictions(self) -> np.ndarray:
        """The predicted class indices, int64 [N]."""
        return DEFAULT_TASK.select_labels(self._convert_logits()).numpy()

    @property
    def probabilities(self) -> np.ndarray:
        """The class probabilities, float64 [N, K]."""
        return DEFAULT_TASK.compute_probabilities(self._convert_logits()).numpy()

    @property
    def top1(self) -> float:
        """The top-1 accuracy, from 0 to 1."""
        return self.compute_accuracy(top_k=1)

    @property
    def loss(self) -> float:
        """The mean loss per sample, in nats."""
        return float(
            DEFAULT_TASK.compute_loss(self._convert_logits(), torch.from_numpy(self.labels)) / len(self.logits)
        )

    @property
    def is_unfamiliar(self) -> np.ndarray:
        """Whether each sample is unlike anything in training, bool [N]."""
        return np.zeros(len(self.samples), bool) if self.novelty is None else self.novelty > NOVELTY_THRESHOLD

    def select_rows(self, rows: Sequence[int] | np.ndarray) -> "Scores":
        """Return the scores of the samples with the indices `rows`, in that order."""
        rows = np.asarray(rows, np.int64)
        novelty, strict_logits = (
            None if array is None else array[rows] for array in (self.novelty, self.strict_logits)
        )
        samples = [self.samples[row] for row in rows]
        return replace(self, samples=samples, logits=self.logits[rows], novelty=novelty, strict_logits=strict_logits)

    def to_strict(self) -> "Scores":
        """Return the scores with `strict_logits`, if there are any, as their `logits`."""
        return self if self.strict_logits is None else replace(self, logits=self.strict_logits, strict_logits=None)

    def select_samples(self, samples: Iterable[Sample]) -> "Scores":
        """Return the scores of those of `samples` that have any, in the order of `self.samples`."""
        selected = set(samples)
        return self.select_rows([row for row, sample in enumerate(self.samples) if sample in selected])

    def compute_accuracy(self, top_k: int) -> float:
        """Return the fraction of samples whose label is among their `top_k` classes; NaN without samples."""
        correct_count = DEFAULT_TASK.count_correct(self._convert_logits(), torch.from_numpy(self.labels), top_k)
        return float(correct_count.double() / len(self.logits))

    def _convert_logits(self) -> Tensor:
        return torch.from_numpy(np.array(self.logits, np.float64, order="C"))


def fuse_logits(logits: Mapping[str, Logits], weights: Mapping[str, float]) -> Logits:
    """Return the weighted sum of `logits` [..., K]. Both mappings are keyed by stream name."""
    first, *others = (values * weights[name] for name, values in logits.items())
    return sum(others, first)


def deduplicate_problems(problems: Iterable[Problem]) -> list[Problem]:
    """Return the first of the `problems` for each path."""
    problem_by_path: dict[str, Problem] = {}
    for problem in problems:
        problem_by_path.setdefault(problem.path, problem)
    return list(problem_by_path.values())


def align_scores(streams: Mapping[str, Scores]) -> dict[str, Scores]:
    """Return the scores of `streams`, restricted to the samples that all of them have, in the first one's order."""
    first = next(iter(streams.values()))
    row_indices = {
        name: {get_clip_key(sample): index for index, sample in enumerate(scores.samples)}
        for name, scores in streams.items()
    }
    samples = [sample for sample in first.samples if all(get_clip_key(sample) in rows for rows in row_indices.values())]
    skipped = deduplicate_problems(problem for scores in streams.values() for problem in scores.skipped)
    aligned = {}
    for name, scores in streams.items():
        if scores.classes != first.classes:
            raise UserError(f"the streams have different classes: {first.classes} and {scores.classes}")
        order = [row_indices[name][get_clip_key(sample)] for sample in samples]
        for sample, index in zip(samples, order, strict=True):
            if scores.samples[index].label != sample.label:
                raise UserError(f"the streams have different labels for {sample.path}")
        aligned[name] = replace(scores.select_rows(order), samples=samples, skipped=skipped, model_checksum=None)
    return aligned


def fuse_scores(streams: Mapping[str, Scores], weights: Mapping[str, float]) -> Scores:
    """Return the sum of the logits of `streams` under `weights`, for the samples that all streams have.

    The novelty is the largest of the streams whose weight is above 0.
    """
    aligned = align_scores(streams)
    logits = fuse_logits({name: scores.logits for name, scores in aligned.items()}, weights)
    novelties = [scores.novelty for name, scores in aligned.items() if weights[name] and scores.novelty is not None]
    strict_logits = None
    if any(scores.strict_logits is not None for scores in aligned.values()):
        strict_logits = fuse_logits({name: scores.to_strict().logits for name, scores in aligned.items()}, weights)
    novelty = np.max(novelties, 0) if novelties else None
    return replace(next(iter(aligned.values())), logits=logits, novelty=novelty, strict_logits=strict_logits)


def concatenate_scores(first: Scores, second: Scores) -> Scores:
    """Return the logits of the samples of `first`, then of `second`."""
    scores = Scores(first.classes, first.samples + second.samples, np.concatenate([first.logits, second.logits]))
    if first.strict_logits is not None:
        scores.strict_logits = np.concatenate([first.strict_logits, second.to_strict().logits])
    return scores


def write_scores(path: Path, scores: Scores) -> None:
    """Write `scores` to the JSON file `path`, with one record per sample."""
    videos = [
        {
            "path": str(sample.path),
            "label": scores.classes[sample.label],
            "predicted": scores.classes[prediction],
            "group": sample.group,
            "seconds": sample.seconds,
            "frames": sample.frames,
            "logits": logits.tolist(),
        }
        for sample, prediction, logits in zip(scores.samples, scores.predictions, scores.logits, strict=True)
    ]
    for key in _OPTIONAL_ARRAYS:
        if (array := getattr(scores, key)) is not None:
            for video, value in zip(videos, array.tolist(), strict=True):
                video[key] = value
    content = {"model": scores.model_checksum, "classes": scores.classes, "videos": videos}
    write_json(path, "scores", content | {"skipped": to_plain(scores.skipped)})


def read_scores(path: Path) -> Scores:
    """Read the file that `write_scores` wrote to `path`."""
    content = read_json(path, "scores")
    classes, videos = content["classes"], content["videos"]
    samples = [
        parse_sample(video["path"], classes.index(video["label"]), video["group"], video["seconds"], video["frames"])
        for video in videos
    ]
    logits = np.array([video["logits"] for video in videos], np.float32).reshape(len(videos), len(classes))
    skipped = [Problem(**problem) for problem in content["skipped"]]
    keys = [key for key in _OPTIONAL_ARRAYS if videos and key in videos[0]]
    arrays = {key: np.array([video[key] for video in videos], np.float32) for key in keys}
    return Scores(classes, samples, logits, skipped, content.get("model"), **arrays)
