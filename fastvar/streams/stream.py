"""One branch of a model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fastvar.config.data import DataConfig
from fastvar.config.model import BackboneModelConfig, ModelConfig
from fastvar.models.backbones.factory import get_backbone_name
from fastvar.models.network import Network
from fastvar.models.registry import ModelSpec, get_model_spec
from fastvar.streams.novelty import NoveltyDetector
from fastvar.structures.normalization import Normalization


@dataclass
class Stream:
    """One branch of a model: a network, and the settings that produce its input from a video.

    Attributes:
        weight: The factor on its logits in the fused sum. Alone, it calibrates the stream.
        novelty_detector: For the features of `network`, on its device. None in models from before 0.4.0.
    """

    model: ModelConfig
    data: DataConfig
    normalization: Normalization
    network: Network
    weight: float = 1.0
    novelty_detector: NoveltyDetector | None = None

    @property
    def device(self) -> torch.device:
        """The device of the network's parameters."""
        return self.network.head.weight.device

    @property
    def spec(self) -> ModelSpec[Any]:
        """The registry entry of `model.name`."""
        return get_model_spec(self.model.name)

    def replace_head(self, head_state: Mapping[str, Tensor]) -> "Stream":
        """Return a stream whose head has the weight [K,D] and bias [K] of `head_state`. It shares all other modules."""
        class_count, feature_count = head_state["weight"].shape
        with torch.random.fork_rng(devices=[]):
            head = nn.Linear(feature_count, class_count)
        head.load_state_dict(head_state)
        network = copy.copy(self.network)
        network._modules = self.network._modules | {"head": head.to(self.device)}
        return replace(self, network=network)

    def describe(self) -> str:
        """Return the network and its input as a phrase, such as "resnet18 at 96×96"."""
        network = get_backbone_name(self.model) if isinstance(self.model, BackboneModelConfig) else self.model.name
        width, height = self.data.crop_size
        rate = f", {self.data.flow_rate:g} fields a second" if self.data.is_flow and self.data.flow_rate else ""
        return f"{network} at {width}×{height}{rate}"
