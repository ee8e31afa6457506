"""Builds a network from its settings."""

from typing import Any

from fastvar.config.model import ModelConfig
from fastvar.models.network import Network
from fastvar.models.pretrained.state_dict_conversion import load_weights
from fastvar.models.registry import get_model_spec
from fastvar.ops.dispatch import set_kernels
from fastvar.utils.errors import UserError


def build_model(
    config: ModelConfig,
    num_classes: int,
    *,
    size: int | tuple[int, int] = 224,
    channels: int = 3,
    kernels: str = "fused",
    load_pretrained: bool = True,
    stream_name: str | None = None,
) -> Network:
    """Return the network that `config` describes, on the default device.

    Args:
        config: The `model.*` settings.
        num_classes: Number of logits.
        size: Input side, or width and height, in pixels.
        channels: Channels of a frame or a flow stack.
        kernels: "fused" or "reference".
        load_pretrained: If false, nothing is fetched and the structure is the same, for weights that follow.
        stream_name: The stream to prefer if `config.pretrained` is a run.
    """
    spec = get_model_spec(config.name)
    input_spec = spec.get_input_spec(config, channels, (size, size) if isinstance(size, int) else size)
    network = spec.create_network(config, num_classes, input_spec, load_pretrained)
    network.normalization, network.model_config = input_spec.normalization, config
    if load_pretrained and isinstance(config.pretrained, str):
        load_weights(network, config.pretrained, stream_name)
    set_kernels(network, kernels)
    return network


def create_model(
    name: str,
    num_classes: int = 101,
    pretrained: bool | str = False,
    kernels: str = "fused",
    *,
    size: int = 224,
    flow_length: int = 5,
    **settings: Any,
) -> Network:
    """Return a network that maps clips [B, N, C, H, W] to logits [B, `num_classes`].

    Args:
        name: "mcn", "flow", "mdf", "probe", "finetune", or another registered model.
        num_classes: Number of logits.
        pretrained: True for ImageNet weights, or a checkpoint's path or URL, or a run directory.
        kernels: "fused", or "reference" for PyTorch's operators only.
        size: Frame side in pixels. Of the built-in models, only MDF depends on it.
        flow_length: Flow fields in a stack, for a model that reads flow: C is 2 * `flow_length`.
        **settings: The model's other `model.*` settings, such as `backbone="resnet18"`.
    """
    for parameter, value in (("num_classes", num_classes), ("size", size), ("flow_length", flow_length)):
        if value < 1:
            raise UserError(f"{parameter} must be above 0, not {value}")
    spec = get_model_spec(name)
    channels = 2 * flow_length if spec.modality == "flow" else 3
    config = spec.create_options(pretrained=pretrained, **settings)
    return build_model(config, num_classes, size=size, channels=channels, kernels=kernels, stream_name=spec.modality)
