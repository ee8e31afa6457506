"""Writes the ONNX file of a model: its graph, its weights and its metadata."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn

from fastvar.config.conversion import to_plain
from fastvar.data.samplers import get_clips_shape
from fastvar.inference.onnx_export.classifiers import (
    NOVELTY_OUTPUT_NAME,
    WINDOW_PREFIX,
    ClipClassifier,
    FrameClassifier,
)
from fastvar.inference.onnx_export.repeated_layers import expand_placeholders, replace_layers
from fastvar.inference.onnx_export.serialization import write_onnx
from fastvar.inference.onnx_export.tracing import GraphInput, trace_eagerly, trace_symbolically
from fastvar.inference.timeline_model import create_timeline_model
from fastvar.metrics.scores import NOVELTY_THRESHOLD
from fastvar.ops.dispatch import set_kernels
from fastvar.runs.model_file import StoredModel
from fastvar.streams.stream import Stream
from fastvar.utils.errors import UserError

FORMAT_VERSION = 1  # of the inputs, outputs and metadata
MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit, less a margin for the graph


def export_clip_model(stored_model: StoredModel, output_path: Path, has_novelty: bool = False) -> None:
    """Write a graph that takes a batch of preprocessed clips for each stream. `has_novelty` adds a third output.

    The networks of `stored_model` must be on the CPU, and keep the reference kernels.
    """
    _prepare_classifier(classifier := ClipClassifier(stored_model, has_novelty), has_novelty)
    streams = stored_model.streams
    streams = {"clips": next(iter(streams.values()))} if len(streams) == 1 else streams
    if reserved_names := [name for name in streams if name in classifier.output_names]:
        raise UserError(f"the stream {reserved_names[0]} has the name of an ONNX output; export it alone with --stream")
    # Sizes 0 and 1 would be specialized as constants, and equal sizes as one dimension.
    inputs = {
        name: GraphInput(
            torch.zeros(2 * (index + 3) if index else 2, *_get_input_shape(stream)),
            {0: f"{name}_batch" if index else "batch"},
        )
        for index, (name, stream) in enumerate(streams.items())
    }
    with replace_layers(classifier) as layers:
        model = trace_symbolically(classifier, inputs, classifier.output_names)
    _write_model(output_path, model, layers, _build_metadata(stored_model, streams))


def export_frame_model(
    stored_model: StoredModel, output_path: Path, requires_novelty: bool = False, omitted_names: Sequence[str] = ()
) -> None:
    """Write a graph that takes one video's uint8 RGB `frames` [T,H,W,3] of any size.

    Args:
        stored_model: Has only RGB streams. Its networks must be on the CPU, and keep the reference kernels.
        output_path: The ONNX file.
        requires_novelty: Whether a model without a novelty detector is an error.
        omitted_names: The streams that `predict` uses and `stored_model` lacks, for the metadata.
    """
    _prepare_classifier(classifier := FrameClassifier(stored_model), requires_novelty)
    example = torch.zeros(5, 7, 11, 3, dtype=torch.uint8)
    inputs, model = {"frames": GraphInput(example, {0: "frame_count", 1: "height", 2: "width"})}, None
    with replace_layers(classifier) as layers:
        # The networks' input sizes are fixed, so the eager trace is valid if it has all of their operators.
        with suppress(RuntimeError):
            model = trace_eagerly(classifier, inputs, classifier.output_names)
        model = model or trace_symbolically(classifier, inputs, classifier.output_names)
    metadata = _build_metadata(stored_model, classifier.streams) | {
        "omitted_streams": list(omitted_names),
        "novelty_threshold": NOVELTY_THRESHOLD,
        "timeline": _describe_timeline(stored_model),
    }
    _write_model(output_path, model, layers, metadata)


def _prepare_classifier(classifier: ClipClassifier | FrameClassifier, requires_novelty: bool) -> None:
    if requires_novelty and NOVELTY_OUTPUT_NAME not in classifier.output_names:
        raise UserError(
            "--novelty needs reference features, which this model lacks; train it again, with 8 or more videos"
        )
    if (byte_count := sum(tensor.nbytes for tensor in classifier.state_dict().values())) > MAX_WEIGHT_BYTES:
        raise UserError(
            f"the weights take {byte_count / 2**30:.2f} GiB, and an ONNX file holds at most 2 GiB; "
            "export one stream with --stream, or train with earlier model.layers"
        )
    set_kernels(classifier, "reference")
    classifier.eval()


def _write_model(path: Path, model: onnx.ModelProto, layers: list[nn.Module], metadata: dict[str, Any]) -> None:
    weights = expand_placeholders(model, layers)
    write_onnx(path, model, weights, {key: json.dumps(value) for key, value in metadata.items()})


def _get_input_shape(stream: Stream) -> tuple[int, ...]:
    _, frame_count, height, width, channels = get_clips_shape(stream.data)
    return frame_count, channels, height, width


def _build_metadata(stored_model: StoredModel, streams: dict[str, Stream]) -> dict[str, Any]:
    return {
        "fastvar_format": FORMAT_VERSION,
        "classes": stored_model.classes,
        "preprocessing": {name: _describe_preprocessing(stream) for name, stream in streams.items()},
        "clip_seconds": stored_model.clip_seconds,
    }


def _describe_timeline(stored_model: StoredModel) -> dict[str, Any] | None:
    """Return the `TimelineSettings` and the output that they apply to, or None if the window length is unknown."""
    if stored_model.timeline is None and stored_model.clip_seconds is None:
        return None
    output_name = f"{WINDOW_PREFIX if stored_model.timeline else ''}probabilities"
    return asdict(create_timeline_model(stored_model)[1]) | {"output": output_name}


def _describe_preprocessing(stream: Stream) -> dict[str, Any]:
    """Return the settings that reproduce the input of `stream` from a video without fastvar."""
    data = stream.data
    flow = {key: value for key, value in vars(data).items() if key.startswith("flow_") and data.is_flow}
    return {
        "modality": data.modality,
        "shape": _get_input_shape(stream),
        "sampling": data.sampling,
        "resize": data.resize if data.scales else data.crop_size,
        "keep_aspect": data.keep_aspect and bool(data.scales),
        "crop": data.crop,
        "test_views": data.test_views,
        "flip": data.flip,
        "focus": data.uses_motion_crop,
        **to_plain(stream.normalization),
        **flow,
        "weight": stream.weight,
    }
