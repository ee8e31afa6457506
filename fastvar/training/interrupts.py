"""Lets training finish its step and save before Ctrl-C or SIGTERM ends it."""

import signal
import threading
from types import FrameType
from typing import Any


class Interrupted(Exception):
    """Training has saved and stopped after `signal_number`. `status` is the exit status."""

    def __init__(self, signal_number: int) -> None:
        self.status = 128 + signal_number


class SignalHandler:
    """A context in which SIGINT and SIGTERM only set `signal_number`. A second SIGINT raises at once."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> "SignalHandler":
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                signal_number: signal.signal(signal_number, self._record_signal)
                for signal_number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _record_signal(self, signal_number: int, _: FrameType | None) -> None:
        if signal_number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = signal_number
