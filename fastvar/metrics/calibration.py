"""Fits factors on logits by maximum a posteriori estimation, and measures how well probabilities are calibrated."""

import numpy as np
import torch

from fastvar.metrics.scores import Scores

BIN_COUNT = 10
_LOG_SCALE_BOUNDS = (-8.0, 8.0)  # relative to the prior's mode
# Below and above the mode. A few separable samples must not cause overconfidence.
_LOG_SCALE_STDS = (1.5, 0.5)


def compute_calibration_error(scores: Scores) -> float:
    """Return the expected calibration error of the top probability, from 0 to 1, in `BIN_COUNT` equal-width bins."""
    confidences = scores.probabilities.max(1)
    bins = np.minimum((confidences * BIN_COUNT).astype(int), BIN_COUNT - 1)
    gaps = np.bincount(bins, confidences - (scores.predictions == scores.labels))
    return float(np.abs(gaps).sum() / len(confidences))


def compute_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the cross-entropy [N] in nats of `logits` [N, K] for `labels` [N]."""
    return -_compute_log_probabilities(logits)[np.arange(len(labels)), labels]


def fit_logit_scale(logits: np.ndarray, labels: np.ndarray, prior_mode: float = 1.0) -> float:
    """Return the positive factor that calibrates `logits` [N, K] for `labels` [N].

    A split log-normal prior at `prior_mode` keeps it finite for separable samples.
    """
    from scipy.optimize import minimize_scalar

    scaled_logits = prior_mode * logits.astype(np.float64)

    def compute_objective(log_scale: float) -> float:
        distance = log_scale / _LOG_SCALE_STDS[int(log_scale > 0)]
        return compute_losses(np.exp(log_scale) * scaled_logits, labels).sum() + distance**2 / 2

    result = minimize_scalar(compute_objective, bounds=_LOG_SCALE_BOUNDS, options={"xatol": 1e-4})
    return float(prior_mode * np.exp(result.x)) if len(labels) else prior_mode


def fit_logit_weights(
    logits: np.ndarray, labels: np.ndarray, prior_mean: np.ndarray, prior_std: float
) -> tuple[np.ndarray, float]:
    """Fit non-negative weights [S] for the sum of `logits` [N, K, S], under a Gaussian prior at `prior_mean` [S].

    Returns:
        The weights, and the cross-entropy of the sum for `labels` [N], in nats over all samples.
    """
    from scipy.optimize import minimize

    label_logits = logits[np.arange(len(labels)), labels].sum(0)

    def compute_objective_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities, distance = _compute_log_probabilities(logits @ weights), (weights - prior_mean) / prior_std
        gradient = np.einsum("nk,nks->s", np.exp(log_probabilities), logits) - label_logits + distance / prior_std
        return distance @ distance / 2 - log_probabilities[np.arange(len(labels)), labels].sum(), gradient

    bounds = [(0, None)] * len(prior_mean)
    weights = minimize(compute_objective_and_gradient, prior_mean, jac=True, method="L-BFGS-B", bounds=bounds).x
    return weights, float(compute_losses(logits @ weights, labels).sum())


def _compute_log_probabilities(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).log_softmax(1).numpy()
