from dataclasses import replace

import numpy as np
import pytest

from fastvar.config.training import FusionConfig
from fastvar.metrics.calibration import compute_calibration_error
from fastvar.metrics.scores import fuse_scores
from fastvar.streams.fusion import fit_fusion_weights, select_fusion_weights
from tests.metrics.test_scores import make_random_scores


def create_scores(count, signals, seed):
    """Independent streams, calibrated unless their signal is 0."""
    return {
        name: make_random_scores(count, 5, signal, scale=signal or 3, seed=10 * seed + index)
        for index, (name, signal) in enumerate(signals.items())
    }


@pytest.mark.parametrize("flow_signal", [0, 0.4, 1.8, 3])
def test_fusion_is_not_below_its_best_stream_with_a_wrong_prior_and_few_videos(flow_signal):
    signals = {"rgb": 1.8, "flow": flow_signal}
    test_scores = create_scores(2000, signals, 99)
    accuracies = [
        fuse_scores(test_scores, fit_fusion_weights(create_scores(30, signals, seed), (0.9, 2))).top1
        for seed in range(10)
    ]
    assert np.mean(accuracies) > max(scores.top1 for scores in test_scores.values()) - 0.01


def test_out_of_fold_scores_weight_their_streams_and_validation_scores_the_others():
    signals = {"first": 1.5, "noise": 0.01, "second": 1}
    out_of_fold_scores = create_scores(2000, signals, 0)
    validation_scores = {name: scores.select_rows(range(100)) for name, scores in out_of_fold_scores.items()}
    config = FusionConfig(weights=(1, 1, 1, 1))
    for flow_signal in (0, 2):
        flow_scores = {"flow": make_random_scores(100, 5, flow_signal, scale=5, seed=7)}
        weights, is_learned = select_fusion_weights(validation_scores | flow_scores, config, out_of_fold_scores)
        assert is_learned and weights["noise"] == 0
        assert weights["first"] == pytest.approx(weights["second"], rel=0.15) == pytest.approx(1, rel=0.25)
        assert weights["flow"] == pytest.approx(flow_signal / 5, rel=0.25)


def test_out_of_fold_streams_need_no_validation_videos():
    out_of_fold_scores = create_scores(200, {"first": 2, "noise": 0.01}, 0)
    validation_scores = {name: scores.select_rows([]) for name, scores in out_of_fold_scores.items()}
    result = select_fusion_weights(validation_scores, FusionConfig(weights=(1, 3)), out_of_fold_scores)
    assert result == ({"first": pytest.approx(1), "noise": 0}, True)
    result = select_fusion_weights(validation_scores, FusionConfig(False, (1, 3)), out_of_fold_scores)
    assert result == ({"first": 1, "noise": 3}, False)


@pytest.mark.parametrize("scale", [0.3, 8])
def test_single_stream_is_calibrated(scale):
    validation, test = ({"rgb": make_random_scores(count, 5, 1.5, scale, seed=count)} for count in (200, 3000))
    weights, _ = select_fusion_weights(validation, FusionConfig())
    assert compute_calibration_error(fuse_scores(test, weights)) < 0.05 < compute_calibration_error(test["rgb"])


def test_strict_scores_weight_the_streams_and_keep_their_calibration():
    """`leaky` separates the classes only within a recording, and validation flatters `flow` as it does `sound`."""
    easy, strict = create_scores(400, {"sound": 3, "leaky": 4}, 0), create_scores(400, {"sound": 1, "leaky": 0.01}, 1)
    out_of_fold_scores = {
        name: replace(scores, logits=scores.logits / factor, strict_logits=strict[name].logits)
        for (name, scores), factor in zip(easy.items(), (3, 400), strict=True)
    }
    validation_scores = {name: scores.select_rows(range(40)) for name, scores in out_of_fold_scores.items()}
    validation_scores["flow"] = make_random_scores(40, 5, 3, scale=3, seed=7)
    weights, _ = select_fusion_weights(validation_scores, FusionConfig(weights=(1, 1, 1)), out_of_fold_scores)
    assert weights["leaky"] == 0 and 0.7 < weights["sound"] < 1.3 and 0.1 < weights["flow"] < 0.45
