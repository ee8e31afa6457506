from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fastvar.config.training import FusionConfig
from fastvar.inference.excerpts import Excerpt, detect_events, list_scored_windows
from fastvar.metrics.scores import Scores
from fastvar.metrics.temporal import compute_timeline_metrics
from fastvar.structures.samples import Sample
from fastvar.structures.timeline import Recording, Segment, TimelineSettings
from fastvar.training.timeline.smoothing import estimate_transitions, fit_decoding
from fastvar.training.timeline.stage import fit_window_heads
from fastvar.training.timeline.windows import label_windows, sample_excerpts, select_window_seconds

CLASSES = ("a", "b", "background")


def create_excerpt(events, seconds, name="video", split="train"):
    """Return labeled windows of 2 s, a second apart, over `events`, each a start, an end and a label."""
    video = Sample(Path(name), group=name, split=split)
    intervals = np.arange(seconds - 1)[:, None] + np.array([0, 2])
    recording = Recording(video, 0, seconds, tuple(Segment(*event, None) for event in events))
    return label_windows(Excerpt(recording, intervals, intervals, np.empty(0)), CLASSES, 2)


def generate_excerpt(name, split="train"):
    events = [(start + 0.5, start + 12.5, "ab"[start // 30 % 2]) for start in range(10, 290, 30)]
    return create_excerpt(events, 300, name, split)


def create_settings(excerpts):
    return TimelineSettings(CLASSES, 2, 1, CLASSES[2], 0, (), estimate_transitions([e.labels for e in excerpts], 3))


def generate_scores(excerpt, seed, signal):
    logits = signal * np.eye(3)[excerpt.labels] + np.random.default_rng(seed).normal(size=(len(excerpt), 3))
    return Scores(list(CLASSES), excerpt.list_samples(), signal * logits)


def compute_metrics(excerpt, scores, settings):
    windows = list_scored_windows([excerpt], scores)[0]
    return compute_timeline_metrics([detect_events(excerpt.recording, windows, settings)])


@pytest.mark.parametrize(
    ("durations", "expected"),
    [({"a": [1] * 3, "b": [60] * 40}, 1), ({"a": [1] * 3 + [60] * 9}, 2), ({"a": [0.1], "b": [60] * 20}, 8)],
)
def test_window_follows_the_short_events(durations, expected):
    events = [(0, seconds, label) for label, values in durations.items() for seconds in values]
    assert select_window_seconds([create_excerpt(events, 100).recording]) == expected


def test_short_and_nested_events_label_a_window():
    excerpt = create_excerpt([(0.5, 4.5, "a"), (1.8, 2.4, "b"), (6.6, 6.8, "b")], 9)
    assert excerpt.labels.tolist() == [0, 1, 0, 0, 2, 2, 1, 2]


def test_sample_of_hours_is_bounded_and_keeps_rare_events():
    events = [(start + 0.5, start + 60.5, "a") for start in range(0, 20000, 500)]
    excerpt = create_excerpt([*events, (3200.5, 3201.5, "b"), (17700.5, 17701.5, "b")], 20000)
    parts = sample_excerpts([excerpt], 300)
    assert 280 < sum(map(len, parts)) <= 300 and sum((part.labels == 1).sum() for part in parts) == 2
    assert sum(part.weight * len(part) for part in parts) == pytest.approx(len(excerpt), rel=0.02)
    assert len({sample for part in parts for sample in part.list_samples()}) == sum(map(len, parts))


def test_transitions_reflect_durations_and_allow_unseen_changes():
    transitions = np.array(create_settings([generate_excerpt("video")]).transitions)
    assert 1 / (1 - transitions.diagonal()) == pytest.approx([12, 12, 17], rel=0.3)
    assert transitions.sum(1) == pytest.approx(1) and 0 < transitions[0, 1] < transitions[0, 2]


def test_fitted_decoding_improves_events_on_another_recording():
    training, test = generate_excerpt("training"), generate_excerpt("test")
    settings = fit_decoding(create_settings([training]), [training], generate_scores(training, 0, 1.5))
    fitted, unsmoothed = (
        compute_metrics(test, generate_scores(test, 1, 1.5), candidate)["event_f1"]["0.25"]
        for candidate in (settings, TimelineSettings(CLASSES, 2, 1, CLASSES[2]))
    )
    assert fitted > 0.7 and unsmoothed < 0.4


@pytest.mark.parametrize("offset", [-2.5, 2.5])
def test_background_bias_counters_skewed_scores(offset):
    excerpt = generate_excerpt("video")
    scores = generate_scores(excerpt, 0, 1.5)
    scores.logits[:, 2] += offset
    assert fit_decoding(create_settings([excerpt]), [excerpt], scores).background_bias == pytest.approx(-offset, abs=1)


def test_only_a_class_with_false_alarms_gets_a_threshold():
    excerpt = generate_excerpt("video")
    scores = Scores(list(CLASSES), excerpt.list_samples(), 20 * np.eye(3)[excerpt.labels])
    scores.logits[29::30] = [0, 20.5, 20]
    thresholds = fit_decoding(replace(create_settings([excerpt]), transitions=()), [excerpt], scores).start_thresholds
    assert thresholds == (0, 0.7, 0)


def test_stream_that_memorized_training_is_weighted_by_validation():
    excerpts = [generate_excerpt("first"), generate_excerpt("second"), generate_excerpt("third", "val")]
    samples = [sample for excerpt in excerpts for sample in excerpt.list_samples()]
    signal = torch.eye(3)[[sample.label for sample in samples]]
    noise = torch.randn(2, len(samples), 3, generator=torch.Generator().manual_seed(0))
    is_training = torch.tensor([sample.split == "train" for sample in samples])[:, None]
    features = {"frozen": 2 * signal + noise[0], "trained": torch.where(is_training, 9 * signal, 4 * noise[1])}
    fusion = FusionConfig(weights=(0.5, 0.5))
    _, weights, _ = fit_window_heads(
        features, dict.fromkeys(features, ()), samples, ["frozen"], fusion, create_settings(excerpts), excerpts
    )
    assert weights["trained"] < 0.1 * weights["frozen"]
