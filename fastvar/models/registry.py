"""The description of a model, and the registry of models by name.

Every module in `fastvar.models` is imported at the first lookup, so a new model is one file that calls
`register_model`. Until then, this module imports no PyTorch.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fastvar import models
from fastvar.config.conversion import format_suggestion, from_plain, get_field_types
from fastvar.config.model import ModelConfig
from fastvar.structures.normalization import Normalization
from fastvar.utils.errors import UserError

if TYPE_CHECKING:
    from fastvar.models.network import Network

Options = TypeVar("Options", bound=ModelConfig)

MODEL_DATA_NAMES = ("segments", "resize", "crop", "scales", "keep_aspect")  # whose defaults a model may set


class TrainerKind(Enum):
    """How a model is trained."""

    GRADIENT = auto()  # epochs of gradient descent, as `train.*` describes
    LINEAR_PROBE = auto()  # one pass that extracts features, then a closed-form fit of `Network.head`
    FINETUNE = auto()  # `LINEAR_PROBE`, then gradient descent on the head and the video encoder


@dataclass(frozen=True)
class InputSpec:
    """A network's input: clips [B, N, `channels`, `height`, `width`], scaled by `normalization`."""

    channels: int
    width: int
    height: int
    normalization: Normalization


@dataclass(frozen=True)
class ModelSpec(Generic[Options]):
    """A model that `model.name` can select.

    Attributes:
        name: The value of `model.name`.
        options_type: The dataclass of its `model.*` settings, which validates them in `__post_init__`.
        create_network: Called with the options, the class count, the `InputSpec`, and whether to fetch the weights
            that `model.pretrained=true` stands for. The structure must not depend on the last.
        get_normalization: Returns the input normalization for the options, without building a network.
        modality: The `data.modality` that it reads.
        trainer: How it is trained.
        default_backbone: What `model.backbone=auto` means, if the options have a backbone.
        validate_input: Raises `UserError` for an input that the network cannot take.
        get_data_defaults: Returns the `data.*` values that the options imply, for the names in `MODEL_DATA_NAMES`.
        sample_cost: The relative cost of training on one frame, which divides the budget of `train.epochs=auto`.
    """

    name: str
    options_type: type[Options]
    create_network: Callable[[Options, int, InputSpec, bool], "Network"]
    get_normalization: Callable[[Options], Normalization]
    modality: str = "rgb"
    trainer: TrainerKind = TrainerKind.GRADIENT
    default_backbone: str = ""
    validate_input: Callable[[InputSpec], None] = lambda input_spec: None
    get_data_defaults: Callable[[Options], dict[str, Any]] = lambda options: {}
    sample_cost: float = 1.0

    def create_options(self, **settings: Any) -> Options:
        """Return validated options from `model.*` values, keyed without that prefix."""
        option_names = get_field_types(self.options_type)
        for name in settings:
            if name not in option_names:
                raise UserError(
                    f"model.name={self.name} has no setting model.{name}; {format_suggestion(name, option_names)}"
                )
        return from_plain(self.options_type, settings | {"name": self.name}, "model.")

    def get_input_spec(self, options: Options, channels: int, size: tuple[int, int]) -> InputSpec:
        """Return the validated input for frames or flow stacks of `channels`, and a `size` of (width, height)."""
        input_spec = InputSpec(channels, *size, self.get_normalization(options))
        self.validate_input(input_spec)
        return input_spec


_MODEL_SPECS: dict[str, ModelSpec[Any]] = {}


def register_model(spec: ModelSpec[Any]) -> None:
    """Make `spec` available as `model.name=spec.name`."""
    if _MODEL_SPECS.setdefault(spec.name, spec) is not spec:
        raise ValueError(f"a model named {spec.name!r} is already registered")


def list_model_specs() -> dict[str, ModelSpec[Any]]:
    """Return every registered model, by name."""
    _import_model_modules()
    return dict(sorted(_MODEL_SPECS.items()))


def get_model_spec(name: str) -> ModelSpec[Any]:
    """Return the model registered as `name`, or raise `UserError`."""
    if name not in (specs := list_model_specs()):
        raise UserError(f"model.name must be one of {', '.join(specs)}, not {name!r}")
    return specs[name]


def list_model_options() -> list[str]:
    """Return the names of all models' `model.*` settings, without that prefix."""
    specs = list_model_specs().values()
    return list(dict.fromkeys(name for spec in specs for name in get_field_types(spec.options_type)))


@cache
def _import_model_modules() -> None:
    for module in pkgutil.walk_packages(models.__path__, f"{models.__name__}."):
        import_module(module.name)
