from itertools import groupby
from pathlib import Path
from random import Random

import pytest

from fastvar.metrics.temporal import Comparison, Detection, compute_timeline_metrics, format_timeline_metrics
from fastvar.structures.samples import Sample
from fastvar.structures.timeline import Recording, Segment

# By seed of `generate_labels`. Accuracy and F1 at 0.1, 0.25 and 0.5 are from eval.py of yabufarha/ms-tcn, and mAP at
# those overlaps is from Evaluation/eval_detection.py of activitynet/ActivityNet.
EXPECTED = {
    0: (0.587269, 0.634146, 0.439024, 0.268293, 0.572619, 0.292308, 0.108995),
    1: (0.574737, 0.567164, 0.477612, 0.238806, 0.555756, 0.391667, 0.169643),
    2: (0.630476, 0.52381, 0.404762, 0.285714, 0.636995, 0.407287, 0.197571),
    3: (0.519763, 0.492754, 0.376812, 0.115942, 0.469279, 0.282439, 0.081944),
    4: (0.474771, 0.533333, 0.453333, 0.213333, 0.471225, 0.319648, 0.112995),
}


def generate_labels(seed):
    """Return true and predicted labels, a character a second with "." for background, for three recordings."""
    random, pairs = Random(seed), []
    for _ in range(3):
        true = "".join(random.choice("abc.") * random.randint(1, 20) for _ in range(15))
        predicted = list(true)
        for _ in range(15):
            start = random.randrange(len(true))
            stop = min(len(true), start + random.randint(1, 15))
            predicted[start:stop] = random.choice("abcd.") * (stop - start)
        pairs.append((true, "".join(predicted)))
    return pairs


def list_runs(labels):
    groups = [(label, [index for index, _ in group]) for label, group in groupby(enumerate(labels), lambda p: p[1])]
    return [(indices[0], indices[-1] + 1, label) for label, indices in groups if label != "."]


def compare_labels(true, predicted, name="video"):
    random = Random(name)
    events = tuple(Segment(*run, None) for run in list_runs(true))
    detections = tuple(Detection(*run, random.random(), run[0] + 2) for run in list_runs(predicted))
    return Comparison(Recording(Sample(Path(name)), 0, len(true), events), detections)


def generate_comparisons(seed):
    return [compare_labels(*pair, f"{seed}-{index}") for index, pair in enumerate(generate_labels(seed))]


@pytest.mark.parametrize("seed", EXPECTED)
def test_metrics_match_public_implementations(seed):
    metrics = compute_timeline_metrics(generate_comparisons(seed))
    values = [metrics["frame_accuracy_with_background"], *metrics["event_f1"].values()]
    assert [*values, *metrics["map_by_overlap"].values()] == pytest.approx(EXPECTED[seed], abs=1e-6)
    assert metrics["map"] == pytest.approx(sum(EXPECTED[seed][4:]) / 3, abs=1e-6)


def test_recall_false_alarms_and_delay():
    comparison = compare_labels("..aaaaaa..bb......aa", "...aa.aa..aa..cc..aa")
    metrics = compute_timeline_metrics([comparison])
    assert metrics["frame_accuracy"] == 6 / 10 and metrics["frame_accuracy_with_background"] == 14 / 20
    assert [(detection.start, detection.label) for detection in comparison.list_false_alarms()] == [
        (10, "a"),
        (14, "c"),
    ]
    assert metrics["false_alarms_per_hour"] == 360 and metrics["detection_delay_seconds"] == 2.5
    assert {name: row["recall"] for name, row in metrics["per_class"].items()} == {"a": 1, "b": 0, "c": None}


def test_constant_detection_is_a_false_alarm_and_recalls_nothing():
    metrics = compute_timeline_metrics([compare_labels("a" + "." * 29, "a" * 30)])
    assert (metrics["recall"], metrics["false_alarms"]) == (0, 1)


def test_time_in_overlapping_events_counts_once():
    recording = Recording(Sample(Path("video")), 0, 10, (Segment(0, 8, "a", None), Segment(2, 4, "b", None)))
    detections = (Detection(0, 2, "a", 1, 1), Detection(2, 4, "b", 1, 3), Detection(4, 8, "a", 1, 5))
    metrics = compute_timeline_metrics([Comparison(recording, detections)])
    assert metrics["frame_accuracy"] == metrics["frame_accuracy_with_background"] == 1


@pytest.mark.parametrize(("true", "predicted", "expected"), [("..", "..", None), ("..", "a.", 0), ("a.", "..", 0)])
def test_metrics_without_events_or_detections(true, predicted, expected):
    metrics = compute_timeline_metrics([compare_labels(true, predicted)])
    assert metrics["event_f1"]["0.5"] == expected and metrics["detection_delay_seconds"] is None
    assert "- s (median)" in format_timeline_metrics(metrics)
