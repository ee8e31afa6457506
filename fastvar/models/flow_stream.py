"""The flow stream of HTSNet: a 2D backbone on stacks of flow fields, averaged over the segments."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastvar.config.conversion import require_range
from fastvar.models.backbones.base import Backbone, pool_global_average
from fastvar.models.backbones.factory import HTSNetStreamConfig, create_backbone, get_backbone_type
from fastvar.models.network import Network
from fastvar.models.registry import ModelSpec, register_model

VARIANT_COUNT = 4  # under `model.echoes`: the clip itself, flipped, reversed in time, and both


@dataclass(kw_only=True)
class FlowStreamConfig(HTSNetStreamConfig):
    """The settings of `model.name=flow`."""

    dropout: float = 0.7  # dropout probability before the head
    partial_bn: bool = True  # freeze every pretrained batch norm but the first
    echoes: bool = False  # flip and time-reversal augmentation, with a correction in the head for each variant

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("at least 0 and below 1", "model", self, "dropout")


class FlowStream(Network):
    """Flow stacks [B,N,`channels`,H,W] -> logits [B,`num_classes`]."""

    backbone: Backbone
    # A live window arrives alone and is padded to a whole pass, so on the CPU a pass holds only one video's views.
    pass_limits = {"cuda": (32 * 224 * 224, 4), "cpu": (32 * 128 * 128, 1)}  # noqa: RUF012

    def __init__(
        self, config: FlowStreamConfig, num_classes: int, channels: int = 10, load_pretrained: bool = True
    ) -> None:
        super().__init__()
        self.backbone = create_backbone(config, channels, load_pretrained)
        self.dropout = nn.Dropout(config.dropout)
        self.echoes = config.echoes
        self.head = nn.Linear(self.backbone.channels * (VARIANT_COUNT if self.echoes else 1), num_classes)
        nn.init.normal_(self.head.weight, std=0.001)
        nn.init.zeros_(self.head.bias)
        # Partial BN: the first norm has to adapt to flow; the others keep what they learned from images.
        uses_partial_bn = config.partial_bn and config.pretrained is not False
        self.frozen_norms = (
            [m for m in self.backbone.modules() if isinstance(m, _BatchNorm)][1:] if uses_partial_bn else []
        )
        for norm in self.frozen_norms:
            norm.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> "FlowStream":
        super().train(mode)
        for norm in self.frozen_norms:
            norm.eval()
        return self

    def prepare_warm_start(self, source: str, missing_keys: Sequence[str], skipped_keys: Sequence[str]) -> None:
        """Unfreeze the batch norms that the checkpoint lacks: with its initial statistics, one would not normalize."""
        untrained = [module for name, module in self.named_modules() if f"{name}.running_mean" in missing_keys]
        self.frozen_norms = [norm for norm in self.frozen_norms if norm not in untrained]
        for norm in untrained:
            norm.requires_grad_(True).train(self.training)

    def embed(self, clips: Tensor) -> Tensor:
        if not self.echoes:
            return self._embed_stacks(clips)
        if self.training:
            return self._embed_variants(clips, torch.randint(VARIANT_COUNT, (len(clips),), device=clips.device))
        variants = torch.arange(VARIANT_COUNT, device=clips.device).split(1)
        return torch.stack([self._embed_variants(clips, variant) for variant in variants]).mean(0)

    def _embed_stacks(self, clips: Tensor) -> Tensor:
        # The head is linear, so the mean of the features gives the mean of the segments' logits.
        _, final_maps = self.backbone(clips.flatten(0, 1))
        return self.dropout(pool_global_average(final_maps)).unflatten(0, (-1, clips.shape[1])).mean(1)

    def _embed_variants(self, clips: Tensor, variants: Tensor) -> Tensor:
        """Return the features, then a block for each other variant, which repeats them for a clip of that variant.

        The head thus has a correction for each variant. A flipped "left" need not look like "left", while classes for
        which direction does not matter get four times the examples.
        """
        features = self._embed_stacks(
            flip_and_reverse_flow(clips, is_flipped=variants % 2 == 1, is_reversed=variants >= 2)
        )
        return torch.cat(
            [features, *(features * (variants == variant)[:, None] for variant in range(1, VARIANT_COUNT))], 1
        )


def flip_and_reverse_flow(clips: Tensor, is_flipped: Tensor, is_reversed: Tensor) -> Tensor:
    """Return zero-centered flow stacks [B,N,2L,H,W], flipped horizontally and reversed in time.

    `is_flipped` and `is_reversed` are boolean, of shape [B], or [1] for all clips.
    """
    pixels = clips.movedim(2, -1)
    clip_count, stack_count, height, width, channel_count = pixels.shape
    is_flipped, is_reversed = is_flipped[:, None], is_reversed[:, None]
    rows, columns, channels = (
        torch.arange(n, device=clips.device) for n in (clip_count * stack_count * height, width, channel_count)
    )
    source_indices = (
        rows.view(clip_count, stack_count * height, 1) * width
        + torch.where(is_flipped, columns.flip(0), columns)[:, None]
    )
    flipped = (
        pixels.flatten(0, 3)
        .index_select(0, source_indices.flatten())
        .view(clip_count, stack_count * height * width, channel_count)
    )
    # A product with a signed permutation matrix is exact, and several times faster than a gather along the channels.
    source_channels = torch.where(is_reversed, channels.view(-1, 2).flip(0).flatten(), channels)
    signs = 1 - 2 * (is_reversed ^ (is_flipped & (channels % 2 == 0))).to(clips.dtype)
    return (
        (flipped @ ((channels[:, None] == source_channels[:, None]) * signs[:, None])).view(pixels.shape).movedim(-1, 2)
    )


register_model(
    ModelSpec(
        name="flow",
        options_type=FlowStreamConfig,
        create_network=lambda config, class_count, input_spec, load_pretrained: FlowStream(
            config, class_count, input_spec.channels, load_pretrained
        ),
        get_normalization=lambda config: get_backbone_type(config).flow_normalization,
        modality="flow",
        default_backbone="bninception",
    )
)
