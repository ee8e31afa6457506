"""Finds samples whose labels disagree with their held-out scores."""

from typing import Any

import numpy as np

from fastvar.metrics.calibration import compute_losses
from fastvar.metrics.scores import Scores

MAX_LISTED_FRACTION = 0.1
MIN_LIST_LIMIT = 20


def find_label_errors(held_out_scores: Scores) -> list[dict[str, Any]]:
    """Return JSON records of the misclassified samples of `held_out_scores`, by ascending probability of their label.

    The list is limited to the larger of `MIN_LIST_LIMIT` and `MAX_LISTED_FRACTION` of the samples.
    """
    classes, samples = held_out_scores.classes, held_out_scores.samples
    labels, predictions = held_out_scores.labels, held_out_scores.predictions
    probabilities = held_out_scores.probabilities
    order = np.argsort(-compute_losses(held_out_scores.logits.astype(np.float64), labels), kind="stable")
    limit = max(MIN_LIST_LIMIT, int(MAX_LISTED_FRACTION * len(samples)))
    return [
        {
            "path": str(samples[row].path),
            "seconds": samples[row].seconds,
            "frames": samples[row].frames,
            "label": classes[labels[row]],
            "label_probability": float(probabilities[row, labels[row]]),
            "suggested_label": classes[predictions[row]],
            "suggested_probability": float(probabilities[row, predictions[row]]),
        }
        for row in order[(predictions != labels)[order]][:limit]
    ]
