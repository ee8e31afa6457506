"""The vision tower of X-CLIP: a ViT on each frame, whose class tokens exchange messages within groups of frames."""

import math
from collections.abc import Mapping, Sequence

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
from fastvar.ops.transformer.layers import FeedForward, SelfAttention, TokenLinear

_DEFAULT_CONFIG = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 32,
    "num_frames": 8,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
}


class XClipBlock(nn.Module):
    """Maps tokens [B,N,1+h·w,D] to the same shape. Each frame attends to one message from its group of frames."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        config = architecture.config
        width, head_count, eps = config["hidden_size"], config["num_attention_heads"], config["layer_norm_eps"]
        self.group_size = config["num_frames"]
        self.message_projection = TokenLinear(width, width)
        self.message_attention = SelfAttention(width, head_count, eps)
        self.attention = SelfAttention(width, head_count, eps)
        activation = convert_activation_name(config["hidden_act"])
        self.feed_forward = FeedForward(width, config["intermediate_size"], activation, eps)

    def forward(self, hidden: Tensor) -> Tensor:
        frame_count = hidden.shape[1]
        messages = self.message_projection(hidden[:, :, 0].contiguous()).to(hidden.dtype)
        groups = [self.message_attention(group.contiguous()) for group in messages.split(self.group_size, 1)]
        tokens = torch.cat([hidden, torch.cat(groups, 1)[:, :, None]], 2).flatten(0, 1)
        return self.feed_forward(self.attention(tokens)[:, :-1].contiguous()).unflatten(0, (-1, frame_count))


class XClipEncoder(FusedEncoder):
    """T is the frame count. Position embeddings are interpolated to the input's size."""

    def __init__(self, architecture: Architecture, layers: Sequence[int]) -> None:
        super().__init__(architecture, layers)
        config = architecture.config
        self.width, self.patch_size = config["hidden_size"], config["patch_size"]
        position_count = 1 + (config["image_size"] // self.patch_size) ** 2
        # Not int8, which would lose the contrast of a dark clip.
        self.patch_embedding = Linear(3 * self.patch_size**2, self.width)
        self.class_embedding = nn.Parameter(torch.empty(self.width))
        self.position_embedding = nn.Parameter(torch.empty(position_count, self.width))
        self.input_norm = nn.LayerNorm(self.width, config["layer_norm_eps"])
        self.blocks = nn.ModuleList(XClipBlock(architecture) for _ in range(layers[-1]))

    @classmethod
    def describe_source(cls, source: str) -> Architecture:
        hub_config = read_hub_config(source)
        vision_config = hub_config.get("vision_config") or hub_config
        config = {key: vision_config.get(key, default) for key, default in _DEFAULT_CONFIG.items()}
        counts = config["num_hidden_layers"], config["num_frames"], config["image_size"]
        return Architecture("xclip", config, *counts, *read_hub_normalization(source), config["hidden_size"], True)

    def compute_grid(self, clip_shape: Sequence[int]) -> Grid:
        frame_count, _, height, width = clip_shape
        return frame_count, height // self.patch_size, width // self.patch_size

    def embed_patches(self, clips: Tensor) -> Tensor:
        _, rows, columns = self.compute_grid(clips.shape[1:])
        patches = extract_patches(clips, 1, self.patch_size)
        embeddings = self.patch_embedding(patches.flatten(1, 2)).unflatten(1, patches.shape[1:3]).float()
        class_position, positions = self.position_embedding[0].float(), self.position_embedding[1:].float()
        side = math.isqrt(len(positions))
        if (rows, columns) != (side, side):
            maps = F.interpolate(positions.T.reshape(1, -1, side, side), (rows, columns), mode="bicubic")
            positions = maps.flatten(2)[0].T
        class_tokens = (self.class_embedding + class_position).expand(*embeddings.shape[:2], 1, -1)
        return self.input_norm(torch.cat([class_tokens, embeddings + positions], 2))

    def run_blocks(self, hidden: Tensor, grid: Grid, start: int, stop: int) -> Tensor:
        for index in range(start, stop):
            hidden = self.blocks[index](hidden)
        return hidden

    def split_tokens(self, hidden: Tensor, grid: Grid) -> Tokens:
        return Tokens(hidden[:, :, 1:].unflatten(2, grid[1:]), hidden[:, :, 0])

    def convert_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = {name.removeprefix("vision_model."): tensor for name, tensor in weights.items()}
        sources = {"input_norm": ["pre_layernorm"]}
        for index in range(len(self.blocks)):
            block_sources = {
                "message_projection": ["message_fc"],
                "message_attention.norm": ["message_ln"],
                "message_attention.qkv": [f"message_attn.{part}_proj" for part in "qkv"],
                "message_attention.projection": ["message_attn.out_proj"],
                "attention.norm": ["layer_norm1"],
                "attention.qkv": [f"self_attn.{part}_proj" for part in "qkv"],
                "attention.projection": ["self_attn.out_proj"],
                "feed_forward.norm": ["layer_norm2"],
                "feed_forward.expansion": ["mlp.fc1"],
                "feed_forward.projection": ["mlp.fc2"],
            }
            for name, parts in block_sources.items():
                sources[f"blocks.{index}.{name}"] = [f"encoder.layers.{index}.{part}" for part in parts]
        return rename_layers(weights, sources) | {
            "patch_embedding.weight": weights["embeddings.patch_embedding.weight"].movedim(1, -1).flatten(1),
            "patch_embedding.bias": torch.zeros(self.width),
            "class_embedding": weights["embeddings.class_embedding"],
            "position_embedding": weights["embeddings.position_embedding.weight"],
        }
