from pathlib import Path

import numpy as np
import pytest

from fastvar.metrics.classification import compute_metrics, format_metrics
from fastvar.metrics.confidence_intervals import compute_confidence_interval, estimate_top1, estimate_top1_difference
from fastvar.metrics.scores import Scores
from fastvar.structures.samples import Sample


def make_scores(correctness, first_index=0, clips_per_group=1):
    samples = [
        Sample(Path(f"{n}.avi"), 0, str(n // clips_per_group))
        for n in range(first_index, first_index + len(correctness))
    ]
    return Scores(["a", "b"], samples, np.array([[float(is_correct), 0.5] for is_correct in correctness], np.float32))


CORRECTNESS = [True] * 70 + [False] * 30


def test_independent_videos_yield_the_wilson_interval():
    assert estimate_top1([make_scores(CORRECTNESS)]).interval == pytest.approx(
        compute_confidence_interval(0.7, 100), abs=1e-3
    )
    assert estimate_top1([make_scores([True] * 50)]).interval == pytest.approx(compute_confidence_interval(1, 50))


def test_only_new_groups_narrow_the_interval():
    single_run = estimate_top1([make_scores(CORRECTNESS)])
    assert estimate_top1([make_scores(CORRECTNESS)] * 3).interval == pytest.approx(single_run.interval)
    assert estimate_top1([make_scores(np.repeat(CORRECTNESS, 4), clips_per_group=4)]).interval == pytest.approx(
        single_run.interval
    )
    disjoint = estimate_top1([make_scores(CORRECTNESS), make_scores(CORRECTNESS, first_index=100)])
    assert disjoint.videos == 200
    assert disjoint.interval == pytest.approx(compute_confidence_interval(0.7, 200), abs=1e-3)


def test_runs_have_equal_weights():
    assert estimate_top1([make_scores([True] * 90), make_scores([False] * 10, first_index=90)]).value == 0.5


def test_top1_difference_is_paired():
    difference = estimate_top1_difference([make_scores([True] * 80 + [False] * 20)], [make_scores(CORRECTNESS)])
    assert difference.value == pytest.approx(0.1) and difference.interval[0] > 0
    low, high = estimate_top1_difference([make_scores(CORRECTNESS)], [make_scores(CORRECTNESS)]).interval
    assert low == -high and 0 < high < 0.05


def test_intervals_cover_the_true_accuracy_when_groups_and_splits_are_correlated():
    generator, covered = np.random.default_rng(0), []
    for _ in range(300):
        accuracies = np.repeat(generator.beta(0.7, 0.3, 60), 4)  # a mean of 0.7, with a high variance between groups
        runs = [
            make_scores(generator.random(160) < accuracies[first_index : first_index + 160], first_index, 4)
            for first_index in (0, 40, 80)
        ]
        low, high = estimate_top1(runs).interval
        covered.append(low <= 0.7 <= high)
    assert 0.92 <= np.mean(covered) <= 0.99


def test_metrics_count_groups_and_not_cuts():
    correctness = [True] * 10 + [False] * 3 + [True] * 8 + [False] * 5
    metrics = compute_metrics(make_scores(correctness, clips_per_group=13))
    assert metrics["top1_interval"] == pytest.approx(compute_confidence_interval(18 / 26, 2))
    assert "of 26 videos in 2 groups" in format_metrics(metrics)
