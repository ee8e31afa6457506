"""A linear head on the pooled tokens of a video encoder."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from fastvar.devices.selection import use_autocast
from fastvar.models.encoders.base import FusedEncoder, Grid, VideoEncoder, convert_to_storage
from fastvar.models.encoders.framing import create_framing
from fastvar.models.encoders.pooling import find_content_block, list_block_priors, pool_tokens
from fastvar.models.network import Network
from fastvar.ops.dispatch import FusedModule


class EncoderProbe(Network, FusedModule):
    """Clips [B,N,3,H,W] -> logits [B,`class_count`]. The encoder is frozen, and always in evaluation mode."""

    pass_limits = {"cuda": (128 * 224 * 224, 16), "cpu": (1, 1)}  # noqa: RUF012

    def __init__(self, encoder: VideoEncoder, class_count: int, motion_side: int = 0) -> None:
        super().__init__()
        self.framing = create_framing(motion_side, encoder.architecture.normalization)
        self.backbone = encoder
        self.block_priors = list_block_priors(len(encoder.layers), encoder.architecture.has_class_tokens)
        self.content_block = find_content_block(len(encoder.layers), encoder.architecture.has_class_tokens)
        self.head = nn.Linear(len(self.block_priors) * encoder.architecture.width, class_count)

    def train(self, mode: bool = True) -> "EncoderProbe":
        super().train(mode)
        self.backbone.eval()
        return self

    def embed(self, clips: Tensor) -> Tensor:
        # A GPU always scores in float16, so that the head is applied to the features that it was fitted to.
        uses_half = clips.is_cuda and self.fused and not self.training
        with use_autocast(clips.device, torch.float16) if uses_half else nullcontext():
            layers = self.backbone(self.framing(clips))
        return pool_tokens(layers)

    def forward(self, clips: Tensor) -> Tensor:
        if clips.dim() != 5:
            raise ValueError(f"expected clips [B,N,C,H,W], not shape {list(clips.shape)}")
        return _apply_head(self.head, self.embed(clips))

    def describe_features(self) -> dict[str, Any]:
        return {
            "architecture": asdict(self.backbone.architecture),
            "layers": self.backbone.layers,
            "framing": repr(self.framing),
            "implementation": self.backbone.describe_implementation(),
        }

    def get_stored_state(self) -> dict[str, Tensor]:
        parameters = self.backbone.named_parameters("backbone", remove_duplicate=False)
        return self.state_dict() | {name: convert_to_storage(parameter) for name, parameter in parameters}

    def get_checkpoint_state(self) -> dict[str, Tensor]:
        return self.head.state_dict(prefix="head.")


class UpperLayers(nn.Module):
    """The part of an `EncoderProbe` from block `start` to the logits. It shares the probe's modules and their names."""

    def __init__(self, framing: nn.Module, encoder: FusedEncoder, head: nn.Linear, grid: Grid, start: int) -> None:
        super().__init__()
        self.framing, self.backbone, self.head, self.grid, self.start = framing, encoder, head, grid, start

    @classmethod
    def split_network(cls, network: Any, clip_shape: Sequence[int]) -> "UpperLayers | None":
        """Return the part of `network` that is trained or pooled, for clips [N,3,H,W], or None if that is all of it."""
        encoder = network.backbone
        if encoder.patch_embedding.weight.requires_grad:
            return None
        start = sum(not any(parameter.requires_grad for parameter in block.parameters()) for block in encoder.blocks)
        grid = encoder.compute_grid(network.framing(torch.zeros(1, *clip_shape)).shape[1:])
        return cls(network.framing, encoder, network.head, grid, min(start, encoder.layers[0]))

    @torch.no_grad()
    def compute_input(self, clips: Tensor) -> Tensor:
        """Return the output of the frozen layers below this module for `clips` [B,N,3,H,W]."""
        return self.backbone.run_blocks(self.backbone.embed_patches(self.framing(clips)), self.grid, 0, self.start)

    def forward(self, hidden: Tensor) -> Tensor:
        return _apply_head(self.head, pool_tokens(self.backbone.read_layers(hidden, self.grid, self.start)))


def _apply_head(head: nn.Linear, features: Tensor) -> Tensor:
    with use_autocast(features.device, torch.float32):  # a ridge head's terms are large, and mostly cancel
        return head(features)
