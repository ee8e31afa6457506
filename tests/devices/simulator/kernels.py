"""Runs fastvar's CUDA kernels in the emulator, and its Triton kernels in Triton's interpreter."""

import importlib.util
import threading
from functools import cache, partial

import torch
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor

from fastvar.ops.core import extension
from fastvar.ops.tuning.selection import KernelSelector
from fastvar.ops.tuning.tasks import BASELINE, Result
from tests.devices.simulator import device
from tests.devices.simulator.device import bypass_simulator, get_allocation, get_kind, thread_state, view_bytes
from tests.devices.simulator.graphs import list_tensors, submit_launch

_interpreter_lock = threading.Lock()  # it patches `triton.language` for the duration of a launch

_patched_modules = set()  # in the current launch


@cache
def _load_emulator():
    spec = importlib.util.spec_from_file_location("emulated._C", device.settings.library_path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _launch_kernel(name, run, *arguments):
    """A kernel has written the allocations whose bytes have changed."""
    device.counts[name] += 1
    tensors = list_tensors(arguments)
    if any(get_kind(tensor) == "host" and tensor.numel() for tensor in tensors):
        raise device.report_violation(f"{name} is given pageable host memory")
    with bypass_simulator():
        contents = {get_allocation(x): view_bytes(x.untyped_storage()) for x in tensors if get_allocation(x)}
        snapshots = {allocation: data.clone() for allocation, data in contents.items()}
        result = run(*arguments)
        written = [allocation for allocation, data in contents.items() if not data.equal(snapshots[allocation])]
    thread_state.stream.enqueue_access(contents, written)
    return result


def _call_extension(call_on_cpu, name, target, device_index, stream, arguments):
    if target != "cuda":
        if any(get_kind(tensor) == "device" for tensor in list_tensors(arguments)):
            raise device.report_violation(f"the CPU kernel {name} is given device memory")
        return call_on_cpu(name, target, device_index, stream, arguments)
    assert stream == thread_state.stream.cuda_stream

    def run_kernel(*values):
        if name.startswith("tvl1") and not device.settings.emulates_tvl1:
            return call_on_cpu(name, extension.get_cpu_target(), -1, 0, values)
        return _load_emulator().call(name, "emulated", 0, 0, values)

    return submit_launch(partial(_launch_kernel, name, run_kernel), *arguments)


def _interpret_kernel(run, name, arguments, options):
    if name == "resample_kernel":
        _read_flow_records(*arguments[:2], options["FIELD_COUNT"])
    # The interpreter has no bfloat16 arithmetic.
    widened = tree_map_only(torch.Tensor, lambda x: _widen_storage(x) if x.dtype == torch.bfloat16 else x, arguments)
    with _interpreter_lock:
        _patched_modules.clear()
        run(*widened, **options)
    for original, copy in zip(list_tensors(arguments), list_tensors(widened), strict=True):
        if copy is not original:
            original.copy_(copy)


def _patch_language_once(function, patch_language=interpreter._patch_lang):
    """The interpreter would repeat this slow step for every call of a `triton.jit` function."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        return patch_language(function)


def _widen_storage(tensor):
    elements = view_bytes(tensor.untyped_storage()).view(tensor.dtype).float()
    return elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _read_flow_records(memory, plans, field_count):
    """Plans address records in allocations that are not arguments of the kernel."""
    addresses = {memory.data_ptr() + offset for offset in torch._C.TensorBase.tolist(plans[:, :field_count].flatten())}
    blocks = {device.find_allocation(address) for address in addresses}
    # The host fills other parts of a pinned slab meanwhile.
    thread_state.stream.enqueue_access([block for block in blocks if block.kind == "device"], ())


def _run_tasks_unchecked(selector, tasks):
    milliseconds = {"cuda": 1.0, BASELINE: 2.0}
    results = {task.key: Result(milliseconds=milliseconds.get(task.candidate, 3.0)) for task in tasks}
    selector.store.results = selector.store.results | results


def install_patches():
    def launch_triton(executor, *arguments, run=GridExecutor.__call__, **options):
        name = executor.fn.__name__
        interpret = partial(_interpret_kernel, partial(run, executor), name)
        submit_launch(partial(_launch_kernel, name, interpret), arguments, options)

    interpreter._patch_lang = _patch_language_once
    GridExecutor.__call__ = launch_triton
    GridExecutor._init_args_hst = lambda _, arguments, options: (arguments, options)
    GridExecutor._restore_args_dev = lambda *_: None
    extension.load_library().call = partial(_call_extension, extension.load_library().call)
    extension.precompile_cuda_kernels = lambda *_: None
    if not device.settings.runs_autotuner:
        KernelSelector.start_server = lambda _: None
        KernelSelector._run_on_server = _run_tasks_unchecked
