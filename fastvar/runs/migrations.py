"""Converts the contents of stored files from earlier format versions to the current one."""

from typing import Any

from torch import Tensor

from fastvar.config.conversion import get_field_types
from fastvar.config.model import ModelConfig
from fastvar.models.registry import get_model_spec


def migrate_model_settings(settings: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the `model.*` settings of a stream in a model file of format `version`."""
    if version < 4:  # every model's options were stored
        option_names = get_field_types(get_model_spec(settings["name"]).options_type)
        settings = {name: value for name, value in settings.items() if name in option_names}
    return settings


def migrate_state_dict(tensors: dict[str, Tensor], config: ModelConfig, version: int) -> dict[str, Tensor]:
    """Return the tensors of a stream with `config`, from a model or checkpoint file of format `version`."""
    if version < 2 and config.name != "mdf":  # a ResNet with a tag, such as resnet18.tv_in1k, was a timm module
        family = getattr(config, "backbone", "").removeprefix("timm/").partition(".")[0]
        if family in ("resnet18", "resnet34", "resnet50"):
            tensors = {key.replace("backbone.net.", "backbone."): tensor for key, tensor in tensors.items()}
    return tensors
