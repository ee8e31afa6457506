"""Makes tensors with a device `Allocation` behave as CUDA tensors: their device, their copies and their operators."""

import threading
from functools import cache, partial, wraps

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.devices.simulator import device
from tests.devices.simulator.device import GPU, Allocation, get_allocation, get_kind, thread_state
from tests.devices.simulator.graphs import list_new_outputs, list_tensors, submit_launch

aten, TensorBase = torch.ops.aten, torch._C.TensorBase

_FACTORIES = "empty empty_strided zeros ones full arange linspace eye rand randn randint randperm".split()  # noqa: SIM905
_LIKE_FACTORIES = [f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn")]
_NEW_METHODS = [f"new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")]
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FUSED_OPTIMIZERS = {aten._fused_sgd_, aten._fused_adam_, aten._fused_adamw_}
_METADATA_ONLY = {aten._unsafe_view, aten.is_same_size, aten.sym_size, aten.sym_stride}
# The CPU's 16-bit kernels for these are slow, and wrong for some shapes.
_PRODUCTS = {aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm}
_PROMOTED_TO_FLOAT32 = {aten.avg_pool3d, aten.avg_pool3d_backward}


def is_on_device(tensor):
    kind = get_kind(tensor)
    return kind == "device" or (kind == "undecided" and torch._C._current_graph_task_id() != -1)


def _list_written(operator, arguments, options):
    values = dict(zip((argument.name for argument in operator._schema.arguments), arguments, strict=False)) | options
    return list_tensors([values.get(name) for name in _list_written_names(operator)])


@cache
def _list_written_names(operator):
    return [x.name for x in operator._schema.arguments if x.alias_info and x.alias_info.is_write]


@cache
def _is_composite(operator):
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def _list_allocations(tensors):
    return [allocation for tensor in tensors if (allocation := get_allocation(tensor))]


def _launch_operator(operator, arguments, options):
    inputs = list_tensors((arguments, options))
    written = _list_written(operator, arguments, options)
    thread_state.stream.enqueue_access(_list_allocations(inputs), _list_allocations(written))
    if operator.overloadpacket in _PRODUCTS | _PROMOTED_TO_FLOAT32 and inputs[0].dtype.itemsize == 2 and not written:
        if len(dtypes := {x.dtype for x in inputs}) > 1:
            raise RuntimeError(f"{operator} expected tensors of one dtype, not {dtypes}")
        result = operator(*tree_map_only(Tensor, Tensor.float, arguments), **options)
        return tree_map_only(Tensor, lambda x: TensorBase.to(x, inputs[0].dtype), result)
    return operator(*arguments, **options)


def _copy_between_memories(destination, source, non_blocking=False):
    """Only copies from or to pinned memory can be captured, and only those to pinned memory return early."""
    is_pageable = "host" in (get_kind(destination), get_kind(source))
    if is_pageable or not non_blocking:
        device.reject_in_capture("a copy between the host and the device")
    submit_launch(partial(_launch_operator, aten.copy_.default), (destination, source), {})
    if not non_blocking or get_kind(destination) == "host":
        thread_state.stream.synchronize()
    return destination


def _check_operands(operator, arguments, inputs):
    """Raise for host operands. Return whether the operator makes the host wait for the device."""
    indices = list_tensors(arguments[1]) if operator.overloadpacket in _INDEXING else []
    on_host = [x for x in inputs if get_kind(x) in ("host", "pinned")]
    if any(x.dim() and not any(x is index for index in indices) for x in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {operator}")
    if operator.overloadpacket in _FUSED_OPTIMIZERS:
        for tensors in zip(*filter(None, arguments[:4]), strict=True):
            if len({tuple(s for s, size in zip(x.stride(), x.shape, strict=True) if size > 1) for x in tensors}) > 1:
                raise RuntimeError("params, grads and optimizer state must have the same strides")
    if indices:
        return any(index.dtype == torch.bool or get_kind(index) != "device" for index in indices)
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


class _DeviceMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would import the compiler

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if set(types) - {Tensor, torch.nn.Parameter}:
            return NotImplemented
        if operator.namespace == "fastvar" or _is_composite(operator):
            key = "CompositeExplicitAutograd" if operator.namespace == "fastvar" else "CompositeImplicitAutograd"
            with self:
                return operator._op_dk(getattr(torch._C.DispatchKey, key), *arguments, **options)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if is_view or operator.namespace != "aten" or operator.overloadpacket in _METADATA_ONLY:
            return operator(*arguments, **options)
        inputs = list_tensors((arguments, options))
        kinds = {get_kind(tensor) for tensor in inputs}
        if operator is aten.copy_.default and "device" in kinds and kinds & {"host", "pinned"}:
            return _copy_between_memories(*arguments, **options)
        kind = thread_state.requested_kind
        if kind is None:
            kind = "device" if "device" in kinds else "undecided" if kinds <= {"undecided"} else "host"
        if kind == "undecided" and thread_state.stream.is_capturing():
            kind = "device"
        if kind != "device":
            written = _list_allocations(_list_written(operator, arguments, options))
            for allocation in _list_allocations(inputs):
                if allocation.kind == "pinned":
                    allocation.check_order(device.host_clock, allocation in written, "the host")
            result = operator(*arguments, **options)
        else:
            for tensor in inputs:
                if get_kind(tensor) == "undecided":
                    Allocation(tensor.untyped_storage(), "device")
            must_wait = not thread_state.requested_kind and _check_operands(operator, arguments, inputs)
            if must_wait:
                device.reject_in_capture(str(operator))
            result = submit_launch(partial(_launch_operator, operator), arguments, options)
        if kind != "host":
            outputs = [Allocation(x.untyped_storage(), kind) for _, x in list_new_outputs(result, inputs)]
            if kind == "device":
                thread_state.stream.enqueue_access((), outputs)
                if must_wait:
                    thread_state.stream.synchronize()
        return result


def _is_gpu(target):
    return isinstance(target, int) or torch.device(target).type == "cuda"


def _wrap_factory(factory, inherits_device):
    @wraps(factory)
    def create_tensor(*arguments, device=None, pin_memory=False, **options):
        if device is None and inherits_device:
            return factory(*arguments, **options)
        if device is not None and torch.device(device).type == "meta":
            return factory(*arguments, device=device, **options)
        kind = "device" if device is not None and _is_gpu(device) else "pinned" if pin_memory else "host"
        if (generator := options.get("generator")) and (kind == "device") != isinstance(generator, _DeviceGenerator):
            raise RuntimeError(f"the generator's device is not {device}")
        previous, thread_state.requested_kind = thread_state.requested_kind, kind
        try:
            return factory(*arguments, **options)
        finally:
            thread_state.requested_kind = previous

    return create_tensor


def _wrap_constructor(constructor):
    @wraps(constructor)
    def create_tensor(*arguments, device=None, requires_grad=False, **options):
        if device is None and isinstance(arguments[0], Tensor):
            device = arguments[0].device
        tensor = constructor(*arguments, **options)
        if get_kind(tensor) != "host" and not any(tensor is argument for argument in arguments):
            del tensor.untyped_storage().allocation
        tensor = tensor if device is None else tensor.to(device)
        return tensor.requires_grad_() if requires_grad else tensor

    return create_tensor


class _DeviceGenerator(torch.Generator):
    pass


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, target, non_blocking, options):
        context.target, context.dtype = tensor.device, tensor.dtype
        return torch.empty_like(tensor, device=target, **options).copy_(tensor, non_blocking)

    @staticmethod
    def backward(context, gradient):
        return gradient.to(context.target, context.dtype), None, None, None


def _convert_tensor(tensor, *arguments, copy=False, **options):
    target, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*arguments, **options)
    if arguments and isinstance(arguments[0], Tensor):
        target = arguments[0].device
    formats = {"dtype": dtype or tensor.dtype, "memory_format": memory_format or torch.preserve_format}
    if target is not None and target.type == "meta":
        return TensorBase.to(tensor, target, copy=copy, **formats)
    if target is None or _is_gpu(target) == is_on_device(tensor):
        return TensorBase.to(tensor, copy=copy, **formats)
    return _Transfer.apply(tensor, target, non_blocking, formats | {"pin_memory": non_blocking and not _is_gpu(target)})


def _convert_to_numpy(tensor, *, force=False):
    if is_on_device(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    if get_kind(tensor) == "pinned":
        get_allocation(tensor).check_order(device.host_clock, False, "the host")
    return TensorBase.numpy(tensor.cpu(), force=force)


def _copy_deeply(tensor, memo, copy_on_host=Tensor.__deepcopy__):
    if not is_on_device(tensor):
        return copy_on_host(tensor, memo)
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


def _group_by_device(tensor_lists, with_indices, group=torch._C._group_tensors_by_device_and_dtype):
    groups = group(tensor_lists, with_indices).items()
    return {(lists[0][0].device, dtype): (lists, indices) for (_, dtype), (lists, indices) in groups}


def _run_thread(thread, run=threading.Thread._bootstrap_inner):
    torch._C._push_on_torch_dispatch_stack(_DeviceMode())
    try:
        run(thread)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class _GeneratorType(type):
    def __call__(cls, device="cpu", create=torch.Generator):
        return _DeviceGenerator() if _is_gpu(device) else create()

    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


def install_patches():
    for name in _FACTORIES + _LIKE_FACTORIES:
        setattr(torch, name, _wrap_factory(getattr(torch, name), name in _LIKE_FACTORIES))
    for name in _NEW_METHODS:
        setattr(Tensor, name, _wrap_factory(getattr(Tensor, name), inherits_device=True))
    torch.tensor, torch.as_tensor = _wrap_constructor(torch.tensor), _wrap_constructor(torch.as_tensor)
    torch.Generator = _GeneratorType("Generator", (), {})
    members = {
        "device": property(lambda x: GPU if is_on_device(x) else TensorBase.device.__get__(x)),
        "is_cuda": property(is_on_device),
        "is_cpu": property(lambda x: TensorBase.is_cpu.__get__(x) and not is_on_device(x)),
        "get_device": lambda x: 0 if is_on_device(x) else -1,
        "to": _convert_tensor,
        "cpu": lambda x: x.to("cpu"),
        "cuda": lambda x, *_: x.to(GPU),
        "new_tensor": lambda x, data, dtype=None: torch.tensor(data, dtype=dtype or x.dtype, device=x.device),
        "numpy": _convert_to_numpy,
        "tolist": lambda x: TensorBase.tolist(x.detach().cpu()),
        "pin_memory": lambda x: torch.empty_like(x, device="cpu", pin_memory=True).copy_(x),
        "is_pinned": lambda x: get_kind(x) == "pinned",
        "record_stream": lambda x, stream: get_allocation(x).recorded_streams.add(stream),
        "__deepcopy__": _copy_deeply,
    }
    for name, member in members.items():
        setattr(Tensor, name, member)
    torch._C._group_tensors_by_device_and_dtype = _group_by_device
    # Hides this mode, so that fastvar calls its operators directly, as in an eager run.
    torch._C._len_torch_dispatch_stack = lambda count=torch._C._len_torch_dispatch_stack: max(0, count() - 1)
    threading.Thread._bootstrap_inner = _run_thread
    torch._C._push_on_torch_dispatch_stack(_DeviceMode())
