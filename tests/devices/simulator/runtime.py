"""Replaces `torch.cuda`, NVML and autocast's device type."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from tests.devices.simulator import device, graphs
from tests.devices.simulator.device import Stream, settings, thread_state

NAME = "Simulated GPU"


class _Generator:
    """Device operators draw from the CPU's generator."""

    def __getattr__(self, name):
        return getattr(torch.default_generator, name)

    def clone_state(self):
        return torch.get_rng_state()

    def graphsafe_set_state(self, state):
        torch.set_rng_state(state)


@contextmanager
def use_stream(stream):
    previous, thread_state.stream = thread_state.stream, stream or thread_state.stream
    try:
        yield
    finally:
        thread_state.stream = previous


@contextmanager
def _use_capture(graph, capture_error_mode="global"):
    device.synchronize_device()
    with use_stream(Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


class _DeviceGuard(nullcontext):
    pass


def _get_memory_info(_=None):
    device.open_context()
    return settings.memory_bytes - device.allocated_bytes, settings.memory_bytes


def _check_gradient_streams(run_backward):
    """A leaf's gradient accumulator keeps the stream on which it was created for as long as any graph refers to it."""

    def run_checked(outputs, *arguments, **options):
        pending, visited = [getattr(output, "grad_fn", None) for output in outputs], {None}
        while pending:
            if (node := pending.pop()) not in visited:
                visited.add(node)
                pending += [child for child, _ in node.next_functions]
                if node.metadata.setdefault("stream", thread_state.stream) is not thread_state.stream:
                    device.reject_in_capture("an autograd node from before the capture is still alive")
        return run_backward(outputs, *arguments, **options)

    return run_checked


def _redirect_to_cpu(function):
    return lambda *arguments: function(*("cpu" if argument == "cuda" else argument for argument in arguments))


def install_patches():
    major, minor = divmod(settings.architecture, 10)
    properties = SimpleNamespace(
        name=NAME, major=major, minor=minor, total_memory=settings.memory_bytes, multi_processor_count=2
    )
    torch.version.cuda = torch.version.cuda or "13.0"
    is_available = settings.driver_version[0] >= int(torch.version.cuda.split(".")[0])
    replacements = {
        "Stream": Stream,
        "Event": device.Event,
        "CUDAGraph": graphs.Graph,
        "graph": _use_capture,
        "graph_pool_handle": graphs.create_pool_handle,
        "default_generators": (_Generator(),),
        "get_rng_state": lambda _=None: torch.get_rng_state(),
        "set_rng_state": lambda state, _=None: torch.set_rng_state(state),
        "is_available": lambda: device.initialize_driver() or is_available,
        "is_bf16_supported": lambda **_: True,
        "device_count": lambda: int(is_available),
        "current_device": lambda: 0,
        "set_device": lambda _: device.open_context(),
        "device": _DeviceGuard,
        "device_of": _DeviceGuard,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90"],
        "get_device_properties": lambda _=None: device.initialize_driver() or properties,
        "stream": use_stream,
        "set_stream": lambda stream: setattr(thread_state, "stream", stream),
        "current_stream": lambda _=None: thread_state.stream,
        "default_stream": lambda _=None: device.DEFAULT_STREAM,
        "is_current_stream_capturing": lambda: thread_state.stream.is_capturing(),
        "synchronize": device.synchronize_device,
        "empty_cache": lambda: device.has_context and device.synchronize_device(),  # cudaFree synchronizes
        "mem_get_info": _get_memory_info,
        "memory_allocated": lambda _=None: device.allocated_bytes - graphs.count_pool_bytes(),
        "memory_reserved": lambda _=None: device.allocated_bytes,
    }
    vars(torch.cuda).update(replacements)
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch._C._cuda_getCurrentRawStream = lambda _: thread_state.stream.cuda_stream
    torch._C._cuda_endAllocateToPool = lambda *_: None
    torch.autograd._engine_run_backward = _check_gradient_streams(torch.autograd._engine_run_backward)
    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        setattr(torch, name, _redirect_to_cpu(getattr(torch, name)))

    from fastvar.devices import gpu_support, nvml
    from fastvar.ops.tuning import store

    driver = nvml.Driver(tuple(settings.driver_version), (nvml.Gpu(NAME, settings.architecture),))
    gpu_support.query_driver = lambda: driver
    store._get_driver_version = lambda: "simulated"
