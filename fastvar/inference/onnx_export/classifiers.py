"""The modules that are exported: a model's streams, fused."""

from collections.abc import Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from fastvar.inference.onnx_export.preprocessing import preprocess_frames
from fastvar.inference.onnx_export.tracing import ConstantSizes
from fastvar.metrics.scores import fuse_logits
from fastvar.metrics.tasks import DEFAULT_TASK
from fastvar.runs.model_file import StoredModel
from fastvar.streams.stream import Stream

NOVELTY_OUTPUT_NAME = "novelty"
WINDOW_PREFIX = "window_"  # of the outputs of a timeline's heads


class _FusedHeads(nn.Module):
    """Maps features [B,D] by stream name to probabilities and logits [B,K], and with `has_novelty` the novelty [B]."""

    def __init__(self, streams: Mapping[str, Stream], has_novelty: bool, prefix: str = "") -> None:
        super().__init__()
        self.weights = {name: stream.weight for name, stream in streams.items()}
        self.heads = nn.ModuleList(stream.network.head for stream in streams.values())
        detectors = {
            name: stream.novelty_detector
            for name, stream in streams.items()
            if has_novelty and stream.weight and stream.novelty_detector
        }
        self.detector_names, self.detectors = list(detectors), nn.ModuleList(detectors.values())
        names = ["probabilities", "logits"] + [NOVELTY_OUTPUT_NAME] * bool(detectors)
        self.output_names = [prefix + name for name in names]

    def forward(self, features: Mapping[str, Tensor]) -> list[Tensor]:
        logits = {name: head(features[name]) for name, head in zip(self.weights, self.heads, strict=True)}
        fused = fuse_logits(logits, self.weights)
        novelties = [
            detector(features[name]) for name, detector in zip(self.detector_names, self.detectors, strict=True)
        ]
        outputs = [DEFAULT_TASK.compute_probabilities(fused), fused]
        return [*outputs, torch.stack(novelties).amax(0)] if novelties else outputs


class ClipClassifier(nn.Module):
    """Maps clips for each stream to probabilities and logits [B,K], and with `has_novelty` the novelty [B].

    The first input sets B. Each other may hold several adjacent views of each video, whose logits are averaged.
    """

    def __init__(self, stored_model: StoredModel, has_novelty: bool) -> None:
        super().__init__()
        self.streams = stored_model.streams
        self.networks = nn.ModuleList(stream.network for stream in self.streams.values())
        self.heads = _FusedHeads(self.streams, has_novelty)
        self.output_names = self.heads.output_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        features = {
            name: stream.network.embed(clips).reshape(inputs[0].shape[0], -1, stream.network.head.in_features).mean(1)
            for (name, stream), clips in zip(self.streams.items(), inputs, strict=True)
        }
        return tuple(self.heads(features))


class FrameClassifier(nn.Module):
    """Maps one video's uint8 RGB frames [T,H,W,3] to probabilities and logits [K] and a scalar novelty, if it has one.

    A fitted timeline adds the same outputs for its heads. All streams of `stored_model` must be RGB.
    """

    def __init__(self, stored_model: StoredModel) -> None:
        super().__init__()
        self.streams, heads = stored_model.streams, [_FusedHeads(stored_model.streams, has_novelty=True)]
        if timeline := stored_model.timeline:
            self.streams = timeline.streams | self.streams
            heads.append(_FusedHeads(timeline.streams, has_novelty=True, prefix=WINDOW_PREFIX))
        self.networks = nn.ModuleList(stream.network for stream in self.streams.values())
        self.heads = nn.ModuleList(heads)
        self.output_names = [name for fused_heads in heads for name in fused_heads.output_names]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        clips = [preprocess_frames(inputs[0], stream.data, stream.normalization) for stream in self.streams.values()]
        with ConstantSizes() if torch.jit.is_tracing() else nullcontext():
            features = {
                name: stream.network.embed(views).mean(0, keepdim=True)
                for (name, stream), views in zip(self.streams.items(), clips, strict=True)
            }
            return tuple(output[0] for heads in self.heads for output in heads(features))
