"""Selects the weights of the streams' logits in the fused sum."""

from collections.abc import Mapping, Sequence

import numpy as np

from fastvar.config.training import FusionConfig
from fastvar.metrics.calibration import fit_logit_scale, fit_logit_weights
from fastvar.metrics.folds import assign_folds, find_validatable_rows
from fastvar.metrics.scores import Scores, align_scores, fuse_scores

_PRIOR_STD = 0.25  # of a calibrated stream's weight, which is 1 if it is independent of the others
# A stream is dropped if both its part in the fused logits and its effect on the loss are below these.
_MIN_CONTRIBUTION = 0.2  # the standard deviation of its weighted logits, relative to the largest
_MIN_LOSS_GAIN = 2.0  # in nats over all samples
_MIN_RELATIVE_LOSS_GAIN = 0.1  # the lower limit where there are few errors to gain on
_MIN_SAMPLE_COUNT = 8  # a stream with fewer held-out scores is not dropped


def fit_fusion_weights(held_out_scores: Mapping[str, Scores], prior_mean: Sequence[float]) -> dict[str, float]:
    """Return the weights, by stream, that minimize the cross-entropy of the fused logits. A useless stream's is 0.

    Each stream is calibrated alone first, so the prior gives no weight to one that is at chance. With few samples, the
    result is near `prior_mean`, which is in the order of `held_out_scores`.
    """
    logits, labels = _stack_logits(held_out_scores)
    norm = float(np.linalg.norm(prior_mean))
    scales = np.array([fit_logit_scale(values, labels, norm) for values in np.moveaxis(logits, -1, 0)])
    weights = scales * _fit_calibrated_weights(logits * scales, labels, np.array(prior_mean))
    # Four digits are more than the samples determine, and do not depend on rounding errors in stored logits.
    return {name: float(f"{weight:.4g}") for name, weight in zip(held_out_scores, weights, strict=True)}


def select_fusion_weights(
    validation_scores: Mapping[str, Scores],
    config: FusionConfig,
    out_of_fold_scores: Mapping[str, Scores] | None = None,
) -> tuple[dict[str, float], bool]:
    """Return the weights by stream, and whether they were learned. A single stream's weight calibrates it.

    The cross-validated streams are fused first. Their sum is then fused with the others, on the validation samples.

    Args:
        validation_scores: Of every stream, in the order of `config.weights`.
        config: The weights to use, or to start from.
        out_of_fold_scores: The calibrated scores of the streams that have them, for training and validation samples.
    """
    weights = dict(zip(validation_scores, config.weights or (1.0,), strict=True))
    if not config.learn:
        return weights, False
    has_validation = all(scores.samples for scores in align_scores(validation_scores).values())
    if not out_of_fold_scores:
        return (
            (fit_fusion_weights(validation_scores, list(weights.values())), True)
            if has_validation
            else (weights, False)
        )
    other_names = [name for name in weights if name not in out_of_fold_scores]
    if other_names and not has_validation:
        return weights, False
    prior_mean = np.array([weights[name] for name in out_of_fold_scores])
    ensemble_weights = _fit_ensemble_weights(out_of_fold_scores, prior_mean)
    if not other_names:
        return weights | ensemble_weights, True

    ensemble = fuse_scores({name: validation_scores[name] for name in ensemble_weights}, ensemble_weights)
    logits, labels = _stack_logits({"": ensemble} | {name: validation_scores[name] for name in other_names})
    # Validation clips may resemble training clips, which flatters every stream. Its factor on the logits is removed.
    optimism = _estimate_optimism(fuse_scores(out_of_fold_scores, ensemble_weights))
    scales = np.array([optimism, *(fit_logit_scale(values, labels) for values in np.moveaxis(logits, -1, 0)[1:])])
    prior_mean = np.array([prior_mean.sum(), *(weights[name] for name in other_names)])
    sample_counts = [len(next(iter(out_of_fold_scores.values())).samples), *[len(labels)] * len(other_names)]
    fitted_weights = scales * _fit_calibrated_weights(logits * scales, labels, prior_mean, sample_counts)
    ensemble_scale, *other_weights = (fitted_weights / optimism).tolist()
    weights |= {name: ensemble_scale * weight for name, weight in ensemble_weights.items()}
    return weights | dict(zip(other_names, other_weights, strict=True)), True


def select_validatable_scores(out_of_fold_scores: Scores) -> Scores:
    """Return `out_of_fold_scores` without the classes that have one fold, whose samples cannot be predicted."""
    folds = assign_folds(out_of_fold_scores.samples)
    return out_of_fold_scores.select_rows(np.flatnonzero(find_validatable_rows(out_of_fold_scores.labels, folds)))


def _estimate_optimism(out_of_fold_scores: Scores) -> float:
    """Return the factor, at least 1, by which the calibration of `logits` exceeds that of `strict_logits`."""
    if out_of_fold_scores.strict_logits is None:
        return 1.0
    scores = select_validatable_scores(out_of_fold_scores)
    return max(
        1.0, fit_logit_scale(scores.logits, scores.labels) / fit_logit_scale(scores.to_strict().logits, scores.labels)
    )


def _stack_logits(scores_by_stream: Mapping[str, Scores]) -> tuple[np.ndarray, np.ndarray]:
    """Return the float64 logits [N, K, S] and the labels [N] of the samples that all S streams have."""
    aligned_scores = list(align_scores(scores_by_stream).values())
    return np.stack([scores.logits.astype(np.float64) for scores in aligned_scores], -1), aligned_scores[0].labels


def _fit_ensemble_weights(out_of_fold_scores: Mapping[str, Scores], prior_mean: np.ndarray) -> dict[str, float]:
    validatable_scores = {
        name: select_validatable_scores(scores.to_strict()) for name, scores in out_of_fold_scores.items()
    }
    weights = _fit_calibrated_weights(*_stack_logits(validatable_scores), prior_mean)
    return dict(zip(out_of_fold_scores, weights.tolist(), strict=True))


def _fit_calibrated_weights(
    logits: np.ndarray, labels: np.ndarray, prior_mean: np.ndarray, sample_counts: Sequence[int] = ()
) -> np.ndarray:
    """Return weights [S] for `logits` [N, K, S] that are each calibrated. Only the ratios of `prior_mean` matter.

    `sample_counts` [S] are the numbers of samples that calibrated them, by default N.
    """

    def fit_subset(indices: np.ndarray) -> tuple[np.ndarray, float]:
        ratios = prior_mean[indices] if prior_mean[indices].any() else np.ones(len(indices))
        subset_mean = ratios / np.linalg.norm(ratios)
        # A stream alone is already calibrated.
        return fit_logit_weights(logits[..., indices], labels, subset_mean, _PRIOR_STD if len(indices) > 1 else 1e-9)

    kept_indices = np.arange(len(prior_mean))
    kept_weights, loss = fit_subset(kept_indices)
    while len(kept_indices) > 1 and len(labels):
        contributions = kept_weights * np.sqrt(logits[..., kept_indices].var(1).mean(0))
        sample_count = sample_counts[kept_indices[contributions.argmin()]] if sample_counts else len(labels)
        if sample_count < _MIN_SAMPLE_COUNT or contributions.min() > _MIN_CONTRIBUTION * contributions.max():
            break
        reduced_indices = np.delete(kept_indices, contributions.argmin())
        reduced_weights, reduced_loss = fit_subset(reduced_indices)
        if reduced_loss - loss > min(_MIN_LOSS_GAIN, _MIN_RELATIVE_LOSS_GAIN * loss):
            break
        kept_indices, kept_weights, loss = reduced_indices, reduced_weights, reduced_loss
    weights = np.zeros(len(prior_mean))
    weights[kept_indices] = kept_weights
    return weights
