"""Times implementations side by side, and measures their memory and the machine's peak rates."""

import math
import statistics
import time
from functools import cache

import torch

from fastvar.devices.selection import select_dtype
from fastvar.ops.core import extension

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = select_dtype(DEVICE, amp=True)  # the fastest on DEVICE: bf16 would be emulated on a T4 and on many CPUs
MAX_RECALIBRATION_SECONDS = 3 if ON_GPU else 0.5


def measure_seconds_per_call(function, call_count=1, clock=time.perf_counter):
    synchronize()
    start = clock()
    for _ in range(call_count):
        function()
    synchronize()
    return (clock() - start) / call_count


def synchronize():
    if ON_GPU:
        torch.cuda.synchronize()


def sample_interleaved(
    functions, rounds, clock=time.perf_counter, sample_seconds=0.05, max_seconds=math.inf, is_warm=False
):
    """Return each round's seconds per call of each of `functions`, by name.

    Args:
        functions: Functions without arguments, by name. Every round runs all, so a change in load affects them equally.
        rounds: The maximum number of rounds.
        clock: `time.perf_counter`, or `time.process_time` for CPU time.
        sample_seconds: A round repeats a faster function for about this long.
        max_seconds: No further round starts once the rounds have taken this much wall time.
        is_warm: Every function has been called before. On the CPU, this skips the warm-up and the repetition.
    """
    call_counts = dict.fromkeys(functions, 1)
    if ON_GPU or not is_warm:
        for name, function in functions.items():
            seconds = measure_seconds_per_call(function)
            if seconds < MAX_RECALIBRATION_SECONDS:  # the first call may have included one-time setup
                seconds = measure_seconds_per_call(function)
            call_counts[name] = max(1, min(200, int(sample_seconds / seconds)))
    samples, deadline = {name: [] for name in functions}, time.perf_counter() + max_seconds
    for _ in range(rounds):
        for name, function in functions.items():
            samples[name].append(measure_seconds_per_call(function, call_counts[name], clock))
        if time.perf_counter() > deadline:
            break
    return samples


def time_interleaved(functions, rounds, **options):
    """Return the median of `sample_interleaved(functions, rounds, **options)` for each name."""
    samples = sample_interleaved(functions, rounds, **options)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


@cache
def _get_capture_stream():
    return torch.cuda.Stream() if ON_GPU else None


def warm_up_for_capture(function, call_count=1):
    """Call `function` on the capture stream, since autograd nodes of the default stream break a capture."""
    synchronize()
    with torch.cuda.stream(_get_capture_stream()):
        for _ in range(call_count):
            function()
    synchronize()


def wrap_in_cuda_graph(function):
    """Return `function` on the CPU, and on a GPU a function that replays it from a CUDA graph."""
    if not ON_GPU:
        return function
    warm_up_for_capture(function, 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_get_capture_stream()):
        function()
    return lambda: (function, graph.replay())  # holds the function, and so the tensors that the graph reads


def enable_cudnn_benchmark():
    """Return a context in which cuDNN chooses its algorithms by timing them.

    PyTorch caches the first choice for each shape however it was made, so all of a benchmark must run inside.
    """
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True)


def format_dtype(dtype):
    return str(dtype).removeprefix("torch.")


def measure_peak_bytes(function):
    """Return the peak bytes that one call of `function` allocates, for tensors and for the CPU kernels' workspace."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    extension.load_library().free_workspace()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    allocated_bytes = max_bytes = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        allocated_bytes += event.nbytes()
        max_bytes = max(max_bytes, allocated_bytes)
    return max_bytes + extension.load_library().free_workspace()


@cache
def measure_copy_bandwidth():
    """Return the bytes read plus written per second, for a copy far larger than any cache."""
    source = torch.rand(2**28 if ON_GPU else 2**26, device=DEVICE)
    destination = torch.empty_like(source)
    return 2 * source.nbytes / time_interleaved({"copy": lambda: destination.copy_(source)}, 5)["copy"]


@cache
def measure_matmul_flops(dtype):
    """Return the floating-point operations per second of a large matrix product in `dtype`."""
    side = 8192 if ON_GPU else 2048
    a, b = torch.randn(2, side, side, device=DEVICE, dtype=dtype)
    return 2 * side**3 / time_interleaved({"product": lambda: a @ b}, 5)["product"]
