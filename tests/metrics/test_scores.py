import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics as sk

from fastvar.config.training import FusionConfig
from fastvar.metrics.classification import compute_metrics, compute_roc
from fastvar.metrics.confidence_intervals import compute_confidence_interval
from fastvar.metrics.scores import Scores, fuse_scores, read_scores, write_scores
from fastvar.streams.fusion import fit_fusion_weights, select_fusion_weights
from fastvar.structures.samples import Problem, Sample
from fastvar.utils.errors import UserError


def make_random_scores(video_count=60, class_count=7, signal=1.0, scale=1.0, seed=0):
    labels = np.arange(video_count) % class_count
    logits = signal * np.eye(class_count)[labels] + np.random.default_rng(seed).normal(size=(video_count, class_count))
    samples = [Sample(Path(f"{index}.mp4"), int(label)) for index, label in enumerate(labels)]
    return Scores([f"class {label}" for label in range(class_count)], samples, (scale * logits).astype(np.float32))


def test_metrics_match_scikit_learn():
    scores = make_random_scores()
    metrics, labels, predictions, probabilities = (
        compute_metrics(scores),
        scores.labels,
        scores.predictions,
        scores.probabilities,
    )
    expected = {
        "top1": sk.accuracy_score(labels, predictions),
        "top5": sk.top_k_accuracy_score(labels, probabilities, k=5),
        "mean_class_accuracy": sk.balanced_accuracy_score(labels, predictions),
        "loss": sk.log_loss(labels, probabilities),
        "micro_auc": sk.roc_auc_score(labels, probabilities, multi_class="ovr", average="micro"),
        "macro_auc": sk.roc_auc_score(labels, probabilities, multi_class="ovr"),
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    for key, score in (("precision", sk.precision_score), ("recall", sk.recall_score)):
        assert [class_metrics[key] for class_metrics in metrics["per_class"].values()] == pytest.approx(
            score(labels, predictions, average=None)
        )


@given(st.integers(1, 12), st.integers(2, 7), st.integers(0, 99))
def test_metrics_with_ties_are_valid_json_with_a_consistent_macro_curve(videos, classes, seed):
    scores = make_random_scores(videos, classes, seed=seed)
    scores.logits = scores.logits.round()
    metrics = json.loads(json.dumps(compute_metrics(scores), allow_nan=False))
    assert (metrics["top5"] is None) == (classes <= 5)
    assert metrics["auc_left_out"] == scores.classes[videos if videos > 1 else 0 :]
    positive = scores.labels[:, None] == np.arange(classes)
    assert metrics["micro_auc"] == pytest.approx(sk.roc_auc_score(positive.ravel(), scores.probabilities.ravel()))
    if macro := compute_roc(scores).macro:
        assert sk.auc(macro.false_positive_rate, macro.true_positive_rate) == pytest.approx(macro.auc)


@pytest.mark.parametrize(("correct_count", "videos"), [(0, 5), (5, 5), (81, 263)])
def test_confidence_interval_matches_scipy_wilson(correct_count, videos):
    expected = binomtest(correct_count, videos).proportion_ci(method="wilson")
    assert compute_confidence_interval(correct_count / videos, videos) == pytest.approx(tuple(expected), abs=1e-6)


def test_scores_file_round_trips_and_rejects_a_newer_version(tmp_path):
    scores, path = make_random_scores(), tmp_path / "scores.json"
    scores.samples[0] = Sample(Path("é, (1).mp4"), 0, "g", (0.5, 2.0))
    scores.skipped = [Problem("bad.avi", "empty")]
    write_scores(path, scores)
    loaded = read_scores(path)
    assert (loaded.classes, loaded.samples, loaded.skipped) == (scores.classes, scores.samples, scores.skipped)
    assert np.array_equal(loaded.logits, scores.logits)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="newer fastvar"):
        read_scores(path)


def test_fuse_scores_aligns_streams_by_clip():
    rgb, flow = make_random_scores(seed=1), make_random_scores(seed=2)
    shuffled = Scores(flow.classes, flow.samples[:0:-1], flow.logits[:0:-1], [Problem("0.mp4", "one frame")])
    fused = fuse_scores({"rgb": rgb, "flow": shuffled}, {"rgb": 2, "flow": 3})
    assert np.array_equal(fused.logits, (2 * rgb.logits + 3 * flow.logits)[1:])
    assert (fused.samples, fused.skipped) == (rgb.samples[1:], shuffled.skipped)
    shuffled.samples[0] = replace(shuffled.samples[0], label=0)
    with pytest.raises(UserError, match=r"different labels for 59\.mp4"):
        fuse_scores({"rgb": rgb, "flow": shuffled}, {"rgb": 2, "flow": 3})


def test_fusion_finds_the_bayes_weights():
    """For logits scale · (signal · one-hot + unit noise), they are signal / scale."""
    streams = {
        "rgb": make_random_scores(4000, signal=1, scale=4, seed=1),
        "flow": make_random_scores(4000, signal=2, seed=2),
    }
    assert fit_fusion_weights(streams, (0.5, 0.5)) == pytest.approx({"rgb": 0.25, "flow": 2}, rel=0.1)


def test_fusion_suppresses_an_uninformative_stream():
    weights = fit_fusion_weights(
        {"rgb": make_random_scores(500, signal=0, scale=3, seed=1), "flow": make_random_scores(500, signal=2, seed=2)},
        (0.5, 0.5),
    )
    assert weights["rgb"] < 0.05 * weights["flow"]


@pytest.mark.parametrize(("videos", "signal"), [(1, 1), (2, 1), (50, 30)])
def test_fusion_stays_near_the_prior_on_small_or_separable_data(videos, signal):
    weights = fit_fusion_weights(
        {name: make_random_scores(videos, signal=signal, seed=n) for n, name in enumerate(("rgb", "flow"))}, (0.5, 0.5)
    )
    assert all(0.1 < weight < 1.2 for weight in weights.values())


@pytest.mark.parametrize(("videos", "learn"), [(0, True), (20, False)])
def test_fixed_weights(videos, learn):
    streams = {"rgb": make_random_scores(videos), "flow": make_random_scores(videos)}
    assert select_fusion_weights(streams, FusionConfig(learn, (1, 1.5))) == ({"rgb": 1, "flow": 1.5}, False)


def test_calibration_error_weights_each_bin_by_its_samples():
    scores = make_random_scores(4, 2)  # the labels are 0, 1, 0, 1
    scores.logits = np.log([[0.95, 0.05], [0.93, 0.07], [0.91, 0.09], [0.35, 0.65]])
    assert compute_metrics(scores)["calibration_error"] == pytest.approx(3 / 4 * (0.93 - 2 / 3) + 1 / 4 * 0.35)


def test_fused_novelty_is_the_largest_of_the_weighted_streams(tmp_path):
    novelties = {"first": [0.5, 2, 0], "second": [0.7, 0, 0], "unused": [9, 9, 9]}
    streams = {name: replace(make_random_scores(3), novelty=np.float32(row)) for name, row in novelties.items()}
    fused = fuse_scores(streams | {"old": make_random_scores(3)}, {"first": 1, "second": 0.1, "unused": 0, "old": 1})
    write_scores(tmp_path / "scores.json", fused)
    assert read_scores(tmp_path / "scores.json").novelty == pytest.approx([0.7, 2, 0])
    assert compute_metrics(fused)["unfamiliar"] == 1
