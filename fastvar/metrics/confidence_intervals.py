"""Top-1 accuracy over several runs, with cluster-robust confidence intervals.

The estimate is the mean of the runs' top-1. Results are correlated among the clips of one source group, and for one
clip across seeds and splits, so the variance is computed over source groups.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastvar.metrics.scores import Scores, align_scores
from fastvar.structures.samples import get_clip_key

NORMAL_QUANTILE_95 = 1.959964  # half-width of a two-sided 95% interval, in standard deviations


@dataclass
class Estimate:
    """An accuracy or a difference of accuracies, as a fraction. The field names are keys of `results.json`."""

    value: float
    interval: tuple[float, float]  # 95% confidence interval
    videos: int  # number of distinct clips
    sources: int  # number of source groups


def compute_confidence_interval(fraction: float, sample_count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval for a `fraction` of successes, from 0 to 1, among `sample_count` trials."""
    correction = NORMAL_QUANTILE_95**2 / sample_count
    center = (fraction + correction / 2) / (1 + correction)
    half_width = (correction * (fraction * (1 - fraction) + correction / 4)) ** 0.5 / (1 + correction)
    return max(0.0, min(fraction, center - half_width)), min(1.0, max(fraction, center + half_width))


def estimate_top1(runs: Sequence[Scores]) -> Estimate:
    """Return the mean top-1 of `runs`, with Wilson's interval at the effective sample size."""
    top1, variance, video_count, group_count = _compute_cluster_statistics(runs, list(map(_compute_correctness, runs)))
    effective_count: float = group_count
    if variance > 1e-12:  # without Bessel's correction, so that independent clips count in full
        effective_count = min(video_count, top1 * (1 - top1) / variance * group_count / (group_count - 1))
    if effective_count > group_count:  # Korn and Graubard's correction: a few groups estimate the variance poorly
        quantile_ratio = _get_t_quantile(video_count - 1) / _get_t_quantile(group_count - 1)
        effective_count = max(group_count, effective_count * quantile_ratio**2)
    return Estimate(top1, compute_confidence_interval(top1, effective_count), video_count, group_count)


def estimate_top1_difference(runs: Sequence[Scores], baselines: Sequence[Scores]) -> Estimate:
    """Return the top-1 of `runs` minus that of the corresponding `baselines`, paired by clip."""
    pairs = [align_scores({"run": run, "baseline": baseline}) for run, baseline in zip(runs, baselines, strict=True)]
    gains = [_compute_correctness(pair["run"]) - _compute_correctness(pair["baseline"]) for pair in pairs]
    gain, variance, video_count, group_count = _compute_cluster_statistics([pair["run"] for pair in pairs], gains)
    # One pseudo-observation in each direction keeps the interval nonempty when the models agree on every clip.
    half_width = NORMAL_QUANTILE_95 * (variance + 2 / group_count**2) ** 0.5
    return Estimate(gain, (max(-1.0, gain - half_width), min(1.0, gain + half_width)), video_count, group_count)


def _get_t_quantile(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


def _compute_correctness(run: Scores) -> np.ndarray:
    return (run.predictions == run.labels).astype(float)


def _compute_cluster_statistics(runs: Sequence[Scores], values: Sequence[np.ndarray]) -> tuple[float, float, int, int]:
    """Return the mean of the runs' mean `values`, its variance, and the numbers of distinct clips and groups."""
    mean = float(np.mean([run_values.mean() for run_values in values]))
    residuals: dict[str, float] = defaultdict(float)
    for run, run_values in zip(runs, values, strict=True):
        for sample, value in zip(run.samples, run_values.tolist(), strict=True):
            residuals[sample.group or str(sample.path)] += (value - mean) / (len(run_values) * len(runs))
    group_count = len(residuals)
    variance = sum(residual**2 for residual in residuals.values()) * group_count / max(1, group_count - 1)
    return mean, variance, len({get_clip_key(sample) for run in runs for sample in run.samples}), group_count
