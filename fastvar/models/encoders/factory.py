"""Video encoders by hub name, directory, timm name or registered name."""

from collections.abc import Sequence
from pathlib import Path

from fastvar.models.encoders.base import Architecture, VideoEncoder
from fastvar.models.encoders.hub import CONFIG_FILE, read_hub_config
from fastvar.models.encoders.vjepa2 import VJepa2Encoder
from fastvar.models.encoders.wrapped import REGISTERED_ENCODERS, RegisteredEncoder, TimmEncoder, TransformersEncoder
from fastvar.models.encoders.xclip import XClipEncoder
from fastvar.utils.errors import UserError

_HUB_TYPES: dict[str, type[VideoEncoder]] = {  # by the model_type in config.json
    "xclip": XClipEncoder,
    "xclip_vision_model": XClipEncoder,
    "vjepa2": VJepa2Encoder,
    **dict.fromkeys(TransformersEncoder.MODEL_TYPES, TransformersEncoder),
}
ENCODER_TYPES = _HUB_TYPES | {"timm": TimmEncoder, "registered": RegisteredEncoder}


def is_encoder(source: str) -> bool:
    """Return whether `source`, a value of `model.backbone`, names a video encoder."""
    return source in REGISTERED_ENCODERS or _has_hub_format(source) or source.startswith(TimmEncoder.NAME_PREFIXES)


def _has_hub_format(source: str) -> bool:
    is_timm_source = source.startswith(("hf-hub:", "hf_hub:", "local-dir:"))
    return not is_timm_source and ("/" in source or (Path(source).expanduser() / CONFIG_FILE).is_file())


def describe_encoder(source: str) -> Architecture:
    """Return the architecture of `source`, for which `is_encoder` is true."""
    if source in REGISTERED_ENCODERS:
        return RegisteredEncoder.describe_source(source)
    if not _has_hub_format(source):
        return TimmEncoder.describe_source(source)
    if (model_type := read_hub_config(source).get("model_type")) not in _HUB_TYPES:
        raise UserError(
            f"model.backbone={source} has the model_type {model_type!r}, which is not one of {', '.join(_HUB_TYPES)}. "
            "For an image ViT, give its timm name; for any other module, call fastvar.register_encoder"
        )
    return _HUB_TYPES[model_type].describe_source(source)


def build_encoder(architecture: Architecture, layers: Sequence[int], source: str | None) -> VideoEncoder:
    """Return a frozen encoder with the weights of `source`, or with random weights for None.

    `layers` count from 1, or backwards from -1 for the last.
    """
    layer_count = architecture.layer_count
    if not layers or not all(1 <= abs(layer) <= layer_count for layer in layers):
        raise UserError(
            f"model.layers must list layers from 1 to {layer_count}, or from -1 for the last, not {list(layers)}"
        )
    layers = sorted({layer if layer > 0 else layer_count + 1 + layer for layer in layers})
    return ENCODER_TYPES[architecture.family].create(architecture, layers, source).requires_grad_(False).eval()


def load_encoder(source: str, layers: Sequence[int] = (-1,)) -> VideoEncoder:
    """Return the frozen, pretrained encoder `source`, which outputs the tokens of `layers`."""
    return build_encoder(describe_encoder(source), layers, source)
