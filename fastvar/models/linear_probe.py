"""A stream that needs no gradients: a linear head on a frozen video encoder, or on a frozen image network.

An image network's positions are weighted by how much their features vary over the clip, which favors the actor over the
background. The head gets the mean of each frame's pooled features, and their standard deviation over time.
"""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastvar.config.conversion import AUTO
from fastvar.config.model import BackboneModelConfig, ModelConfig
from fastvar.models.backbones.base import Backbone
from fastvar.models.backbones.factory import create_backbone, get_backbone_name, get_rgb_normalization
from fastvar.models.encoder_probe import EncoderProbe
from fastvar.models.encoders.base import Architecture
from fastvar.models.encoders.factory import ENCODER_TYPES, build_encoder, describe_encoder, is_encoder
from fastvar.models.encoders.framing import MIN_SIDE, create_framing
from fastvar.models.network import Network
from fastvar.models.registry import InputSpec, ModelSpec, TrainerKind, register_model
from fastvar.structures.normalization import Normalization
from fastvar.utils.dependencies import get_installed_version
from fastvar.utils.errors import UserError

PATCH_DEPTH = 5 / 6  # later patch tokens specialize in the encoder's own training task
AUTO_MOTION_SIDES = {"cpu": 128, "cuda": 192}
VARIANCE_EPSILON = 1e-3  # added to each position's variance, so that a static clip is pooled evenly


@dataclass(kw_only=True)
class ProbeConfig(BackboneModelConfig):
    """The settings of a linear probe."""

    # the layers of a video encoder that are pooled, from 1, or from -1 for the last; empty selects them by its depth
    layers: tuple[int, ...] = ()
    # side in pixels to which a brightened square around the motion is resized; 0 for none, `auto` by the device
    motion_crop: int | Literal["auto"] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.motion_side and self.motion_side < MIN_SIDE:
            raise UserError(f"model.motion_crop must be 0, auto or at least {MIN_SIDE}, not {self.motion_crop}")

    @property
    def motion_side(self) -> int:
        """`motion_crop` in pixels. Until training resolves `auto`, it has the CPU's value."""
        return AUTO_MOTION_SIDES["cpu"] if self.motion_crop == AUTO else self.motion_crop

    def resolve_auto(self, device_type: str, stored: ModelConfig | None) -> Self:
        """See `ModelConfig.resolve_auto`."""
        if self.motion_crop != AUTO:
            return self
        stored_side = stored.motion_side if isinstance(stored, ProbeConfig) else 0
        return replace(self, motion_crop=stored_side or AUTO_MOTION_SIDES[device_type])

    @cached_property
    def architecture(self) -> dict[str, Any]:
        """See `ModelConfig.architecture`."""
        source = get_backbone_name(self)
        return asdict(describe_encoder(source)) if is_encoder(source) else {}


class LinearProbe(Network):
    """Clips [B,N,3,H,W] -> logits [B,`num_classes`]. Only `head` is trained."""

    backbone: Backbone

    def __init__(self, config: ProbeConfig, num_classes: int, load_pretrained: bool = True) -> None:
        super().__init__()
        self.backbone_name = get_backbone_name(config)
        self.framing = create_framing(config.motion_side, get_rgb_normalization(config))
        self.backbone = (
            create_backbone(config, 3, load_pretrained, preferred_tap_stride=16).requires_grad_(False).eval()
        )
        self.head = nn.Linear(2 * (self.backbone.tap_channels + self.backbone.channels), num_classes)

    def train(self, mode: bool = True) -> "LinearProbe":
        super().train(mode)
        self.backbone.eval()
        return self

    def embed(self, clips: Tensor) -> Tensor:
        levels = self.backbone(self.framing(clips).flatten(0, 1))
        return torch.cat([_pool_features(maps.unflatten(0, clips.shape[:2])) for maps in levels], 1)

    def describe_features(self) -> dict[str, Any]:
        return {"backbone": self.backbone_name, "timm": get_installed_version("timm"), "framing": repr(self.framing)}


def _pool_features(maps: Tensor) -> Tensor:
    """Pool `maps` [B,N,C,H,W] to their temporal mean and standard deviation, [B,2C]."""
    positions = F.layer_norm(maps.float().flatten(3).transpose(2, 3), maps.shape[2:3])
    variance = _compute_temporal_variance(positions).mean(2, keepdim=True) + VARIANCE_EPSILON
    frames = (positions * (variance / variance.sum(1, keepdim=True))[:, None]).sum(2)
    return torch.cat([frames.mean(1), (_compute_temporal_variance(frames) + 1e-8).sqrt()], 1)


def _compute_temporal_variance(values: Tensor) -> Tensor:
    """Return the variance over axis 1. `Tensor.var` is several times slower on an axis that is not the last."""
    return (values - values.mean(1, keepdim=True)).square().mean(1)


def _create_probe(config: ProbeConfig, class_count: int, input_spec: InputSpec, load_pretrained: bool) -> Network:
    if not config.architecture:
        return LinearProbe(config, class_count, load_pretrained)
    architecture = Architecture(**config.architecture)
    key, side = (
        ("model.motion_crop", config.motion_side)
        if config.motion_side
        else ("data.crop", min(input_spec.width, input_spec.height))
    )
    if side < (patch_size := architecture.config.get("patch_size", 1)):
        raise UserError(f"{key} must be at least the encoder's patch size of {patch_size}, not {side}")
    source = get_backbone_name(config) if load_pretrained and config.pretrained is True else None
    patch_layer = math.ceil(architecture.layer_count * PATCH_DEPTH)
    layers = config.layers or ((patch_layer, -1) if architecture.has_class_tokens else (patch_layer,))
    return EncoderProbe(build_encoder(architecture, layers, source), class_count, config.motion_side)


def _get_normalization(config: ProbeConfig) -> Normalization:
    return Architecture(**config.architecture).normalization if config.architecture else get_rgb_normalization(config)


def _get_data_defaults(config: ProbeConfig) -> dict[str, Any]:
    if not config.architecture:
        return {}
    architecture = Architecture(**config.architecture)
    return {
        "segments": architecture.frame_count,
        "resize": (architecture.size, architecture.size),
        "crop": architecture.size if ENCODER_TYPES[architecture.family].has_fixed_size else AUTO,
        "scales": (1.0,),
        "keep_aspect": True,
    }


PROBE_SPEC = ModelSpec(
    name="probe",
    options_type=ProbeConfig,
    create_network=_create_probe,
    get_normalization=_get_normalization,
    trainer=TrainerKind.LINEAR_PROBE,
    default_backbone="convnext_tiny.fb_in22k",
    get_data_defaults=_get_data_defaults,
)
register_model(PROBE_SPEC)
