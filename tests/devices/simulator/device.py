"""Streams, events and memory, with the happens-before checks between them."""

import atexit
import json
import os
import threading
import time
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.devices.simulator.settings import read_settings

GPU = torch.device("cuda", 0)
settings = read_settings()
counts = Counter()
lock = threading.RLock()
host_clock = {}  # by stream, the number of its operations that the host has seen complete
allocations = weakref.WeakValueDictionary()  # by address
captures = {}  # by stream, the graph that it is capturing
allocated_bytes = 0
driver_pid, has_context = None, False


class ViolationError(BaseException):
    """Undefined behavior on a GPU. It is not an Exception, so that no fallback hides it."""


def write_log(**row):
    with Path(settings.log_path).open("a") as file:
        file.write(json.dumps(row) + "\n")


def report_violation(message):
    write_log(violation=message + "\n" + "".join(traceback.format_stack(limit=16)))
    return ViolationError(message)


atexit.register(lambda: write_log(counts=counts))


def initialize_driver():
    global driver_pid
    driver_pid = driver_pid or os.getpid()


def open_context():
    global has_context
    initialize_driver()
    if settings.is_busy:
        raise torch.AcceleratorError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nSearch for it")
    if driver_pid != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    has_context = True


def merge_clock(clock, other):
    with lock:
        clock.update({stream: tick for stream, tick in list(other.items()) if tick > clock.get(stream, 0)})


def reject_in_capture(action, is_device_wide=False):
    """Invalidate this thread's capture, or any thread's if the action involves the whole device, and raise."""
    for graph in list(captures.values()):
        if is_device_wide or graph.thread == threading.get_ident():
            graph.is_invalid = True
            raise torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing ({action})")


class Stream:
    """Like PyTorch's streams, none waits for the default stream implicitly."""

    by_handle = {}  # noqa: RUF012
    device = GPU

    def __init__(self, device=None, priority=0):
        if self.by_handle:
            open_context()
        with lock:
            self.clock, self.cuda_stream = {}, len(self.by_handle)
            self.by_handle[self.cuda_stream] = self

    def __repr__(self):
        return f"stream {self.cuda_stream}"

    def is_capturing(self):
        return self in captures

    def wait_event(self, event):
        merge_clock(self.clock, event.clock)

    def wait_stream(self, stream):
        merge_clock(self.clock, stream.clock)

    def synchronize(self):
        reject_in_capture("stream synchronization")
        merge_clock(host_clock, self.clock)

    def enqueue_access(self, read, written):
        """Check and record one operation on these allocations."""
        if self.is_capturing():
            return
        with lock:
            merge_clock(self.clock, host_clock)
            self.clock[self] = self.clock.get(self, 0) + 1
            for allocation in (*read, *written):
                allocation.check_order(self.clock, allocation in written, self)
                allocation.accesses[self] = self.clock[self]
            for allocation in written:
                allocation.last_write = {self: self.clock[self]}


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock, self.seconds, self.enable_timing = {}, None, enable_timing

    def record(self, stream=None):
        stream = stream or thread_state.stream
        stream.enqueue_access((), ())
        with lock:
            self.clock, self.seconds, self.stream = dict(stream.clock), time.perf_counter(), stream

    def synchronize(self):
        reject_in_capture("event synchronization")
        merge_clock(host_clock, self.clock)

    def elapsed_time(self, end):
        if not (self.enable_timing and end.enable_timing) or host_clock.get(end.stream, 0) < end.clock[end.stream]:
            raise RuntimeError("Both events must have timing enabled and be completed")
        return 1000 * (end.seconds - self.seconds)


DEFAULT_STREAM = Stream()


class _ThreadState(threading.local):
    stream = DEFAULT_STREAM
    requested_kind = None  # the kind of memory that the factory function in progress was asked for


thread_state = _ThreadState()


def synchronize_device(device=None):
    open_context()
    reject_in_capture("device synchronization", is_device_wide=True)
    for stream in list(Stream.by_handle.values()):
        stream.synchronize()


class Allocation:
    """The state of one storage, which owns it. Storages without one are pageable host memory.

    `kind` is "device", "pinned", or "undecided" where ATen allocated it for the real device of some operand.
    """

    def __init__(self, storage, kind):
        global allocated_bytes
        self.kind, self.address, self.byte_count = kind, storage.data_ptr(), 0
        self.stream, self.recorded_streams = thread_state.stream, set()
        self.accesses, self.last_write = {}, {}  # ticks by stream
        self.extent = storage.nbytes()
        with lock:
            if kind != "undecided":
                open_context()
                allocations[self.address] = self
            if kind == "device":
                if allocated_bytes + self.extent > settings.memory_bytes:
                    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {self.extent} bytes")
                self.byte_count = self.extent
                allocated_bytes += self.extent
        storage.allocation = self

    def check_order(self, clock, is_write, accessor):
        for stream, tick in list((self.accesses if is_write else self.last_write).items()):
            if clock.get(stream, 0) < tick:
                action = "writes" if is_write else "reads"
                raise report_violation(f"{accessor} {action} {self.kind} memory without waiting for {stream}")

    def __del__(self):
        global allocated_bytes
        with lock:
            allocated_bytes -= self.byte_count
        for stream, tick in self.accesses.items():
            is_complete = max(host_clock.get(stream, 0), self.stream.clock.get(stream, 0)) >= tick
            if self.kind == "device" and not is_complete and stream not in self.recorded_streams:
                report_violation(f"memory of {self.stream} is freed while {stream} uses it, without record_stream")


def get_allocation(tensor):
    try:
        return getattr(tensor.untyped_storage(), "allocation", None)
    except (NotImplementedError, RuntimeError):  # it has no storage
        return None


def get_kind(tensor):
    allocation = get_allocation(tensor)
    return allocation.kind if allocation else "host"


def find_allocation(address):
    """Return the device or pinned allocation that contains `address`."""
    with lock:
        for allocation in list(allocations.values()):
            if allocation.address <= address < allocation.address + allocation.extent:
                return allocation
    raise report_violation("a kernel accesses an address that is freed, or is in pageable host memory")


@contextmanager
def bypass_simulator():
    """Operators inside run as plain CPU code, without autograd, autocast or version counting."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


def view_bytes(storage):
    return torch.ByteTensor().set_(storage)
