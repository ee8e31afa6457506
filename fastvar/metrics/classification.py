"""Classification metrics of per-video scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastvar.config.conversion import to_plain
from fastvar.metrics.calibration import compute_calibration_error
from fastvar.metrics.confidence_intervals import estimate_top1
from fastvar.metrics.scores import Scores
from fastvar.utils.console import escape_text


@dataclass
class RocCurve:
    """The vertices [P] of a ROC curve, and the area under it."""

    false_positive_rate: np.ndarray
    true_positive_rate: np.ndarray
    auc: float


@dataclass
class Roc:
    """Averaged one-versus-rest ROC curves of the class probabilities."""

    micro: RocCurve
    macro: RocCurve | None  # None if no class has both positives and negatives
    excluded_classes: list[str]  # classes without positives or without negatives; not in `macro`


def compute_confusion_matrix(scores: Scores) -> np.ndarray:
    """Return the sample counts [K, K] of `scores`, indexed by [true class, predicted class]."""
    size = len(scores.classes)
    return np.bincount(scores.labels * size + scores.predictions, minlength=size * size).reshape(size, size)


def _compute_roc_curve(is_positive: np.ndarray, probabilities: np.ndarray) -> RocCurve:
    """Equivalent to scikit-learn's `roc_curve` and `auc`, which take over a second to import."""
    order = np.argsort(-probabilities)
    threshold_indices = np.flatnonzero(np.diff(probabilities[order], append=-np.inf))
    counts = np.stack([np.cumsum(mask[order])[threshold_indices] for mask in (~is_positive, is_positive)])
    counts = np.pad(counts, ((0, 0), (1, 0)))
    is_vertex = np.r_[True, np.diff(counts, 2).any(0), True]
    false_rate, true_rate = counts[:, is_vertex] / counts[:, -1:]
    return RocCurve(false_rate, true_rate, float(np.diff(false_rate) @ (true_rate[1:] + true_rate[:-1]) / 2))


def compute_roc(scores: Scores) -> Roc:
    """Return the micro- and macro-averaged ROC curves of `scores`."""
    is_positive, probabilities = scores.labels[:, None] == np.arange(len(scores.classes)), scores.probabilities
    has_curve = is_positive.any(0) & ~is_positive.all(0)
    curves = [_compute_roc_curve(is_positive[:, label], probabilities[:, label]) for label in np.flatnonzero(has_curve)]
    macro = None
    if curves:
        grid = np.unique(np.concatenate([curve.false_positive_rate for curve in curves]))
        # Both one-sided limits at each rate, so that vertical steps stay vertical.
        left = [np.interp(-grid, -curve.false_positive_rate[::-1], curve.true_positive_rate[::-1]) for curve in curves]
        right = [np.interp(grid, curve.false_positive_rate, curve.true_positive_rate) for curve in curves]
        mean = np.stack([np.mean(left, 0), np.mean(right, 0)], 1).ravel()
        macro = RocCurve(grid.repeat(2), mean, float(np.mean([curve.auc for curve in curves])))
    excluded_classes = [scores.classes[label] for label in np.flatnonzero(~has_curve)]
    return Roc(_compute_roc_curve(is_positive.ravel(), probabilities.ravel()), macro, excluded_classes)


def compute_metrics(scores: Scores) -> dict[str, Any]:
    """Return the JSON-serializable metrics of `scores`. Fractions range from 0 to 1; an undefined metric is None."""
    matrix, roc = compute_confusion_matrix(scores), compute_roc(scores)
    correct_counts, true_counts, predicted_counts = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    estimate = estimate_top1([scores])
    return {
        "videos": len(scores.samples),
        "top1": scores.top1,
        "top1_interval": list(estimate.interval),
        "groups": estimate.sources,
        "top5": scores.compute_accuracy(top_k=5) if len(scores.classes) > 5 else None,
        "mean_class_accuracy": float((correct_counts[true_counts > 0] / true_counts[true_counts > 0]).mean()),
        "loss": scores.loss,
        "calibration_error": compute_calibration_error(scores),
        "unfamiliar": int(scores.is_unfamiliar.sum()),
        "micro_auc": roc.micro.auc,
        "macro_auc": roc.macro.auc if roc.macro else None,
        "auc_left_out": roc.excluded_classes,
        "per_class": {
            name: {
                "videos": int(true_counts[label]),
                "precision": float(correct_counts[label] / predicted_counts[label])
                if predicted_counts[label]
                else None,
                "recall": float(correct_counts[label] / true_counts[label]) if true_counts[label] else None,
            }
            for label, name in enumerate(scores.classes)
        },
        "skipped": to_plain(scores.skipped),
    }


def format_metrics(metrics: dict[str, Any]) -> str:
    """Return the main `metrics` of `compute_metrics` as text, with each stream's top-1 if they have "streams"."""
    low, high = metrics["top1_interval"]
    streams = metrics.get("streams", {})
    lines = [(f"{name} top-1", f"{top1:.1%}") for name, top1 in streams.items()]
    group_count = metrics.get("groups", metrics["videos"])
    groups = f" in {group_count} group{'s' * (group_count > 1)}" if group_count < metrics["videos"] else ""
    top1 = f"{metrics['top1']:.1%} of {metrics['videos']} videos{groups} (95% interval {low:.1%} to {high:.1%})"
    lines.append(("fused top-1" if streams else "top-1", top1))
    for key, label, format_spec in (
        ("top5", "top-5", ".1%"),
        ("mean_class_accuracy", "mean class accuracy", ".1%"),
        ("micro_auc", "micro ROC AUC", ".3f"),
        ("macro_auc", "macro ROC AUC", ".3f"),
        ("calibration_error", "calibration error", ".1%"),
    ):
        if metrics.get(key) is not None:
            lines.append((label, format(metrics[key], format_spec)))
    if unfamiliar_count := metrics.get("unfamiliar"):
        lines.append(("unfamiliar", f"{unfamiliar_count} videos, which predict gives no label"))
    return "\n".join([*_format_lines(lines), *format_exclusions(metrics)])


def format_exclusions(metrics: dict[str, Any]) -> list[str]:
    """Return lines about the videos that `metrics` list as "leaked" or "skipped"."""
    lines = []
    if leaked := metrics.get("leaked"):
        lines.append(("leaked", f"{len(leaked)} not scored, as training saw them, such as {leaked[0]['path']}"))
    lines += [("skipped", f"{problem['path']}: {problem['reason']}") for problem in metrics["skipped"]]
    return _format_lines(lines)


def _format_lines(lines: list[tuple[str, str]]) -> list[str]:
    return [escape_text(f"{label:<20} {value}") for label, value in lines]
