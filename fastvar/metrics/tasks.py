"""The mapping from class logits to losses, probabilities and labels."""

from typing import Protocol

from torch import Tensor
from torch.nn import functional as F


class Task(Protocol):
    """An interpretation of logits [..., K]. No method synchronizes with the host, so all can be graph-captured."""

    def compute_loss(self, logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Return the loss of `logits` [B, K] for `labels`, summed over the batch, as a scalar."""

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return the class probabilities [..., K] of `logits` [..., K], in the same dtype."""

    def select_labels(self, scores: Tensor) -> Tensor:
        """Return the predicted labels for `scores` [..., K], which are logits or probabilities."""

    def count_correct(self, logits: Tensor, labels: Tensor, top_k: int = 1) -> Tensor:
        """Return the number of rows of `logits` [B, K] whose label is among their `top_k` classes, as a scalar."""

    def encode_labels(self, labels: Tensor, class_count: int) -> Tensor:
        """Return `labels` as int64 indicator vectors [B, class_count]."""


class SingleLabelTask(Task):
    """Exactly one class per clip. Labels are int64 class indices [B], and ties go to the lowest index."""

    def compute_loss(self, logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=label_smoothing)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def select_labels(self, scores: Tensor) -> Tensor:
        return scores.argmax(-1)

    def count_correct(self, logits: Tensor, labels: Tensor, top_k: int = 1) -> Tensor:
        if top_k == 1:
            return (self.select_labels(logits) == labels).sum()
        return (logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k] == labels[:, None]).sum()

    def encode_labels(self, labels: Tensor, class_count: int) -> Tensor:
        return F.one_hot(labels, class_count)


DEFAULT_TASK: Task = SingleLabelTask()
