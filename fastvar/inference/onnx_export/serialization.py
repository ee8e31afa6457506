"""Writes an ONNX model whose weights go from their tensors to the file. protobuf would copy them three times."""

from collections.abc import Mapping
from pathlib import Path

import onnx
from torch import Tensor

from fastvar.utils.files import replace_atomically

Chunks = list[bytes | memoryview]


def write_onnx(path: Path, model: onnx.ModelProto, weights: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write `model` to `path` with the CPU tensors `weights` as further initializers. It clears `model.graph`."""
    graph_chunks: Chunks = [model.graph.SerializeToString()]
    model.ClearField("graph")
    for name, weight in weights.items():
        array = weight.detach().contiguous().numpy()
        header = onnx.TensorProto(
            name=name, dims=array.shape, data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        )
        data_chunks = _encode_field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [array.data.cast("B")])
        graph_chunks += _encode_field(
            onnx.GraphProto.INITIALIZER_FIELD_NUMBER, [header.SerializeToString(), *data_chunks]
        )
    trailer = onnx.ModelProto()
    onnx.helper.set_model_props(trailer, dict(metadata))
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(model.SerializeToString())
        file.writelines(_encode_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph_chunks))
        file.write(trailer.SerializeToString())


def _encode_field(field_number: int, chunks: Chunks) -> Chunks:
    """Return `chunks` as a length-delimited protobuf field."""
    return [_encode_varint(field_number << 3 | 2) + _encode_varint(sum(map(len, chunks))), *chunks]


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
