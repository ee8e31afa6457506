"""Converts a module to an ONNX model with one of PyTorch's two exporters."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

OPSET = 18


class GraphInput(NamedTuple):
    """An input's `example`, and the names of its `dynamic_axes` by axis index."""

    example: Tensor
    dynamic_axes: dict[int, str]


class ConstantSizes(TorchFunctionMode):
    """In this context `trace_eagerly` records tensor sizes as constants, and Python does the arithmetic on them."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Size):
            return tuple(map(int, result))
        return int(result) if function is Tensor.size else result


def _convert_floor_divide(graph: Any, dividend: Any, divisor: Any) -> Any:
    """The exporter's own conversion rounds toward zero."""
    dividend_double, divisor_double = (graph.op("Cast", x, to_i=onnx.TensorProto.DOUBLE) for x in (dividend, divisor))
    return graph.op("CastLike", graph.op("Floor", graph.op("Div", dividend_double, divisor_double)), dividend)


def trace_eagerly(
    module: nn.Module, inputs: Mapping[str, GraphInput], output_names: Sequence[str], **options: Any
) -> onnx.ModelProto:
    """Record one call of `module` with TorchScript's exporter, which also takes `options`.

    It needs a fraction of the time of `trace_symbolically`, but a size that `module` converts to a Python number
    becomes a constant. It raises `RuntimeError` for an operator that it lacks.
    """
    torch.onnx.register_custom_op_symbolic("aten::contiguous", lambda graph, tensor, memory_format: tensor, OPSET)
    torch.onnx.register_custom_op_symbolic("aten::floor_divide", _convert_floor_divide, OPSET)
    torch._C._jit_set_onnx_log_enabled(False)  # or a failure prints the whole graph to standard output
    buffer: Any = io.BytesIO()
    with _suppress_exporter_warnings(), torch.no_grad():
        torch.onnx.export(
            module,
            tuple(graph_input.example for graph_input in inputs.values()),
            buffer,
            input_names=list(inputs),
            output_names=output_names,
            dynamic_axes={name: graph_input.dynamic_axes for name, graph_input in inputs.items()},
            opset_version=OPSET,
            dynamo=False,
            do_constant_folding=False,  # it would store float16 weights as float32
            **options,
        )
    return onnx.load_from_string(buffer.getvalue())


def trace_symbolically(
    module: nn.Module, inputs: Mapping[str, GraphInput], output_names: Sequence[str]
) -> onnx.ModelProto:
    """Convert `module`, whose `forward` takes `*inputs`, with `torch.export`. The result holds for every size."""
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            module,
            tuple(graph_input.example for graph_input in inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=(tuple(graph_input.dynamic_axes for graph_input in inputs.values()),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program.model_proto


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """They concern PyTorch's internals, and a user cannot act on them."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
