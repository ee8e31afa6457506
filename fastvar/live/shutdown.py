"""Detects that a command should stop: a signal, or no reader on its standard output."""

import io
import select
import signal
import sys
from contextlib import suppress
from typing import Any, Self


class StopRequest:
    """While it is entered, the first SIGINT or SIGTERM only sets `signal_number`. A second one acts as usual."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous_handlers: dict[int, Any] = {}
        self._poller = select.poll()
        with suppress(io.UnsupportedOperation):
            self._poller.register(sys.stdout.fileno(), 0)  # errors and hang-ups are always reported

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_handlers()

    def is_set(self) -> bool:
        """Return whether a signal has arrived. A closed standard output counts as SIGPIPE, also without a write."""
        if not self.signal_number and self._poller.poll(0):
            self.signal_number = signal.SIGPIPE
        return bool(self.signal_number)

    def _handle_signal(self, number: int, _frame: object) -> None:
        self.signal_number = number
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
