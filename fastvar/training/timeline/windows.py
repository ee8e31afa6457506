"""Selects the length of the windows, their labels, and a bounded sample of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from fastvar.inference.excerpts import Excerpt
from fastvar.structures.timeline import Recording

MAX_WINDOW_SECONDS = 8.0
MIN_WINDOW_FRAME_COUNT = 4
_SHORT_EVENT_QUANTILE = 0.1
_MIN_CLASS_EVENT_COUNT = 3  # for a class's median duration to count
_EXCERPT_WINDOW_COUNT = 16


def select_window_seconds(recordings: Sequence[Recording]) -> float:
    """Return the longest window that resolves the events of `recordings`, to two digits.

    It is at most the median duration of the shortest class, and twice the first decile of all durations.
    """
    durations = defaultdict(list)
    for event in (event for recording in recordings for event in recording.events):
        durations[event.label].append(event.end - event.start)
    limits = [median(values) for values in durations.values() if len(values) >= _MIN_CLASS_EVENT_COUNT]
    all_durations = [duration for values in durations.values() for duration in values]
    limits += [median(all_durations), 2 * float(np.quantile(all_durations, _SHORT_EVENT_QUANTILE))]
    clips = [recording.video.metadata for recording in recordings if recording.video.metadata]
    frame_seconds = median([clip.duration_seconds / clip.frame_count for clip in clips] or [0])
    return float(f"{max(min(*limits, MAX_WINDOW_SECONDS), MIN_WINDOW_FRAME_COUNT * frame_seconds):.2g}")


def label_windows(excerpt: Excerpt, classes: Sequence[str], gap_label: int) -> Excerpt:
    """Return `excerpt` with each window labeled by the event at its center, or with `gap_label`.

    Of overlapping events the shortest counts. An event between two centers labels the nearest.
    """
    centers, labels = excerpt.intervals.mean(1), np.full(len(excerpt), gap_label)
    edges = excerpt.compute_edges()
    for event in sorted(excerpt.recording.events, key=lambda event: event.start - event.end):
        first, stop = np.searchsorted(centers, [event.start, event.end])
        if first == stop:
            first = np.searchsorted(edges[1:-1], (event.start + event.end) / 2)
            stop = first + 1
        labels[first:stop] = classes.index(event.label)
    return replace(excerpt, labels=labels)


def sample_excerpts(excerpts: Sequence[Excerpt], max_window_count: int) -> list[Excerpt]:
    """Return labeled `excerpts`, or short parts of them with at most `max_window_count` windows and their weights.

    A part counts for its rarest class, and the classes take turns, so that rare events are kept.
    """
    if sum(map(len, excerpts)) <= max_window_count:
        return list(excerpts)
    parts = [part for excerpt in excerpts for part in excerpt.split_windows(_EXCERPT_WINDOW_COUNT)]
    class_counts = np.bincount(np.concatenate([part.labels for part in parts]))
    strata = np.array([part.labels[class_counts[part.labels].argmin()] for part in parts])
    ranks, generator = np.zeros(len(parts), np.int64), np.random.default_rng(0)
    for stratum in np.unique(strata):
        ranks[strata == stratum] = generator.permutation((strata == stratum).sum())
    order = np.argsort(ranks, kind="stable")
    selected = np.sort(order[np.cumsum([len(parts[index]) for index in order]) <= max_window_count])
    total_counts, selected_counts = np.bincount(strata), np.bincount(strata[selected])
    return [replace(parts[i], weight=float(total_counts[strata[i]] / selected_counts[strata[i]])) for i in selected]
