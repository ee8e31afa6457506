"""Scores the windows of recordings and of streams."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from torch import Tensor

from fastvar.data.multi_stream import PlannedVideo, plan_video, read_planned_videos
from fastvar.data.reader import ClipReader
from fastvar.inference.sliding_window import StreamWindow, Window, WindowStream, create_sliding_windows, plan_windows
from fastvar.structures.timeline import TimelineSettings
from fastvar.utils.errors import VideoError
from fastvar.video.factory import VideoInput, open_source
from fastvar.video.file_source import VideoFileSource
from fastvar.video.forward.buffer import Corrections
from fastvar.video.forward.clock import FrameClock, StreamFormat
from fastvar.video.forward.decoder import PacketTiming
from fastvar.video.index_cache import get_file_cache_key, load_file_index

WINDOWS_PER_BATCH = 4
MAX_FIRST_PASS_BYTES = 512 << 20  # of one window's frames; a second pass holds only the sampled ones
_MAX_TIMESTAMP_ERROR_SECONDS = 1e-7  # from summing the same intervals in another order

ClipScores = tuple[list[float], str | None]  # the class probabilities [K], and the reason for no label


class WindowScores(NamedTuple):
    """The arguments of `EventDetector.add_window`."""

    start: float
    end: float
    probabilities: list[float]
    reason: str | None


class WindowScorer:
    """Scores windows in batches. A window whose clips equal those of its source's previous window reuses its scores.

    Args:
        settings: The windows, and the rules for events.
        readers: One for each stream of the model.
        score_clips: Maps each reader's clips [B · views, N, C, H, W] to B results.
    """

    def __init__(
        self,
        settings: TimelineSettings,
        readers: Sequence[ClipReader],
        score_clips: Callable[[Sequence[Tensor]], list[ClipScores]],
    ) -> None:
        self.settings, self.readers, self._score_clips = settings, readers, score_clips
        self._latest_clips: dict[Hashable, list[Tensor]] = {}
        self._latest_scores: dict[Hashable, ClipScores] = {}

    def score_videos(self, videos: Iterable[PlannedVideo], source_keys: Sequence[Hashable]) -> list[ClipScores]:
        """Score one of the next `videos` for each of `source_keys`, which identify their sources. Raises VideoError."""
        count = len(source_keys)
        stream_clips = [clips.unflatten(0, (count, -1)) for clips in read_planned_videos(self.readers, videos, count)]
        changed_rows, latest_clips = [], dict(self._latest_clips)
        for row, key in enumerate(source_keys):
            clips = [clips[row] for clips in stream_clips]
            if key not in latest_clips or not all(map(torch.equal, clips, latest_clips[key])):
                changed_rows.append(row)
            latest_clips[key] = clips
        if len(changed_rows) < count:  # the channels stay last in memory
            stream_clips = [clips.movedim(3, -1)[changed_rows].movedim(-1, 3) for clips in stream_clips]
        new_scores = iter(self._score_clips([clips.flatten(0, 1) for clips in stream_clips]) if changed_rows else [])
        self._latest_clips, results = latest_clips, []
        for row, key in enumerate(source_keys):
            if row in changed_rows:
                self._latest_scores[key] = next(new_scores)
            results.append(self._latest_scores[key])
        return results

    def score_windows(
        self, windows: Sequence[StreamWindow], source_keys: Sequence[Hashable] | None = None
    ) -> list[WindowScores]:
        """Score `windows` as one batch. Without `source_keys`, all have one source. Raises VideoError."""
        if not windows:
            return []
        videos = (plan_video(self.readers, video) for _, video in windows)
        results = self.score_videos(videos, source_keys or [None] * len(windows))
        return [WindowScores(*window[:2], *scores) for (window, _), scores in zip(windows, results, strict=True)]


def score_video_windows(
    scorer: WindowScorer, video: VideoInput, fps: float | None, directory_fps: float
) -> Iterator[WindowScores]:
    """Yield the scores of the windows of `video`, which is read once if it is an ordinary file. See `open_source`."""
    first_pass = None
    if isinstance(video, str | os.PathLike) and fps is None and (path := Path(video)).is_file():
        first_pass = _FirstPass(scorer, path)
        load_file_index(path, get_file_cache_key(path), first_pass.add_frame)
    source = open_source(video, fps, directory_fps=directory_fps, requires_timing=True)
    if first_pass and isinstance(source, VideoFileSource) and (results := first_pass.collect_scores(source)):
        yield from results
        return
    settings = scorer.settings
    intervals, videos = create_sliding_windows(source, settings.window_seconds, settings.step_seconds, scorer.readers)
    remaining_intervals = iter(intervals)
    while batch := list(islice(remaining_intervals, WINDOWS_PER_BATCH)):
        try:
            batch_scores = scorer.score_videos(videos, [None] * len(batch))
        except VideoError as error:
            raise VideoError(source.path, error.reason) from error
        yield from (WindowScores(start, end, *scores) for (start, end), scores in zip(batch, batch_scores, strict=True))


class _FirstPass:
    """Scores the windows of the file `path` as a stream, while it is being indexed.

    Some corrections depend on the whole file, so the scores are valid only if the finished index agrees with them.
    """

    def __init__(self, scorer: WindowScorer, path: Path) -> None:
        self._scorer, self._path, self._is_abandoned = scorer, path, False
        self._state: tuple[FrameClock, WindowStream] | None = None
        self._pending: list[StreamWindow] = []
        self._timestamps: list[float] = []
        self._windows: list[Window] = []
        self._corrections: set[Corrections] = set()
        self._scores: list[WindowScores] = []

    def add_frame(self, frame: av.VideoFrame, timing: PacketTiming, stream_format: StreamFormat) -> None:
        if self._is_abandoned:
            return
        if self._state is None:
            window_seconds, step_seconds = self._scorer.settings.window_seconds, self._scorer.settings.step_seconds
            self._state = (
                FrameClock(stream_format),
                WindowStream(window_seconds, step_seconds, stream_format, self._path),
            )
        clock, stream = self._state
        self._add_windows(self._iter_windows(stream, clock.add_frame(frame, timing)))
        if self._is_abandoned or len(self._corrections) > 1 or stream.buffer.size_bytes > MAX_FIRST_PASS_BYTES:
            self._is_abandoned, self._state, self._pending = True, None, []

    def collect_scores(self, video: VideoFileSource) -> list[WindowScores] | None:
        """Return the scores, or None if the windows of the indexed `video` would have other clips."""
        if self._state is None:
            return None
        (clock, stream), settings, codec = self._state, self._scorer.settings, video.frame_index.codec_parameters
        self._add_windows(
            chain(self._iter_windows(stream, clock.flush_frames()), stream.flush_windows(video.end_seconds))
        )
        self._score_pending()
        frame_ranges, intervals = plan_windows(video, settings.window_seconds, settings.step_seconds)
        if (
            self._is_abandoned
            or self._corrections != {Corrections(codec.is_planar, codec.is_interlaced, video.metadata.level_range)}
            or not np.array_equal([window[2:] for window in self._windows], frame_ranges)
            or len(self._timestamps) != len(video)
            or np.abs(video.timestamps - self._timestamps).max() > _MAX_TIMESTAMP_ERROR_SECONDS
        ):
            return None
        pairs = zip(intervals.tolist(), self._scores, strict=True)
        return [scores._replace(start=start, end=end) for (start, end), scores in pairs]

    def _iter_windows(self, stream: WindowStream, frames: list[tuple[float, av.VideoFrame]]) -> Iterator[StreamWindow]:
        for timestamp, frame in frames:
            self._timestamps.append(timestamp)
            yield from stream.add_frame(timestamp, frame)

    def _add_windows(self, windows: Iterable[StreamWindow]) -> None:
        for window in windows:
            self._pending.append(window)
            self._windows.append(window.window)
            self._corrections.add(window.video.corrections)
            if len(self._pending) == WINDOWS_PER_BATCH:
                self._score_pending()

    def _score_pending(self) -> None:
        windows, self._pending = self._pending, []
        try:
            self._scores += self._scorer.score_windows(windows)
        except VideoError:  # the indexer would cache it as a defect of the file; the second pass raises it again
            self._is_abandoned = True
