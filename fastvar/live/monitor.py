"""Scores the windows of several live sources with one model, and reports their events and their state."""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastvar.data.multi_stream import plan_video
from fastvar.inference.event_detector import EventDetector
from fastvar.inference.live_detector import LiveEvent, convert_events
from fastvar.inference.sliding_window import StreamWindow
from fastvar.inference.window_scoring import WindowScorer, WindowScores
from fastvar.live.address import Address
from fastvar.live.source_reader import SourceReader
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError, VideoError
from fastvar.video.source import ArraySource

NOTICE_INTERVAL_SECONDS = 60.0  # between a source's reports of skipped windows and corrupt frames
_POLL_SECONDS = 0.2
_JOIN_TIMEOUT_SECONDS = 1.0  # a reader that takes longer is waiting for data, and is left to end with the process


@dataclass(eq=False)
class _Source:
    reader: SourceReader
    detector: EventDetector
    has_failed: bool = False
    reported_reason: str | None = None
    reported_skipped_count: int = 0
    reported_corrupt_count: int = 0
    report_time: float = -math.inf

    @property
    def name(self) -> str:
        return self.reader.address.name


class LiveMonitor:
    """Detects the events of `addresses`. Each is decoded on its own thread, and `scorer` batches their windows."""

    def __init__(self, scorer: WindowScorer, addresses: Sequence[Address]) -> None:
        self._scorer, self._condition = scorer, threading.Condition()
        self._sources = [
            _Source(SourceReader(address, scorer.settings, self._condition), EventDetector(scorer.settings))
            for address in addresses
        ]

    @property
    def has_failures(self) -> bool:
        """Whether a source that is not real-time could not be read or scored to its end."""
        return any(source.has_failed for source in self._sources)

    def iter_events(self, should_stop: Callable[[], bool] = lambda: False) -> Generator[LiveEvent, None, None]:
        """Yield events until all sources end or `should_stop()`, and then the ends of those that are open.

        Raises:
            UserError: Every source failed before its first frame.
        """
        readers = [source.reader for source in self._sources]
        try:
            for reader in readers:
                reader.thread.start()
            if any(reader.is_real_time for reader in readers):
                self._warm_up_model()
            while not should_stop():
                is_finished = all(reader.is_finished for reader in readers)
                self._report_errors()
                if is_finished:
                    break
                yield from self._detect_events(self._take_windows())
                self._report_losses(NOTICE_INTERVAL_SECONDS)
            for source in self._sources:
                yield from convert_events(source.detector.flush_events(), source.name)
            self._report_losses(0)
        finally:
            for reader in readers:
                reader.request_stop()
            deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
            for reader in readers:
                if reader.thread.is_alive():
                    reader.thread.join(max(0.0, deadline - time.monotonic()))

    def _warm_up_model(self) -> None:
        """The first pass packs weights and compiles kernels. It runs while the first window is being received."""
        video = ArraySource(np.zeros((2, 36, 64, 3), np.uint8))
        self._scorer.score_videos([plan_video(self._scorer.readers, video)], [None])

    def _take_windows(self) -> list[tuple[_Source, StreamWindow | None]]:
        with self._condition:
            entries = [(source, window) for source in self._sources for window in source.reader.take_windows()]
            if entries:
                self._condition.notify_all()
            elif not all(source.reader.is_finished for source in self._sources):
                self._condition.wait(_POLL_SECONDS)
            return entries

    def _detect_events(self, entries: list[tuple[_Source, StreamWindow | None]]) -> Iterator[LiveEvent]:
        results = iter(self._score_windows([(source, window) for source, window in entries if window]))
        for source, window in entries:
            if window is None:
                yield from convert_events(source.detector.flush_events(), source.name)
            elif scores := next(results):
                yield from convert_events(source.detector.add_window(*scores), source.name)

    def _score_windows(self, entries: list[tuple[_Source, StreamWindow]]) -> Sequence[WindowScores | None]:
        """A window that cannot be scored yields None, and does not affect the rest of its batch."""
        try:
            return self._scorer.score_windows([window for _, window in entries], [source for source, _ in entries])
        except VideoError as error:
            if len(entries) > 1:
                return [self._score_windows([entry])[0] for entry in entries]
            source, (window, _) = entries[0]
            source.has_failed |= not source.reader.is_real_time
            print_notice(f"{source.name}: skipped the window at {window.start:.2f} s: {error.reason}")
            return [None]

    def _report_errors(self) -> None:
        errors = [source.reader.error for source in self._sources]
        for source in self._sources:
            if source.reader.crash:
                raise source.reader.crash
        # A wrong address should not hang the command, but a UDP receiver has to wait for its sender.
        if all(errors) and not any(source.reader.has_frames or source.reader.is_waiting for source in self._sources):
            raise UserError("; ".join(map(str, errors)))
        for source, error in zip(self._sources, errors, strict=True):
            if error and error.reason != source.reported_reason:
                source.has_failed |= not source.reader.is_real_time
                print_notice(f"{error}; reconnecting" if source.reader.is_real_time else str(error))
            source.reported_reason = error.reason if error else None

    def _report_losses(self, min_interval_seconds: float) -> None:
        for source in self._sources:
            skipped_count = source.reader.skipped_count - source.reported_skipped_count
            corrupt_count = max(0, source.reader.corrupt_count - source.reported_corrupt_count)
            if time.monotonic() - source.report_time < min_interval_seconds or not (skipped_count or corrupt_count):
                continue
            if skipped_count:
                print_notice(
                    f"{source.name}: skipped {skipped_count} window{'s' * (skipped_count > 1)} to keep up with real "
                    f"time; raise --step from {self._scorer.settings.step_seconds:g} s, or use fewer sources"
                )
            if corrupt_count:
                print_notice(f"{source.name}: dropped {corrupt_count} corrupt frame{'s' * (corrupt_count > 1)}")
            source.reported_skipped_count += skipped_count
            source.reported_corrupt_count += corrupt_count
            source.report_time = time.monotonic()
