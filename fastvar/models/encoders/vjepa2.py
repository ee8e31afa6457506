"""The encoder of V-JEPA 2: a ViT on all of a clip's tubelets, with rotary embeddings of time, row and column."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastvar.models.encoders.base import (
    Architecture,
    FusedEncoder,
    Grid,
    Tokens,
    convert_activation_name,
    extract_patches,
    rename_layers,
)
from fastvar.models.encoders.hub import read_hub_config, read_hub_normalization
from fastvar.ops.linear import Linear
from fastvar.ops.transformer.layers import Rotary, TransformerBlock, apply_blocks

ROTARY_BASE = 10000
_DEFAULT_CONFIG = {
    "hidden_size": 1024,
    "mlp_ratio": 4.0,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "crop_size": 256,
    "patch_size": 16,
    "frames_per_clip": 64,
    "tubelet_size": 2,
    "qkv_bias": True,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
}
_QKV_NAMES = ("query", "key", "value")


def compute_rotary(grid: Grid, head_width: int, device: torch.device) -> Rotary:
    """Return the cosines and sines [T·h·w,`head_width`] of the tokens in `grid`."""
    pair_count = head_width // 6  # for each axis; the remaining channels are not rotated
    frequencies = ROTARY_BASE ** -(torch.arange(pair_count, device=device) / pair_count)
    positions = torch.meshgrid([torch.arange(size, device=device) for size in grid], indexing="ij")
    # The weights were trained with the frequencies tiled, so the two channels of a pair have different angles.
    angles = torch.cat([(axis.reshape(-1, 1) * frequencies).repeat(1, 2) for axis in positions], 1)
    angles = F.pad(angles, (0, head_width - 6 * pair_count))
    return angles.cos(), angles.sin()


class VJepa2Encoder(FusedEncoder):
    """T is the frame count over the tubelet size. The last frame is repeated to fill a tubelet."""

    def __init__(self, architecture: Architecture, layers: Sequence[int]) -> None:
        super().__init__(architecture, layers)
        config = architecture.config
        self.width, self.patch_size = config["hidden_size"], config["patch_size"]
        self.tubelet_size, self.head_count = config["tubelet_size"], config["num_attention_heads"]
        # Not int8, which would lose the contrast of a dark clip.
        self.patch_embedding = Linear(3 * self.tubelet_size * self.patch_size**2, self.width)
        hidden_width, activation = int(self.width * config["mlp_ratio"]), convert_activation_name(config["hidden_act"])
        self.blocks = nn.ModuleList(
            TransformerBlock(self.width, self.head_count, hidden_width, activation, config["layer_norm_eps"])
            for _ in range(layers[-1])
        )

    @classmethod
    def describe_source(cls, source: str) -> Architecture:
        hub_config = read_hub_config(source)
        config = {key: hub_config.get(key, default) for key, default in _DEFAULT_CONFIG.items()}
        counts = config["num_hidden_layers"], config["frames_per_clip"], config["crop_size"]
        return Architecture("vjepa2", config, *counts, *read_hub_normalization(source), config["hidden_size"], False)

    def compute_grid(self, clip_shape: Sequence[int]) -> Grid:
        frame_count, _, height, width = clip_shape
        return -(-frame_count // self.tubelet_size), height // self.patch_size, width // self.patch_size

    def embed_patches(self, clips: Tensor) -> Tensor:
        if padding := -clips.shape[1] % self.tubelet_size:
            clips = torch.cat([clips, *[clips[:, -1:]] * padding], 1)
        return self.patch_embedding(extract_patches(clips, self.tubelet_size, self.patch_size).flatten(1, 2)).float()

    def run_blocks(self, hidden: Tensor, grid: Grid, start: int, stop: int) -> Tensor:
        rotary = compute_rotary(grid, self.width // self.head_count, hidden.device)
        return apply_blocks(cast(list[TransformerBlock], list(self.blocks))[start:stop], hidden, rotary)

    def split_tokens(self, hidden: Tensor, grid: Grid) -> Tokens:
        return Tokens(hidden.unflatten(1, grid))

    def convert_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = {name.removeprefix("vjepa2."): tensor for name, tensor in weights.items()}  # of a classifier
        sources = {"patch_embedding": ["encoder.embeddings.patch_embeddings.proj"]}
        for index in range(len(self.blocks)):
            block_sources = {
                "attention.norm": ["norm1"],
                "attention.qkv": [f"attention.{part}" for part in _QKV_NAMES],
                "attention.projection": ["attention.proj"],
                "feed_forward.norm": ["norm2"],
                "feed_forward.expansion": ["mlp.fc1"],
                "feed_forward.projection": ["mlp.fc2"],
            }
            for name, parts in block_sources.items():
                sources[f"blocks.{index}.{name}"] = [f"encoder.layer.{index}.{part}" for part in parts]
            if not self.architecture.config["qkv_bias"]:
                for part in _QKV_NAMES:
                    weights[f"encoder.layer.{index}.attention.{part}.bias"] = torch.zeros(self.width)
        converted = rename_layers(weights, sources)
        return converted | {"patch_embedding.weight": converted["patch_embedding.weight"].movedim(1, -1).flatten(1)}
