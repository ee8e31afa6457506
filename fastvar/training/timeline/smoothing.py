"""Fits the transition matrix to the windows' labels, and the smoothing and thresholds to their held-out scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastvar.inference.excerpts import Excerpt, detect_events, list_scored_windows
from fastvar.metrics.scores import Scores
from fastvar.metrics.temporal import OVERLAPS, Comparison
from fastvar.structures.timeline import TimelineSettings

# The first of each is the default, which another replaces only if it gains `_MIN_GAIN` and about one event.
LOGIT_SCALES = (1.0, 0.5, 0.7, 1.5, 2.5)
BACKGROUND_BIASES = (0.0, -1.0, -2.0, -3.0, 1.0, 2.0, 3.0)
START_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_MIN_GAIN = 0.005
_PRIOR_EXIT_COUNT = 2.0  # per class, to any other class, so that an unseen transition remains possible


def estimate_transitions(label_sequences: Sequence[np.ndarray], class_count: int) -> tuple[tuple[float, ...], ...]:
    """Return the probabilities [K, K] of the label that follows each label in `label_sequences`."""
    counts = np.zeros((class_count, class_count))
    for labels in label_sequences:
        np.add.at(counts, (labels[:-1], labels[1:]), 1)
    identity = np.eye(class_count)
    counts += _PRIOR_EXIT_COUNT * (identity + (1 - identity) / (class_count - 1))
    return tuple(map(tuple, (counts / counts.sum(1, keepdims=True)).tolist()))


def fit_decoding(settings: TimelineSettings, excerpts: Sequence[Excerpt], scores: Scores) -> TimelineSettings:
    """Return `settings` with the decoding that suits the held-out `scores` of `excerpts`.

    `background_bias`, `logit_scale` and `start_thresholds` in turn maximize the mean of two F1 scores: of the events,
    and of their time.
    """
    windows = list_scored_windows(excerpts, scores)

    def count_outcomes(candidate: TimelineSettings) -> np.ndarray:
        counts = np.zeros((len(settings.classes), 2, 3))
        for excerpt, rows in zip(excerpts, windows, strict=True):
            comparison = detect_events(excerpt.recording, rows, candidate)
            counts += excerpt.weight * _count_outcomes(comparison, settings.classes)
        return counts

    def select_settings(candidates: list[TimelineSettings]) -> TimelineSettings:
        return candidates[_select_candidate(np.stack([count_outcomes(candidate).sum(0) for candidate in candidates]))]

    if settings.background:
        settings = select_settings([replace(settings, background_bias=bias) for bias in BACKGROUND_BIASES])
    settings = select_settings([replace(settings, logit_scale=scale) for scale in LOGIT_SCALES])
    # A class's threshold affects only its own events, so one pass tries a value for all classes.
    uniform_thresholds = [(threshold,) * len(settings.classes) for threshold in START_THRESHOLDS]
    counts = np.stack([count_outcomes(replace(settings, start_thresholds=values)) for values in uniform_thresholds], 1)
    return replace(settings, start_thresholds=tuple(START_THRESHOLDS[_select_candidate(rows)] for rows in counts))


def _count_outcomes(comparison: Comparison, classes: Sequence[str]) -> np.ndarray:
    """Return [K, 2, 3]: for each class, in events and in seconds, the matched, the true and the detected amount."""
    counts = np.zeros((len(classes), 2, 3))
    match_counts = np.zeros(len(comparison.recording.events))
    for overlap in OVERLAPS:
        match_counts[list(comparison.match_events(overlap))] += 1 / len(OVERLAPS)
    matched_seconds = comparison.intersections.sum(0)
    for event, count, seconds in zip(comparison.recording.events, match_counts, matched_seconds, strict=True):
        counts[classes.index(event.label)] += [[count, 1, 0], [seconds, event.end - event.start, 0]]
    for detection in comparison.detections:
        counts[classes.index(detection.label), :, 2] += [1, detection.end - detection.start]
    return counts


def _select_candidate(counts: np.ndarray) -> int:
    """Return the index of the best of C candidates by their `counts` [C, 2, 3], or 0 if none is clearly better."""
    totals = counts[..., 1:].sum(-1).clip(min=1e-9)
    objectives = (2 * counts[..., 0] / totals).mean(1)
    objectives[0] += max(_MIN_GAIN, 0.5 / totals[0, 0])
    return int(objectives.argmax())
