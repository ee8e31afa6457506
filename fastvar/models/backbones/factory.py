"""Backbones by name, and their ImageNet weights."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fastvar.config.model import BackboneModelConfig, ModelConfig
from fastvar.models.backbones.base import Backbone, Branch, keep_tap
from fastvar.models.backbones.bninception import IMAGENET_URL, BNInception
from fastvar.models.backbones.convnext import CONVNEXTS, ConvNeXt, convert_hub_keys
from fastvar.models.backbones.resnet import RESNETS, ResNet
from fastvar.models.pretrained.weight_files import fetch_published_weights
from fastvar.models.registry import get_model_spec
from fastvar.ops.linear import convert_linear_layers
from fastvar.structures.normalization import Normalization
from fastvar.utils.dependencies import import_timm
from fastvar.utils.errors import UserError

DEFAULT_TAG = "a1_in1k"  # of a ResNet's weights on the hub
HUB_BACKBONE = "resnet18.tv_in1k"  # of the fused backbones on the hub, the nearest to BN-Inception in size
_RA4_NORMALIZATION = Normalization((127.5,) * 3, (127.5,) * 3)  # of timm's weights with the tags ra4_*
_NO_WEIGHTS_HINT = (
    "Give a local checkpoint with model.pretrained=PATH, or train from scratch with model.pretrained=false"
)


@dataclass(kw_only=True)
class HTSNetStreamConfig(BackboneModelConfig):
    """The settings of a model whose default backbone is BN-Inception, which has no weights on the hub."""

    @property
    def uses_hub_substitute(self) -> bool:
        """Whether `model.backbone=auto` stands for `HUB_BACKBONE`."""
        return self.backbone == "auto" and self.pretrained is True

    def resolve_auto(self, device_type: str, stored: ModelConfig | None) -> Self:
        """See `ModelConfig.resolve_auto`. The run stores the name, so that it holds with another `pretrained`."""
        return replace(self, backbone=HUB_BACKBONE) if self.uses_hub_substitute else self

    def describe_auto(self) -> str:
        """See `ModelConfig.describe_auto`."""
        if not self.uses_hub_substitute:
            return ""
        return (
            f"model.backbone=auto takes {HUB_BACKBONE}, whose weights are on the hub; "
            "the paper's is model.backbone=bninception."
        )


def fetch_hub_weights(name: str) -> dict[str, Tensor]:
    """Return the weights of the timm model `name` from the Hugging Face hub, or offline from its cache."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(f"timm/{name}", "model.safetensors")
        return load_file(cached if isinstance(cached, str) else hf_hub_download(f"timm/{name}", "model.safetensors"))
    except Exception as error:  # the hub client's errors share no base class
        reason = str(error).strip().split("\n")[0]
        raise UserError(
            f"could not get the weights timm/{name} from huggingface.co ({reason}). {_NO_WEIGHTS_HINT}"
        ) from error


def widen_first_convolution(weight: Tensor, channels: int) -> Tensor:
    """Return `weight` [K,3,H,W] as [K,`channels`,H,W], with the mean of the color filters in every input channel."""
    return weight.mean(1, keepdim=True).repeat(1, channels, 1, 1)


def _create_backbone_error(name: str, error: Exception) -> UserError:
    return UserError(f"model.backbone={name}: {error}. Use bninception, or a timm name such as resnet18")


class TimmBackbone(Backbone):
    """Any timm model that has maps at strides 8 and 32. It runs on PyTorch's own operators.

    Images are resized for a model that takes only one size.
    """

    def __init__(self, name: str, in_channels: int, tap_stride: int = 8) -> None:
        timm = import_timm(name)
        super().__init__()
        try:
            net: Any = timm.create_model(name, features_only=True, in_chans=in_channels)
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            raise _create_backbone_error(name, error) from error
        self.net = net.to(memory_format=torch.channels_last)
        convert_linear_layers(net)
        strides, widths = net.feature_info.reduction(), net.feature_info.channels()
        if 8 not in strides or strides[-1] != 32 or getattr(self.net, "output_fmt", "NCHW") != "NCHW":
            raise UserError(f"model.backbone={name} does not give convolutional maps at strides 8 and 32; try resnet18")
        self.tap = strides.index(tap_stride if tap_stride in strides else 8)
        self.tap_channels, self.channels = widths[self.tap], widths[-1]
        settings = net.pretrained_cfg
        self.fixed_size = tuple(settings["input_size"][1:]) if settings.get("fixed_input_size") else None
        self._is_accepted_by_size: dict[tuple[int, ...], bool] = {}

    def forward(self, images: Tensor, branch: Branch = keep_tap) -> tuple[Tensor, Tensor]:
        if self.fixed_size and not self._accepts_size(images):
            images = nn.functional.interpolate(images, self.fixed_size, mode="bilinear")
        maps = self.net(images)
        return branch(maps[self.tap]), maps[-1]

    def _accepts_size(self, images: Tensor) -> bool:
        """Return whether the network runs on the size of `images`. Some that declare a fixed size take others too."""
        size = tuple(images.shape[-2:])
        if size not in self._is_accepted_by_size:
            modes = {module: module.training for module in self.net.modules()}
            try:
                with torch.no_grad():
                    self.net.eval()(images[:1])
                self._is_accepted_by_size[size] = True
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, AssertionError):
                self._is_accepted_by_size[size] = False
            finally:
                for module, is_training in modes.items():
                    module.training = is_training
        return self._is_accepted_by_size[size]


def fetch_timm_weights(name: str) -> dict[str, Tensor]:
    """Return the pretrained weights of the timm model `name`, with the keys of `TimmBackbone`."""
    timm = import_timm(name)
    try:
        return timm.create_model(name, features_only=True, pretrained=True).state_dict(prefix="net.")
    except Exception as error:
        raise UserError(f"could not get the weights of {name} ({error}). {_NO_WEIGHTS_HINT}") from error


def get_timm_normalization(name: str) -> Normalization:
    """Return the input normalization of the weights of the timm model `name`."""
    import timm

    try:
        # A name such as hf-hub:OWNER/MODEL is not in timm's table.
        table_entry = timm.get_pretrained_cfg(name)
        model: Any = None if table_entry else timm.create_model(name)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise _create_backbone_error(name, error) from error
    settings = vars(table_entry) if table_entry else model.pretrained_cfg
    mean, std = (tuple(255 * value for value in settings[key]) for key in ("mean", "std"))
    return Normalization(mean, std)


def get_backbone_name(config: BackboneModelConfig) -> str:
    """Return `model.backbone`, with `auto` resolved to the model's default."""
    if isinstance(config, HTSNetStreamConfig) and config.uses_hub_substitute:
        return HUB_BACKBONE
    return (
        get_model_spec(config.name).default_backbone
        if config.backbone == "auto"
        else config.backbone.removeprefix("timm/")
    )


def get_backbone_type(config: BackboneModelConfig) -> type[Backbone]:
    """Return the class that implements `model.backbone`."""
    name = get_backbone_name(config)
    family, _, tag = name.partition(".")
    if name == "bninception":
        return BNInception
    if family in RESNETS:
        return ResNet
    # Other publishers' ConvNeXt weights may expect another normalization.
    return ConvNeXt if family in CONVNEXTS and tag.startswith("fb_") else TimmBackbone


def get_rgb_normalization(config: BackboneModelConfig) -> Normalization:
    """Return the normalization of frames that `model.backbone` expects."""
    name, backbone_type = get_backbone_name(config), get_backbone_type(config)
    if backbone_type is TimmBackbone:
        return get_timm_normalization(name)
    return _RA4_NORMALIZATION if name.partition(".")[2].startswith("ra4_") else backbone_type.normalization


def create_backbone(
    config: BackboneModelConfig, in_channels: int, load_pretrained: bool, preferred_tap_stride: int = 8
) -> Backbone:
    """Return the backbone that `config` names.

    Args:
        config: The model's settings.
        in_channels: Input channels.
        load_pretrained: Whether to fetch ImageNet weights if `config.pretrained` is true.
        preferred_tap_stride: Stride of the intermediate feature map. BN-Inception and the ResNets have only 8.
    """
    name, backbone_type = get_backbone_name(config), get_backbone_type(config)
    family, _, tag = name.partition(".")
    uses_imagenet = config.pretrained is True
    width = 1.0 if uses_imagenet or tag not in ("", DEFAULT_TAG) else config.width
    backbone: Backbone
    if backbone_type is BNInception:
        backbone = BNInception(in_channels, width)
    elif backbone_type is ResNet:
        backbone = ResNet(family, in_channels, width)
    elif backbone_type is ConvNeXt:
        backbone = ConvNeXt(family, in_channels, preferred_tap_stride)
    else:
        backbone = TimmBackbone(name, in_channels, preferred_tap_stride)
    if uses_imagenet and load_pretrained:
        _load_imagenet_weights(backbone, _fetch_imagenet_weights(backbone, name), in_channels)
    elif not isinstance(backbone, TimmBackbone):
        init_xavier(backbone)
    return backbone


def _fetch_imagenet_weights(backbone: Backbone, name: str) -> dict[str, Tensor]:
    if isinstance(backbone, TimmBackbone):
        return fetch_timm_weights(name)
    if isinstance(backbone, BNInception):
        return backbone.convert_public_weights(fetch_published_weights(IMAGENET_URL))
    weights = fetch_hub_weights(name if "." in name else f"{name}.{DEFAULT_TAG}")
    return convert_hub_keys(weights) if isinstance(backbone, ConvNeXt) else weights


def _load_imagenet_weights(backbone: Backbone, weights: dict[str, Tensor], in_channels: int) -> None:
    state = backbone.state_dict()
    weights = {key: weights[key] for key in state}
    for key, value in state.items():  # RepVGG and MobileOne have several convolutions that read the input
        if value.dim() == 4 and (weights[key].shape[1], value.shape[1]) == (3, in_channels) and in_channels != 3:
            weights[key] = widen_first_convolution(weights[key], in_channels)
    backbone.load_state_dict(weights)


def init_xavier(module: nn.Module) -> None:
    """Give every convolution and linear layer of `module` Xavier-uniform weights and a zero bias."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
