"""Selects the streams that a graph with preprocessing can hold. Optical flow has no ONNX operator."""

from dataclasses import replace

from fastvar.recipes.files import FUSED
from fastvar.runs.model_file import StoredModel
from fastvar.streams.stream import Stream
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError


def select_rgb_streams(model: StoredModel) -> tuple[StoredModel, list[str]]:
    """Return `model` with only its RGB streams, and the names of the flow streams that `predict` uses besides.

    A notice describes what is lost. The only RGB stream then has the weight that `predict --stream` gives it.
    """
    if not (streams := _select_streams(model.streams)):
        raise UserError(
            "--preprocess needs an RGB stream, since ONNX cannot compute optical flow; "
            "omit --preprocess for a file that takes flow stacks, or export an RGB stream"
        )
    window_streams = model.timeline.streams if model.timeline else {}
    rgb_window_streams = _select_streams(window_streams)
    timeline = replace(model.timeline, streams=rgb_window_streams) if model.timeline and rgb_window_streams else None
    omitted_weights = _get_flow_weights(window_streams) | _get_flow_weights(model.streams)
    rgb_model = replace(model, streams=streams, timeline=timeline)
    if omitted_weights:
        print_notice(_describe_omission(model, rgb_model, omitted_weights))
    return rgb_model, list(omitted_weights)


def _get_flow_weights(streams: dict[str, Stream]) -> dict[str, float]:
    return {name: stream.weight for name, stream in streams.items() if stream.weight and stream.data.is_flow}


def _select_streams(streams: dict[str, Stream]) -> dict[str, Stream]:
    """Return the RGB `streams` whose weight is above 0. If only flow has a weight, they all get the same."""
    rgb_streams = {name: stream for name, stream in streams.items() if not stream.data.is_flow}
    weighted_streams = {name: stream for name, stream in rgb_streams.items() if stream.weight}
    if _get_flow_weights(streams) and (len(rgb_streams) == 1 or not weighted_streams):
        return {name: replace(stream, weight=1 / len(rgb_streams)) for name, stream in rgb_streams.items()}
    return weighted_streams


def _describe_omission(model: StoredModel, rgb_model: StoredModel, omitted_weights: dict[str, float]) -> str:
    omitted = " and ".join(f"{name} (fusion weight {weight:.2g})" for name, weight in omitted_weights.items())
    exported = " and ".join(f"{name} (weight {weight:.2g})" for name, weight in rgb_model.weights.items())
    accuracies = ", ".join(
        f"{top1:.1%} for {'all streams' if name == FUSED else f'{name} alone'}" for name, top1 in model.top1.items()
    )
    return (
        f"The file leaves out {omitted}, since ONNX cannot compute optical flow. It holds {exported}, "
        f"so its probabilities differ from those of predict.{accuracies and f' The test top-1 was {accuracies}.'}"
    )
