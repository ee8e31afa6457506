"""A readers-writer lock that excludes background GPU work during a CUDA graph capture.

A capture fails if any thread synchronizes the device meanwhile, as building a DALI pipeline or an NVDEC session may.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_condition = threading.Condition()
_shared_depths: Counter[int] = Counter()  # nesting depth of `use_gpu`, by thread
_exclusive_queue: list[int] = []  # threads inside or waiting for `pause_loaders`; the first one has the lock


@contextmanager
def use_gpu() -> Iterator[None]:
    """Hold the shared side of the lock. It is reentrant; never wait for the consumer or another holder inside it."""
    thread = threading.get_ident()
    with _condition:
        _condition.wait_for(lambda: not _exclusive_queue or _exclusive_queue[0] == thread or thread in _shared_depths)
        _shared_depths[thread] += 1
    try:
        yield
    finally:
        with _condition:
            _shared_depths[thread] -= 1
            if not _shared_depths[thread]:
                del _shared_depths[thread]
                _condition.notify_all()


@contextmanager
def pause_loaders() -> Iterator[None]:
    """Hold the exclusive side of the lock: wait for other threads to leave `use_gpu`, and block new ones."""
    thread = threading.get_ident()
    try:
        with _condition:
            _exclusive_queue.append(thread)
            _condition.wait_for(lambda: _exclusive_queue[0] == thread and _shared_depths.keys() <= {thread})
        yield
    finally:
        with _condition:
            _exclusive_queue.remove(thread)
            _condition.notify_all()
