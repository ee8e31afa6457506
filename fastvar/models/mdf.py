"""MDF (Ou and Sun, 2021), reconstructed from its paper. docs/mdf.md lists the interpretations."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvar.config.model import BackboneModelConfig
from fastvar.models.backbones.base import scale_channels
from fastvar.models.backbones.factory import (
    TimmBackbone,
    fetch_hub_weights,
    fetch_timm_weights,
    get_backbone_name,
    get_timm_normalization,
)
from fastvar.models.backbones.vgg import VGG16, initialize_layer
from fastvar.models.motion import MotionLevel, view_as_clips, view_as_frames
from fastvar.models.network import Network
from fastvar.models.registry import InputSpec, ModelSpec, register_model
from fastvar.ops.bias_relu import bias_relu
from fastvar.ops.conv_relu import ConvReLU
from fastvar.ops.convolution import Conv3d, convolve
from fastvar.ops.core.recompute import recompute_activations
from fastvar.ops.linear import Linear
from fastvar.ops.lstm import LayerNormLSTMs
from fastvar.structures.normalization import Normalization
from fastvar.utils.errors import UserError

LSTM_HIDDEN_SIZE = 101  # of every LSTM, whatever the number of classes
SEQUENCES = ("z", "f6", "p", "f7")
_VGG_NAMES = ("vgg16", "vgg16.tv_in1k")


@dataclass(kw_only=True)
class MDFConfig(BackboneModelConfig):
    """The settings of `model.name=mdf`."""

    motion: Literal["md3d", "sd3d"] = "md3d"  # motion filters: temporal and spatial, or temporal only
    # the features that each get a first-layer LSTM
    lstms: tuple[Literal["z", "f6", "p", "f7"], ...] = ("z", "f6", "p", "f7")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.lstms or len(set(self.lstms)) != len(self.lstms):
            raise UserError(f"model.lstms must name some of {', '.join(SEQUENCES)}, each once, not {list(self.lstms)}")
        if self.backbone == "bninception":
            raise UserError("MDF cannot use model.backbone=bninception; use vgg16, or a timm name such as resnet18")


class MDF(Network):
    """Clips [B,N,3,size,size] -> logits [B,K]. Step t covers frames t and t + 1."""

    def __init__(self, config: MDFConfig, num_classes: int, size: int = 224, load_pretrained: bool = True) -> None:
        super().__init__()
        self.size = size
        self.sequences = [name for name in SEQUENCES if name in config.lstms]
        self.backbone = backbone = _create_backbone(config, load_pretrained)
        motion_channels, fusion_channels, hidden_size, key_channels = (
            scale_channels(channels, config.width) for channels in (128, 512, 4096, 64)
        )
        appearance_channels = backbone.widths[-1]

        next_reductions = (*backbone.reductions[1:], backbone.reductions[-1])
        self.levels = nn.ModuleList(
            MotionLevel(
                channels,
                motion_channels,
                next_reduction // reduction,
                is_first=level == 0,
                spatial=config.motion == "md3d",
            )
            for level, (channels, reduction, next_reduction) in enumerate(
                zip(backbone.widths, backbone.reductions, next_reductions, strict=True)
            )
        )
        self.pool = backbone.reductions[-1] == 16  # replaces VGG's fifth pool
        self.fusion = initialize_layer(Conv3d(appearance_channels + motion_channels, fusion_channels, 3, padding=1))

        sizes = {
            "z": fusion_channels * (size // 32) ** 2,
            "f6": hidden_size,
            "p": appearance_channels,
            "f7": hidden_size,
        }
        self.has_attention = "p" in self.sequences or "f7" in self.sequences
        if self.has_attention:
            self.attention_keys = initialize_layer(ConvReLU(fusion_channels, key_channels))
            self.attention_scores = initialize_layer(nn.Linear(key_channels, 1))
        if "f6" in self.sequences:
            self.f6 = nn.Sequential(initialize_layer(Linear(sizes["z"], hidden_size)), nn.ReLU(), nn.Dropout(0.15))
        if "f7" in self.sequences:
            self.f7 = nn.Sequential(initialize_layer(nn.Linear(appearance_channels, hidden_size)), nn.ReLU())

        self.lstms = LayerNormLSTMs([sizes[name] for name in self.sequences], LSTM_HIDDEN_SIZE)
        self.last_lstm = LayerNormLSTMs([len(self.sequences) * LSTM_HIDDEN_SIZE], LSTM_HIDDEN_SIZE)
        self.dropout = nn.Dropout(0.25)
        self.head = initialize_layer(nn.Linear(LSTM_HIDDEN_SIZE, num_classes))
        self._balance_initial_weights()

    @torch.no_grad()
    def _balance_initial_weights(self) -> None:
        """Start the later levels near the identity, so that the first levels' motion reaches the output.

        A pretrained VGG's motion features are many times larger than the previous level's normalized output, and a
        random VGG's deep maps are nearly constant over time. The layers from the fusion on start with weights that sum
        to zero, which cancel the positive mean of a ReLU's output.
        """
        for level in self.levels.children():
            assert isinstance(level, MotionLevel)
            level.init_near_identity()
        linear_layers = [getattr(self, name)[0] for name in ("f6", "f7") if name in self.sequences]
        for layer in [self.fusion, *linear_layers, *self.lstms.projections]:
            layer.weight.sub_(layer.weight.mean(1, keepdim=True))

    def embed(self, clips: Tensor) -> Tensor:
        appearance, z = self._fuse_appearance_and_motion(clips)
        features = {"z": z.flatten(1)}
        if "f6" in self.sequences:
            features["f6"] = self.f6(features["z"])
        if self.has_attention:
            pooled = F.avg_pool2d(appearance, 2) if self.pool else appearance
            features["p"] = (self._compute_attention(z)[:, None] * pooled).sum((2, 3))
        if "f7" in self.sequences:
            features["f7"] = self.f7(features["p"])
        states = self.lstms(*(features[name].unflatten(0, (-1, clips.shape[1] - 1)) for name in self.sequences))
        return self.dropout(self.last_lstm(self.dropout(states))[:, -1])

    def attention(self, clips: Tensor) -> Tensor:
        """Return each step's attention map, [B,N−1,size/32,size/32]. Each map sums to 1."""
        if not self.has_attention:
            raise UserError("This MDF has no attention pooling: model.lstms names neither p nor f7")
        return self._compute_attention(self._fuse_appearance_and_motion(clips)[1]).unflatten(
            0, (-1, clips.shape[1] - 1)
        )

    def _fuse_appearance_and_motion(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Return, for each step, the later frame's last backbone map, and Z: that map fused with the motion."""
        if clips.dim() != 5 or clips.shape[1] < 2 or clips.shape[2:] != (3, self.size, self.size):
            raise UserError(f"MDF takes clips [B,N,3,{self.size},{self.size}] with N ≥ 2, not {list(clips.shape)}")
        frame_count = clips.shape[1]
        motion = None
        with recompute_activations():
            for index, tap in enumerate(self.backbone(clips.flatten(0, 1))):
                motion = self.levels[index](tap, motion, frame_count)
        assert motion is not None and self.fusion.bias is not None
        appearance = view_as_frames(view_as_clips(tap, frame_count)[:, :, 1:]).contiguous(
            memory_format=torch.channels_last
        )
        stack = view_as_clips(torch.cat([appearance, motion], dim=1), frame_count - 1)
        fused = convolve(stack, self.fusion.weight, None, (1, 1, 1), (1, 1, 1), self.fusion.fused)
        return appearance, bias_relu(view_as_frames(fused), self.fusion.bias, self.pool, self.fusion.fused)

    def _compute_attention(self, z: Tensor) -> Tensor:
        scores = self.attention_scores(self.attention_keys(z).movedim(1, -1))
        return scores.flatten(1).softmax(1).unflatten(1, z.shape[2:])


class TimmFeaturePyramid(TimmBackbone):
    """A timm model that replaces VGG: frames -> its maps at strides 2, 4, 8, 16 and 32."""

    def __init__(self, name: str) -> None:
        super().__init__(name, in_channels=3)
        feature_info: Any = self.net.feature_info
        self.reductions, self.widths = tuple(feature_info.reduction()), feature_info.channels()
        if self.reductions != (2, 4, 8, 16, 32):
            raise UserError(f"model.backbone={name} lacks maps at strides 2 to 32, which MDF needs; try resnet18")

    def forward(self, images: Tensor) -> list[Tensor]:  # type: ignore[override]
        return self.net(images)


def _validate_input(input_spec: InputSpec) -> None:
    if input_spec.width != input_spec.height:
        raise UserError(
            f"MDF needs square frames, so data.crop must be one number, not {input_spec.width},{input_spec.height}"
        )
    if input_spec.width % 32:
        raise UserError(f"MDF needs frames whose side (data.crop) is a multiple of 32, not {input_spec.width}")


def _get_normalization(config: MDFConfig) -> Normalization:
    name = get_backbone_name(config)
    return VGG16.normalization if name in _VGG_NAMES else get_timm_normalization(name)


def _create_backbone(config: MDFConfig, load_pretrained: bool) -> VGG16 | TimmFeaturePyramid:
    name, uses_imagenet = get_backbone_name(config), config.pretrained is True
    if name not in _VGG_NAMES:
        levels = TimmFeaturePyramid(name)
        if uses_imagenet and load_pretrained:
            levels.load_state_dict(fetch_timm_weights(name))
        return levels
    vgg = VGG16(1.0 if uses_imagenet else config.width)
    if uses_imagenet and load_pretrained:
        weights = fetch_hub_weights("vgg16.tv_in1k")
        vgg.load_state_dict({key: value for key, value in weights.items() if key.startswith("features.")})
    return vgg


register_model(
    ModelSpec(
        name="mdf",
        options_type=MDFConfig,
        create_network=lambda config, class_count, input_spec, load_pretrained: MDF(
            config, class_count, input_spec.width, load_pretrained
        ),
        get_normalization=_get_normalization,
        default_backbone="vgg16",
        validate_input=_validate_input,
    )
)
