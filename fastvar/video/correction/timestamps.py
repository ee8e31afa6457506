"""Turns a container's timestamps into strictly increasing times, and finds the frames of an interval.

A timestamp that agrees with those around it is an anchor, and keeps its distance from the other anchors. The remaining
frames are interpolated, so their repair shifts no later frame.
"""

from bisect import bisect_left

import numpy as np

from fastvar.structures.samples import TIMESTAMP_TOLERANCE_SECONDS

# FFmpeg's dts_delta_threshold, for formats whose clock may jump, and its dts_error_threshold, for the others.
MAX_STREAM_GAP_SECONDS = 10.0
MAX_FILE_GAP_SECONDS = 30 * 3600.0
_MAX_JITTER_SECONDS = 0.1  # FFmpeg does not take a shorter backward step for a reset
_MAX_ISOLATED_OUTLIERS = 8  # this many frames are outliers even if a pause is next to them
_MAX_LOOKAHEAD_FRAMES = 1000
_HELD_FRAME_SECONDS = (0.1, 1.0)  # bounds on the threshold of `is_held_duration`
LOCAL_INTERVAL_FRAMES = 32  # on each side of a frame; they give the frame rate around it


def estimate_frame_interval(intervals: np.ndarray, default: float) -> float:
    """Return the median of the positive `intervals`, or `default` if there are none."""
    valid = intervals[intervals > 0]
    return float(np.median(valid)) if len(valid) else default


def repair_timestamps(
    pts: np.ndarray, time_base: float, default_interval: float, max_gap_seconds: float
) -> tuple[np.ndarray, bool]:
    """Return strictly increasing seconds [N] from 0, and whether they differ from the summed valid intervals of `pts`.

    Args:
        pts: float64 [N] in display order, NaN where missing.
        time_base: The seconds in one unit of `pts`.
        default_interval: The seconds between frames if `pts` does not show them.
        max_gap_seconds: A longer forward jump is a discontinuity of the clock, and not a held frame.
    """
    intervals = np.diff(pts) * time_base
    filled = np.where(intervals > 0, intervals, estimate_frame_interval(intervals, default_interval))
    summed = np.cumsum([0.0, *filled])
    indices = np.flatnonzero(np.isfinite(pts))
    if len(indices) < 2 or np.all((intervals > 0) & (intervals <= max_gap_seconds)):
        return summed, False
    indices = indices[np.diff(pts[indices], prepend=np.nan) != 0]  # the first of equal timestamps
    seconds = (pts - pts[indices[0]]) * time_base
    interval = estimate_frame_interval(np.diff(seconds[indices]) / np.diff(indices), default_interval)
    anchors = np.array(_select_anchors(indices.tolist(), seconds.tolist(), interval))
    frame_counts, gaps = np.diff(anchors), np.diff(seconds[anchors])
    is_continuous = (gaps > 0) & (gaps - frame_counts * interval <= max_gap_seconds)
    gaps = np.where(is_continuous, gaps, frame_counts * interval)
    # Frames between anchors are evenly spaced, unless the gap contains a pause: then the last of them is held.
    spacings = np.where(gaps / frame_counts <= 2 * interval, gaps / frame_counts, interval)
    steps = np.full(len(intervals), interval)
    steps[anchors[0] : anchors[-1]] = np.repeat(spacings, frame_counts)
    steps[anchors[1:] - 1] = gaps - (frame_counts - 1) * spacings
    repaired = np.cumsum([0.0, *steps])
    is_repaired = bool(np.abs(repaired - summed).max() > TIMESTAMP_TOLERANCE_SECONDS)
    return (repaired if is_repaired else summed), is_repaired


def _select_anchors(indices: list[int], seconds: list[float], interval: float) -> list[int]:
    """Return `indices` without outliers. A backward step that remains is a reset or a wraparound of the clock.

    At a backward step, the preceding frames are too late, the following ones too early, or both. They are outliers if
    the frames on both sides of them leave the time that they need.
    """

    def score_removal(kept_count: int, position: int) -> tuple[float, int, int]:
        """Return the error in seconds of keeping `kept_count` anchors, that count, and the frame that follows them."""
        before = anchors[kept_count - 1]
        following = indices[position : position + _MAX_LOOKAHEAD_FRAMES]
        after = next((index for index in following if seconds[index] > seconds[before]), before)
        gap, expected = seconds[after] - seconds[before], (after - before) * interval
        is_too_short = after == before or (gap < expected / 2 and expected - gap > _MAX_JITTER_SECONDS)
        is_too_long = gap > 2 * expected and after - before > _MAX_ISOLATED_OUTLIERS
        return np.inf if is_too_short or is_too_long else abs(gap - expected), kept_count, after

    anchors, segment_start = indices[:1], 0
    for position, index in enumerate(indices[1:], 1):
        if seconds[index] <= seconds[anchors[-1]]:
            one_sided = {len(anchors), bisect_left(anchors, seconds[index], segment_start, key=seconds.__getitem__)}
            two_sided = [{len(anchors) - count} for count in range(1, _MAX_ISOLATED_OUTLIERS)]  # the fewest first
            for counts in (one_sided, *two_sided):
                scores = (score_removal(count, position) for count in counts if count > segment_start)
                error, kept_count, next_index = min(scores, default=(np.inf, 0, 0))
                if error < np.inf:
                    del anchors[kept_count:]
                    break
            else:
                segment_start, next_index = len(anchors), index
            if next_index != index:
                continue
        anchors.append(index)
    return anchors


def is_held_duration(seconds: float, timestamps: np.ndarray, index: int) -> bool:
    """Return whether `seconds` on display is a pause, given the frame rate around `timestamps[index]`."""
    if seconds <= _HELD_FRAME_SECONDS[0]:
        return False
    neighbors = timestamps[max(0, index - LOCAL_INTERVAL_FRAMES) : index + LOCAL_INTERVAL_FRAMES]
    threshold = min(2 * estimate_frame_interval(np.diff(neighbors), np.inf), _HELD_FRAME_SECONDS[1])
    return seconds > threshold + TIMESTAMP_TOLERANCE_SECONDS


def find_interval_frames(timestamps: np.ndarray, end_seconds: float, start: float, end: float) -> tuple[int, int]:
    """Return the indices [first, stop) of the frames of the interval [`start`, `end`), in seconds.

    They are the frames that begin in it, preceded by the one on display at `start` if that is held or is the only one.
    The last of `timestamps` [N] is displayed until `end_seconds`.
    """
    first, stop = (bisect_left(timestamps, seconds - TIMESTAMP_TOLERANCE_SECONDS) for seconds in (start, end))
    displayed_seconds = (timestamps[first] if first < len(timestamps) else end_seconds) - start
    if first > 0 and start < end and displayed_seconds > TIMESTAMP_TOLERANCE_SECONDS:
        first -= first == stop or is_held_duration(displayed_seconds, timestamps, first)
    return int(first), stop


def is_hold_ambiguous(timestamps: np.ndarray, start: float) -> bool:
    """Return whether frames after `timestamps` may change which frames around `start`, in seconds, count as held."""
    index = bisect_left(timestamps, start - TIMESTAMP_TOLERANCE_SECONDS)
    if index + LOCAL_INTERVAL_FRAMES <= len(timestamps):
        return False
    if np.diff(timestamps[max(0, index - 1) : index + 2]).max(initial=0) <= _HELD_FRAME_SECONDS[0]:
        return False
    intervals = np.diff(timestamps[max(0, index - LOCAL_INTERVAL_FRAMES) :])
    return bool(len(intervals) < 2 or intervals.max() > 2 * intervals.min())
