"""CUDA graphs. A replay repeats the captured launches with their Python values and addresses, and nothing else."""

import itertools
import threading
import weakref

import torch
from torch.utils._pytree import tree_map_only

from tests.devices.simulator import device
from tests.devices.simulator.device import bypass_simulator, captures, get_allocation, thread_state, view_bytes

_graphs = weakref.WeakSet()
_serial_numbers = itertools.count(1)


def create_pool_handle():
    return 0, next(_serial_numbers)


def count_pool_bytes():
    """Return the memory that graphs keep reserved."""
    return sum(storage.nbytes() for graph in list(_graphs) for storage in graph._storages.values())


class _Address:
    """A tensor argument of a captured launch. Like a pointer, it does not keep the memory alive."""

    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self.dtype, self.geometry = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def resolve_tensor(self):
        if (storage := self.storage()) is None:
            raise device.report_violation("a graph replay accesses memory that was freed after the capture")
        return torch.ops.aten.empty.memory_format([0], dtype=self.dtype).set_(storage, *self.geometry)


class Graph:
    """A capture runs its launches to learn their outputs' shapes, and undoes their effects when it ends."""

    def __init__(self):
        self.is_invalid, self.is_captured = False, False
        self._launches, self._storages, self._snapshots = [], {}, {}

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if thread_state.stream is device.DEFAULT_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self.thread, self._serial_number = threading.get_ident(), next(_serial_numbers)
        self._pool, self._random_state = pool or create_pool_handle(), torch.get_rng_state()
        captures[thread_state.stream] = self

    def capture_end(self):
        del captures[thread_state.stream]
        with bypass_simulator():
            for reference, contents in self._snapshots.values():
                if (storage := reference()) is not None:
                    view_bytes(storage).copy_(contents)
            self._poison_memory()
        torch.set_rng_state(self._random_state)
        self._snapshots.clear()
        if self.is_invalid:
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
        self.is_captured = True
        _graphs.add(self)
        device.counts["capture"] += 1

    def pool(self):
        return self._pool

    def capture_launch(self, launch, arguments):
        """Record `launch(*arguments)`, and return its result."""
        with bypass_simulator():
            for tensor in list_tensors(arguments):
                storage = tensor.untyped_storage()
                allocation = get_allocation(tensor)
                if allocation and id(storage) not in self._storages and allocation not in self._snapshots:
                    self._snapshots[allocation] = weakref.ref(storage), view_bytes(storage).clone()
            frozen = tree_map_only(torch.Tensor, lambda x: _Address(x) if get_allocation(x) else x.clone(), arguments)
        result = launch(*arguments)
        outputs = dict(list_new_outputs(result, arguments))
        self._storages |= {id(x.untyped_storage()): x.untyped_storage() for x in outputs.values()}
        self._launches.append((launch, frozen, {index: _Address(x) for index, x in outputs.items()}))
        return result

    def replay(self):
        if not self.is_captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        device.counts["replay"] += 1
        with bypass_simulator():
            for graph in list(_graphs):  # later captures may have been given the memory of this one's temporaries
                if graph._pool == self._pool and graph._serial_number > self._serial_number:
                    graph._poison_memory()
            for launch, frozen, outputs in self._launches:
                results = list_tensors(launch(*tree_map_only(_Address, _Address.resolve_tensor, frozen)))
                for index, address in outputs.items():
                    output = address.resolve_tensor()
                    thread_state.stream.enqueue_access((), list(filter(None, [get_allocation(output)])))
                    output.copy_(results[index])

    def _poison_memory(self):
        for storage in self._storages.values():
            view_bytes(storage).fill_(255)  # NaN in every floating-point type


def list_tensors(values):
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [x for value in values for x in list_tensors(value)] if isinstance(values, list | tuple) else []


def list_new_outputs(result, arguments):
    """Return the index and the value of each tensor in `result` that is no view of an argument."""
    storages = [tensor.untyped_storage() for tensor in list_tensors(arguments)]
    outputs = enumerate(list_tensors(result))
    return [(index, x) for index, x in outputs if not any(x.untyped_storage() is storage for storage in storages)]


def submit_launch(launch, *arguments):
    """Run `launch(*arguments)` on the current stream, or capture it."""
    graph = captures.get(thread_state.stream)
    return graph.capture_launch(launch, arguments) if graph else launch(*arguments)
