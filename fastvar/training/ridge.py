"""A linear head for fixed features, in closed form, with its leave-one-group-out scores."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastvar.metrics.calibration import compute_losses, fit_logit_scale
from fastvar.metrics.folds import assign_folds, find_validatable_rows
from fastvar.metrics.scores import Scores
from fastvar.metrics.tasks import DEFAULT_TASK
from fastvar.streams.novelty import select_reference_rows
from fastvar.structures.samples import Sample

# In units of one video's squared features. The first is the default, which another replaces only with evidence.
RIDGE_PENALTIES = (0.3, 0.03, 0.1, 1.0, 3.0, 10.0)
_PRIOR_LOGIT_STD = 2.5  # over a sample's classes
_MIN_OUTPUT_STD = 1e-3  # below which the outputs are rounding errors
_MIN_PENALTY_GAIN = 1.0  # in nats over all samples
_BIAS_INPUT = 100.0  # the constant feature, large so that the bias has almost no penalty
_MAX_BLOCK_SAMPLE_COUNT = 1024  # on which the blocks are compared
_CHUNK_SIZE = 1024  # rows or columns converted to float64 at a time


def fit_ridge(
    features: Tensor | np.ndarray,
    samples: Sequence[Sample],
    classes: list[str],
    penalties: Sequence[float] = RIDGE_PENALTIES,
    block_priors: Sequence[float] = (),
) -> tuple[Tensor, Tensor, Scores]:
    """Fit a class-balanced ridge regression from `features` [len(`samples`),D] to the K `classes`.

    The held-out scores of the folds of `assign_folds` select one of `penalties`, and calibrate the logits. With
    `block_priors`, as in `Network.block_priors`, those folds are the strict ones, and also weight the blocks.

    Returns:
        The float64 weight [K,D] and bias [K], and the held-out scores.
    """
    features = torch.as_tensor(features, dtype=torch.float32)
    folds = assign_folds(samples)
    if not block_priors:
        return _fit_weighted_ridge(features, samples, classes, folds, penalties)
    strict_folds = assign_folds(samples, features, len(block_priors))
    block_weights = _compute_block_weights(features, samples, classes, strict_folds, block_priors)
    return _fit_weighted_ridge(features, samples, classes, strict_folds, penalties, block_weights, folds)


def _compute_block_weights(
    features: Tensor, samples: Sequence[Sample], classes: list[str], folds: np.ndarray, priors: Sequence[float]
) -> list[float]:
    """Return weights that sum to 1 for the blocks of `features`: `priors`, times the square of each block's gain.

    The gain is by how much the block's own held-out loss is below chance. Whether appearance, layout or order separates
    the classes differs between data sets, and the other blocks then only add noise.
    """
    rows = select_reference_rows(samples, _MAX_BLOCK_SAMPLE_COUNT)
    samples, folds = [samples[row] for row in rows], np.unique(folds[rows], return_inverse=True)[1]
    labels = np.array([sample.label for sample in samples])
    is_validatable = find_validatable_rows(labels, folds)
    sample_weights = is_validatable / np.bincount(labels)[labels]
    gains = np.zeros(len(priors))
    for index, block in enumerate(features[rows].chunk(len(priors), 1) if is_validatable.any() else ()):
        scores = _fit_weighted_ridge(block, samples, classes, folds, RIDGE_PENALTIES[:1])[2]
        gains[index] = np.log(len(classes)) - np.average(compute_losses(scores.logits, labels), weights=sample_weights)
    # The offset is about the standard error of a gain, so that few samples leave the weights near the priors.
    weights = np.array(priors) * (gains.clip(min=0) + len(rows) ** -0.5) ** 2
    return (weights / weights.sum()).tolist()


def _fit_weighted_ridge(
    features: Tensor,
    samples: Sequence[Sample],
    classes: list[str],
    folds: np.ndarray,
    penalties: Sequence[float],
    block_weights: Sequence[float] = (1.0,),
    reported_folds: np.ndarray | None = None,
) -> tuple[Tensor, Tensor, Scores]:
    """Return as `fit_ridge` does. With `reported_folds`, the scores of `folds` are the `strict_logits`."""
    labels = np.array([sample.label for sample in samples])
    is_validatable = find_validatable_rows(labels, folds)
    counts = np.bincount(labels)
    sample_weights = torch.from_numpy(len(labels) / np.count_nonzero(counts) / counts[labels])
    sqrt_weights = sample_weights.sqrt()[:, None]
    targets = DEFAULT_TASK.encode_labels(torch.from_numpy(labels), len(classes)).double()

    std, mean = torch.std_mean(features, 0, correction=0)
    # Without the offset, a nearly constant feature would amplify rounding errors.
    std = std.view(len(block_weights), -1)
    norms = (std.shape[1] / torch.tensor(block_weights)[:, None]).sqrt()
    divisor = ((std + 0.01 * std.mean(1, keepdim=True) + 1e-12) * norms).flatten()
    inputs = torch.full((len(labels), len(mean) + 1), _BIAS_INPUT)
    torch.sub(features, mean, out=inputs[:, :-1]).div_(divisor)
    problem = RidgeProblem(inputs.mul_(sqrt_weights.float()), sqrt_weights * targets)

    def cross_validate(penalty: float, folds: np.ndarray) -> tuple[Tensor, Tensor]:
        solution, residuals = problem.solve_system(penalty, folds)
        outputs = _restore_class_balance(targets - residuals / sqrt_weights, labels, folds)
        if is_validatable.all():  # sample weights alone do not balance a fit that interpolates its samples
            offset = sample_weights @ (targets - outputs) / len(labels)
            outputs += offset
            solution[-1] += offset / _BIAS_INPUT
        return solution, outputs - outputs.mean(1, keepdim=True)

    def fit_candidate(penalty: float) -> tuple[float, float, float, Tensor, Tensor]:
        solution, outputs = cross_validate(penalty, folds)
        validation_rows = outputs.numpy()[is_validatable], labels[is_validatable]
        output_std = max(float(outputs.var(1, correction=0).mean().sqrt()), _MIN_OUTPUT_STD)
        scale = fit_logit_scale(*validation_rows, _PRIOR_LOGIT_STD / output_std)
        loss = compute_losses(scale * validation_rows[0], validation_rows[1]) @ sample_weights.numpy()[is_validatable]
        return loss + _MIN_PENALTY_GAIN * (penalty != penalties[0]), penalty, scale, solution, outputs

    _, penalty, scale, solution, outputs = min(map(fit_candidate, penalties), key=lambda candidate: candidate[0])
    scores = Scores(classes, list(samples), (scale * outputs).float().numpy())
    if reported_folds is not None and reported_folds.max() > folds.max():
        scores.strict_logits = scores.logits
        scores.logits = (scale * cross_validate(penalty, reported_folds)[1]).float().numpy()
    solution = scale * (solution - solution.mean(1, keepdim=True))
    weight = solution[:-1].T / divisor
    bias = _BIAS_INPUT * solution[-1] - weight @ mean.double()
    return weight, bias, scores


class RidgeProblem:
    """Ridge regression from `inputs` [N,D] to float64 `targets` [N,K], with cross-validation.

    It is solved in the dual or the primal, whichever is smaller, so no matrix exceeds N × D.
    """

    def __init__(self, inputs: Tensor, targets: Tensor) -> None:
        self.inputs, self.targets = inputs, targets
        self.is_dual = len(inputs) <= inputs.shape[1]
        self.gram = torch.zeros(min(inputs.shape), min(inputs.shape), dtype=torch.float64)
        for chunk in map(Tensor.double, (inputs.T if self.is_dual else inputs).split(_CHUNK_SIZE)):
            self.gram.addmm_(chunk.T, chunk)

    def solve_system(self, penalty: float, folds: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the solution [D,K] for `penalty`, and each sample's residual [N,K] in the fit without its fold."""
        fold_rows = torch.from_numpy(np.argsort(folds, kind="stable")).split(np.bincount(folds).tolist())
        factor = self.gram.clone()
        factor.diagonal().add_(penalty)
        factor = torch.linalg.cholesky(factor)
        return self._solve_dual(factor, fold_rows) if self.is_dual else self._solve_primal(factor, fold_rows)

    def _solve_dual(self, factor: Tensor, fold_rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        inverse = torch.cholesky_inverse(factor)
        coefficients = inverse @ self.targets
        residuals = torch.empty_like(coefficients)
        for rows in fold_rows:
            residuals[rows] = torch.linalg.solve(inverse[rows[:, None], rows], coefficients[rows])
        return self._multiply_transposed(coefficients), residuals

    def _solve_primal(self, factor: Tensor, fold_rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """A fold's residuals are (I − ZZᵀ)⁻¹ e, where Z is its whitened inputs and e its residuals in the full fit."""
        solution = torch.cholesky_solve(self._multiply_transposed(self.targets), factor)
        whitened = self.inputs.to(torch.float64, copy=True)
        residuals = self.targets - whitened @ solution
        torch.linalg.solve_triangular(factor.T, whitened, upper=True, left=False, out=whitened)
        for rows in fold_rows:
            block, errors = whitened[rows], residuals[rows]
            identity = torch.eye(min(block.shape), dtype=torch.float64)
            if len(rows) <= block.shape[1]:
                residuals[rows] = torch.linalg.solve(identity - block @ block.T, errors)
            else:  # the Woodbury identity
                residuals[rows] = errors + block @ torch.linalg.solve(identity - block.T @ block, block.T @ errors)
        return solution, residuals

    def _multiply_transposed(self, values: Tensor) -> Tensor:
        return torch.cat([chunk.double().T @ values for chunk in self.inputs.split(_CHUNK_SIZE, 1)])


def _restore_class_balance(outputs: Tensor, labels: np.ndarray, folds: np.ndarray) -> Tensor:
    """Correct held-out `outputs` [N,K] by Bayes' rule for the part of each class that left with the sample's fold.

    Otherwise a sample's own class is always the rarest in its fit, and small classes score below chance.
    """
    fold_counts = np.zeros((folds.max() + 1, outputs.shape[1]))
    np.add.at(fold_counts, (folds, labels), 1)
    remaining_counts = fold_counts.sum(0) - fold_counts
    factors = np.where(remaining_counts > 0, fold_counts.sum(0) / remaining_counts.clip(min=1), 1)
    probabilities = outputs.clamp(min=1e-6)
    rebalanced = probabilities * torch.from_numpy(factors[folds])
    return outputs + rebalanced * (probabilities.sum(1) / rebalanced.sum(1))[:, None] - probabilities
