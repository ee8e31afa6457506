"""Reads one live source on its own thread, and queues its windows for the model."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from fastvar.inference.sliding_window import StreamWindow
from fastvar.inference.window_scoring import WINDOWS_PER_BATCH
from fastvar.live.address import Address
from fastvar.live.connection import SilenceError, open_connection
from fastvar.live.frames import ConnectionDecoder
from fastvar.structures.timeline import TimelineSettings
from fastvar.utils.console import print_notice
from fastvar.utils.errors import VideoError

RETRY_SECONDS = (0.5, 8.0)  # the first and the longest delay before a new connection
MAX_WAIT_SECONDS = 1.0  # after which a real-time window yields to a newer one


class _Entry(NamedTuple):
    window: StreamWindow | None  # None ends a connection
    queued_time: float


class SourceReader:
    """Queues the windows of `address`, and reconnects if it is real-time. All readers share `condition`.

    Attributes:
        error: Why the latest connection failed, or None.
        crash: An unexpected exception that ended the thread.
        skipped_count: The windows that were dropped because the model was busy.
    """

    def __init__(self, address: Address, settings: TimelineSettings, condition: threading.Condition) -> None:
        self.address, self._settings, self._condition = address, settings, condition
        self.error: VideoError | None = None
        self.crash: Exception | None = None
        self.skipped_count = self._earlier_corrupt_count = 0
        self.is_real_time = not address.is_local_data
        self._entries: deque[_Entry] = deque()
        self._decoder: ConnectionDecoder | None = None
        self._start_time: float | None = None  # of the first frame of the first connection
        self._offset_seconds: float | None = None  # of the current connection's first frame
        self._end_seconds = 0.0  # of the latest window
        self._is_done, self._stop_event = False, threading.Event()
        self.thread = threading.Thread(target=self._run_thread, name="fastvar-live-source", daemon=True)

    @property
    def has_frames(self) -> bool:
        """Whether any frame has been decoded."""
        decoder = self._decoder
        return self._start_time is not None or bool(decoder and decoder.start_time is not None)

    @property
    def is_waiting(self) -> bool:
        """Whether this is a UDP receiver whose only error is that nothing is being sent."""
        return self.address.kind == "udp" and isinstance(self.error, SilenceError)

    @property
    def corrupt_count(self) -> int:
        """The number of frames that did not decode."""
        decoder = self._decoder
        return self._earlier_corrupt_count + (decoder.corrupt_count if decoder else 0)

    @property
    def is_finished(self) -> bool:
        """Whether the source has ended, and all its windows have been taken."""
        return self._is_done and not self._entries

    def take_windows(self) -> list[StreamWindow | None]:
        """Return the next windows to score, where None ends a connection. The caller holds the condition."""
        entries = self._entries
        if not self.is_real_time:
            return [entries.popleft().window for _ in range(len(entries))]
        deadline = time.monotonic() - MAX_WAIT_SECONDS
        while len(entries) > 1 and entries[0].window and entries[1].window and entries[0].queued_time < deadline:
            entries.popleft()
            self.skipped_count += 1
        return [entries.popleft().window] if entries else []

    def request_stop(self) -> None:
        """Make the thread return after its current read."""
        self._stop_event.set()
        with self._condition:
            self._condition.notify_all()

    def _run_thread(self) -> None:
        try:
            delay_seconds = RETRY_SECONDS[0]
            while not self._stop_event.is_set():
                had_frames = self._read_connection()
                if not self.is_real_time:
                    break
                delay_seconds = RETRY_SECONDS[0] if had_frames else min(2 * delay_seconds, RETRY_SECONDS[1])
                self._stop_event.wait(delay_seconds)
        except Exception as error:  # the main thread raises it
            self.crash = error
        with self._condition:
            self._is_done = True
            self._condition.notify_all()

    def _read_connection(self) -> bool:
        """Queue all windows of one connection, and return whether it had frames."""
        error = None
        try:
            with open_connection(self.address) as connection:
                self.is_real_time, self._decoder = (
                    connection.is_real_time,
                    ConnectionDecoder(connection, self._settings),
                )
                self._queue_windows(self._decoder.iter_windows(self._stop_event.is_set))
        except VideoError as connection_error:
            error = connection_error
        had_frames = False
        if self._decoder:
            self._queue_windows(self._decoder.flush_windows())
            had_frames = self._offset_seconds is not None
            self._earlier_corrupt_count, self._decoder, self._offset_seconds = self.corrupt_count, None, None
        if had_frames:
            self._queue_entry(None)
        if error is None and (self.is_real_time or not had_frames):
            error = VideoError(self.address.name, "the stream ended" if had_frames else "has no frame that decodes")
        self.error = None if self._stop_event.is_set() else error
        return had_frames

    def _queue_windows(self, windows: Iterable[StreamWindow]) -> None:
        for window, video in windows:
            if self._offset_seconds is None:
                self._offset_seconds = self._compute_offset_seconds()
                self.error = None
            start, self._end_seconds = self._offset_seconds + window.start, self._offset_seconds + window.end
            self._queue_entry(StreamWindow(window._replace(start=start, end=self._end_seconds), video))

    def _compute_offset_seconds(self) -> float:
        """A source's clock restarts with each connection, so this machine's clock measures the gap."""
        assert self._decoder and self._decoder.start_time is not None
        if self._start_time is None:
            self._start_time = self._decoder.start_time
        else:
            print_notice(f"{self.address.name}: reconnected")
        return max(self._decoder.start_time - self._start_time, self._end_seconds)

    def _queue_entry(self, window: StreamWindow | None) -> None:
        with self._condition:
            if not self.is_real_time:
                self._condition.wait_for(lambda: len(self._entries) < WINDOWS_PER_BATCH or self._stop_event.is_set())
            indices = [index for index, entry in enumerate(self._entries) if entry.window]
            if window and len(indices) >= WINDOWS_PER_BATCH:
                del self._entries[indices[0]]
                self.skipped_count += not self._stop_event.is_set()
            self._entries.append(_Entry(window, time.monotonic()))
            self._condition.notify_all()
