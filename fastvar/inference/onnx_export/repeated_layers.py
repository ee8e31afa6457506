"""Exports an encoder's transformer layers without tracing each: one trace of each kind is copied with other weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from fastvar.inference.onnx_export.tracing import GraphInput, trace_eagerly
from fastvar.ops.transformer.layers import FeedForward, Rotary, SelfAttention

_DOMAIN = "fastvar"
_OPERATOR = f"{_DOMAIN}::Layer"
_INPUT_NAMES = ("x", "cos", "sin")
_OUTPUT_NAME = "y"


class _PlaceholderFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, index: int, x: Tensor, *rotary: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def symbolic(graph: Any, index: int, x: Any, *rotary: Any) -> Any:
        return graph.op(_OPERATOR, x, *rotary, index_i=index).setType(x.type())


class _Placeholder(nn.Module):
    """Is traced as one node, whose attribute is the `index` of the layer that it replaces."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, x: Tensor, rotary: Rotary | None = None) -> Tensor:
        inputs = x, *(rotary or ())
        if torch.jit.is_tracing():
            return _PlaceholderFunction.apply(self.index, *inputs)
        return torch.onnx.ops.symbolic(
            _OPERATOR, inputs, {"index": self.index}, dtype=x.dtype, shape=x.shape, version=1
        )


class _FlatArguments(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, *rotary: Tensor) -> Tensor:
        return self.layer(x, rotary) if rotary else self.layer(x)


@contextmanager
def replace_layers(module: nn.Module) -> Iterator[list[nn.Module]]:
    """Replace the transformer layers in `module` by placeholders within the context, and yield those layers."""
    entries = [
        (parent, name, child)
        for parent in module.modules()
        for name, child in parent.named_children()
        if isinstance(child, SelfAttention | FeedForward)
    ]
    for index, (parent, name, _) in enumerate(entries):
        setattr(parent, name, _Placeholder(index))
    try:
        yield [layer for _, _, layer in entries]
    finally:
        for parent, name, layer in entries:
            setattr(parent, name, layer)


def expand_placeholders(model: onnx.ModelProto, layers: Sequence[nn.Module]) -> dict[str, Tensor]:
    """Replace each placeholder in `model` by the nodes of its layer, and return the initializers that those read."""
    templates: dict[str, onnx.GraphProto] = {}
    weights: dict[str, Tensor] = {}
    nodes = []
    for node in model.graph.node:
        if node.domain != _DOMAIN:
            nodes.append(node)
            continue
        layer, prefix = _FlatArguments(layers[node.attribute[0].i]), f"layers.{node.attribute[0].i}."
        if (kind := _describe_layer(layer.layer, len(node.input))) not in templates:
            templates[kind] = _trace_layer(layer, len(node.input))
        layer_weights = dict(layer.named_parameters())
        weights |= {prefix + name: weight for name, weight in layer_weights.items()}
        names = dict(zip(_INPUT_NAMES, node.input, strict=False)) | {name: prefix + name for name in layer_weights}
        names |= {_OUTPUT_NAME: node.output[0], "": ""}
        for template_node in templates[kind].node:
            inputs, outputs = (
                [names.get(name, f"{node.output[0]}/{name}") for name in values]
                for values in (template_node.input, template_node.output)
            )
            nodes.append(
                onnx.NodeProto(
                    op_type=template_node.op_type, input=inputs, output=outputs, attribute=template_node.attribute
                )
            )
    opsets = [opset for opset in model.opset_import if opset.domain != _DOMAIN]
    for repeated_field, values in ((model.graph.node, nodes), (model.opset_import, opsets)):
        del repeated_field[:]
        repeated_field.extend(values)
    return weights


def _describe_layer(layer: nn.Module, input_count: int) -> str:
    """Return a key that is equal for layers that differ only in the values of their weights."""
    settings = {name: value for name, value in vars(layer).items() if not name.startswith("_")}
    return repr((layer, settings, [parameter.dtype for parameter in layer.parameters()], input_count))


def _trace_layer(module: Any, input_count: int) -> onnx.GraphProto:
    """Return the graph of `module`, a `_FlatArguments`, with its parameters as inputs."""
    width, token_count = module.layer.projection.out_features, 3
    inputs = {"x": GraphInput(torch.zeros(2, token_count, width), {0: "batch", 1: "tokens"})}
    for name in _INPUT_NAMES[1:input_count]:
        inputs[name] = GraphInput(torch.zeros(token_count, width // module.layer.head_count), {0: "tokens"})
    return trace_eagerly(module, inputs, [_OUTPUT_NAME], export_params=False, keep_initializers_as_inputs=True).graph
