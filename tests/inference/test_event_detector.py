from dataclasses import astuple, replace
from itertools import groupby, pairwise, product

import numpy as np
import pytest

from fastvar.inference.event_detector import Event, EventDetector
from fastvar.structures.timeline import Segment, TimelineSettings, compute_step_seconds

CLASSES = ("a", "b", "background")
TRANSITIONS = ((0.9, 0.02, 0.08), (0.1, 0.7, 0.2), (0.05, 0.05, 0.9))
UNSMOOTHED = TimelineSettings(CLASSES, 2, 1, "background")
SMOOTHED = replace(UNSMOOTHED, threshold=0.0, transitions=TRANSITIONS)


def detect_segments(settings, probabilities, intervals=None):
    intervals = intervals or [(index, index + 2) for index in range(len(probabilities))]
    detector, events = EventDetector(settings), []
    for interval, row in zip(intervals, probabilities, strict=True):
        events += detector.add_window(*interval, row)
    events += detector.flush_events()
    assert [event.kind for event in events] == ["start", "end"] * (len(events) // 2)
    for start, end in zip(events[::2], events[1::2], strict=True):
        assert (start.segment.start, start.segment.label) == (end.segment.start, end.segment.label)
    return [event.segment for event in events[1::2]]


def compute_batch_segments(intervals, probabilities, threshold):
    """Return (start, end, label, confidence, reason) tuples, computed from all windows at once."""
    centers = intervals.mean(1)
    edges = np.concatenate([intervals[0, :1], (centers[:-1] + centers[1:]) / 2, intervals[-1, 1:]]).round(6)
    labels = [CLASSES[row.argmax()] if row.argmax() < 2 and row.max() >= threshold else None for row in probabilities]
    segments = []
    for label, group in groupby(range(len(labels)), labels.__getitem__):
        indices = list(group)
        confidence = np.average(probabilities[indices].max(1), weights=np.diff(edges)[indices])
        segments.append((edges[indices[0]], edges[indices[-1] + 1], label, confidence if label else None, None))
    return segments


def generate_windows(seed):
    generator = np.random.default_rng(seed)
    starts = np.cumsum(generator.uniform(0.01, 3, generator.integers(1, 30)))
    return np.stack([starts, starts + generator.uniform(1, 3)], 1), generator.dirichlet([2, 1, 1], len(starts))


def test_unsmoothed_segments_match_the_batch_rule():
    for seed in range(100):
        (intervals, probabilities), threshold = generate_windows(seed), seed * 0.008
        settings = replace(UNSMOOTHED, threshold=threshold, has_reasons=False)
        segments = detect_segments(settings, probabilities.tolist(), intervals.tolist())
        expected = compute_batch_segments(intervals, probabilities, threshold)
        assert list(map(astuple, segments)) == [pytest.approx(segment, abs=1e-12) for segment in expected]


def test_smoothed_segments_partition_the_time():
    for seed in range(100):
        intervals, probabilities = generate_windows(seed)
        settings = replace(SMOOTHED, start_thresholds=(0.6, 0.95, 0), logit_scale=0.5 + seed / 25)
        segments = detect_segments(settings, probabilities.tolist(), intervals.tolist())
        assert [segments[0].start, segments[-1].end] == pytest.approx(intervals.ravel()[[0, -1]], abs=1e-6)
        assert all(first.end == second.start for first, second in pairwise(segments))
        assert all(s.start < s.end and (s.label is None) == (s.reason is not None) for s in segments)


def test_smoothed_probability_is_the_marginal_given_the_next_window():
    probabilities = np.array([[0.5, 0.4, 0.1], [0.2, 0.5, 0.3]])
    marginal = np.zeros(3)
    for first, second in product(range(3), repeat=2):
        marginal[first] += probabilities[0, first] * TRANSITIONS[first][second] * probabilities[1, second]
    detector = EventDetector(SMOOTHED)
    assert detector.add_window(0, 2, probabilities[0]) == []
    expected = Segment(0, 0, "b", pytest.approx(marginal[1] / marginal.sum()))
    assert detector.add_window(1, 3, probabilities[1]) == [Event("start", expected)]


def test_smoothing_removes_a_weak_outlier_and_keeps_a_clear_one():
    steady = [[0.8, 0.1, 0.1]] * 3
    for outlier, expected in (([0.3, 0.6, 0.1], ["a"]), ([0, 1, 0], ["a", "b", "a"])):
        assert [segment.label for segment in detect_segments(SMOOTHED, [*steady, outlier, *steady])] == expected


def test_start_threshold_applies_only_until_an_event_starts():
    settings = replace(UNSMOOTHED, threshold=0.0, start_thresholds=(0.8, 0, 0))
    weak, strong = [0.6, 0.2, 0.2], [0.9, 0.1, 0]
    segments = detect_segments(settings, [[0, 0, 1], weak, strong, weak, [0.3, 0.4, 0.3]])
    assert [(segment.start, segment.label, segment.reason) for segment in segments] == [
        (0, None, "background"),
        (1.5, None, "low confidence"),
        (2.5, "a", None),
        (4.5, "b", None),
    ]


@pytest.mark.parametrize("window", [0.5, 1, 3.9, 4, 7, 8, 30])
def test_start_is_emitted_within_a_window_and_two_seconds(window):
    step, generator = compute_step_seconds(window), np.random.default_rng(0)
    detector, delays = EventDetector(replace(SMOOTHED, transition_seconds=step)), []
    for index, row in enumerate(generator.dirichlet([0.3] * 3, 500)):
        end = index * step + window
        events = detector.add_window(index * step, end, row)
        delays += [end - event.segment.start for event in events if event.kind == "start" and event.segment.start]
    assert len(delays) > 50 and max(delays) <= window + 2


@pytest.mark.parametrize("settings", [UNSMOOTHED, SMOOTHED])
def test_clear_windows_are_decided_at_once_and_flush_resets(settings):
    detector, one = EventDetector(settings), pytest.approx(1)
    for _ in range(2):
        assert detector.add_window(0, 4, [1, 0, 0]) == [Event("start", Segment(0, 0, "a", one))]
        assert detector.add_window(2, 6, [1, 0, 0], "unfamiliar") == [
            Event("end", Segment(0, 3, "a", one)),
            Event("start", Segment(3, 3, None, None, "unfamiliar")),
        ]
        assert detector.flush_events() == [Event("end", Segment(3, 6, None, None, "unfamiliar"))]
        assert detector.flush_events() == []


@pytest.mark.parametrize("arguments", [(0, 2, [1, 0, 0]), (5, 5, [1, 0, 0]), (2, 4, [1, 0])])
def test_add_window_rejects_invalid_input_and_keeps_its_state(arguments):
    detector = EventDetector(UNSMOOTHED)
    detector.add_window(1, 3, [1, 0, 0])
    with pytest.raises(ValueError, match=r"out of order|expected 3 probabilities"):
        detector.add_window(*arguments)
    assert detector.flush_events() == [Event("end", Segment(1, 3, "a", 1))]
