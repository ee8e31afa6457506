"""The `model.*` settings that models share. Each model's module adds its own in a subclass."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from fastvar.config.conversion import require_range


@dataclass(kw_only=True)
class ModelConfig:
    """The settings of every model."""

    name: str  # the model: `mcn`, `flow`, `mdf`, `probe`, `finetune` or another registered name
    pretrained: bool | str = (
        True  # true for the backbone's own weights, false for none, or a checkpoint, a URL or a run
    )

    def __post_init__(self) -> None:
        """Raise `UserError` for an invalid value."""

    @cached_property
    def architecture(self) -> dict[str, Any]:
        """The description of a pretrained encoder that the settings name, as JSON values, or empty without one.

        It is fetched on first use. Loading a model file assigns the stored one instead.
        """
        return {}

    def resolve_auto(self, device_type: str, stored: "ModelConfig | None") -> Self:
        """Return the settings for training on `device_type`, or for resuming a run that has the `stored` ones."""
        return self

    def describe_auto(self) -> str:
        """Return a sentence for the plan about a choice that `resolve_auto` makes, or an empty string."""
        return ""


@dataclass(kw_only=True)
class BackboneModelConfig(ModelConfig):
    """The settings of a model that is built on an image network."""

    backbone: str = "auto"  # the image network: a timm name or `bninception`; `auto` is the model's default
    width: float = 1.0  # factor on the channel counts of the layers that have no pretrained weights

    def __post_init__(self) -> None:
        require_range("above 0", "model", self, "width")
