"""MCN, the RGB stream of HTSNet: a 2D backbone on every frame, and a 3D network on its stacked intermediate maps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from fastvar.config.conversion import require_range
from fastvar.models.backbones.base import Backbone, pool_global_average, scale_channels
from fastvar.models.backbones.bninception import BNInception
from fastvar.models.backbones.factory import HTSNetStreamConfig, create_backbone, get_rgb_normalization, init_xavier
from fastvar.models.network import Network
from fastvar.models.registry import ModelSpec, register_model
from fastvar.models.resnet3d import ResNet3D
from fastvar.ops.conv_bn_relu import ConvBNReLU
from fastvar.utils.errors import UserError

TAP_CHANNELS = 96


@dataclass(kw_only=True)
class MCNConfig(HTSNetStreamConfig):
    """The settings of `model.name=mcn`."""

    use_3d: bool = True  # include the 3D network; without it, frames are classified independently
    width_3d: float = 1.0  # factor on the channel counts of the 3D network alone
    shortcut: Literal["pad", "conv"] = "pad"  # strided 3D shortcuts: zero padding, or convolutions as in ECO
    discard_shortcuts: bool = False  # load ECO weights with `shortcut=pad`, dropping their two shortcut layers
    dropout_2d: float = 0.5  # dropout probability of the backbone's features
    dropout_3d: float = 0.3  # dropout probability of the 3D network's features

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("above 0", "model", self, "width_3d")
        require_range("at least 0 and below 1", "model", self, "dropout_2d", "dropout_3d")


class MCN(Network):
    """Clips [B,N,3,H,W] -> logits [B,`num_classes`]."""

    backbone: Backbone

    def __init__(self, config: MCNConfig, num_classes: int, load_pretrained: bool = True) -> None:
        super().__init__()
        self.backbone = create_backbone(config, 3, load_pretrained)
        self.discard_shortcuts = config.discard_shortcuts
        self.dropout_2d, self.dropout_3d = nn.Dropout(config.dropout_2d), nn.Dropout(config.dropout_3d)
        self.adapter: nn.Module = nn.Identity()
        self.net3d = None
        if config.use_3d:
            tap_channels, width = self.backbone.tap_channels, config.width * config.width_3d
            if not isinstance(self.backbone, BNInception):
                tap_channels = scale_channels(TAP_CHANNELS, width)
                self.adapter = ConvBNReLU(self.backbone.tap_channels, tap_channels, 1, bias=False)
            self.net3d = ResNet3D(tap_channels, config.shortcut, width)
        self.head = nn.Linear(self.backbone.channels + (self.net3d.channels if self.net3d else 0), num_classes)
        for child in self.children():
            if child is not self.backbone:
                init_xavier(child)

    def prepare_warm_start(self, source: str, missing_keys: Sequence[str], skipped_keys: Sequence[str]) -> None:
        """Reject a checkpoint whose 3D net would be loaded without its trained shortcut convolutions."""
        loads_3d = any(key.startswith("net3d.") and key not in missing_keys for key, _ in self.named_parameters())
        shortcut_keys = [key for key in skipped_keys if re.search(r"res[45]a[._]down\.", key)]
        if loads_3d and shortcut_keys and not self.discard_shortcuts:
            raise UserError(
                f"{source} has trained shortcut layers ({', '.join(shortcut_keys)}) that this model lacks. "
                "Keep them with model.shortcut=conv, or drop them with model.discard_shortcuts=true"
            )

    def embed(self, clips: Tensor) -> Tensor:
        def embed_motion(tap: Tensor) -> Tensor:
            return tap if self.net3d is None else pool_global_average(self.net3d(self.adapter(tap), clips.shape[1]))

        motion, final_maps = self.backbone(clips.flatten(0, 1), embed_motion)
        appearance = self.dropout_2d(pool_global_average(final_maps)).unflatten(0, (-1, clips.shape[1])).mean(1)
        if self.net3d is None:
            return appearance
        return torch.cat([appearance, self.dropout_3d(motion)], 1)


register_model(
    ModelSpec(
        name="mcn",
        options_type=MCNConfig,
        create_network=lambda config, class_count, _, load_pretrained: MCN(config, class_count, load_pretrained),
        get_normalization=get_rgb_normalization,
        default_backbone="bninception",
    )
)
