"""A probe on a video encoder whose last blocks are then trained."""

from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from fastvar.config.conversion import require_range
from fastvar.models.backbones.factory import get_backbone_name
from fastvar.models.linear_probe import PROBE_SPEC, ProbeConfig
from fastvar.models.network import Network
from fastvar.models.registry import InputSpec, ModelSpec, TrainerKind, register_model
from fastvar.utils.errors import UserError

DEFAULT_BACKBONE = "microsoft/xclip-base-patch32"


@dataclass(kw_only=True)
class FinetuneConfig(ProbeConfig):
    """The settings of a fine-tuned encoder."""

    # blocks to train, counted back from the last of `layers`; `auto` is 2 on a CPU, and the whole encoder on a GPU
    trained_blocks: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("above 0", "model", self, "trained_blocks")


def _create_network(config: FinetuneConfig, class_count: int, input_spec: InputSpec, load_pretrained: bool) -> Network:
    if not config.architecture:
        raise UserError(
            f"model.name=finetune needs a video encoder such as {DEFAULT_BACKBONE}, not {get_backbone_name(config)}"
        )
    return PROBE_SPEC.create_network(config, class_count, input_spec, load_pretrained)


register_model(
    replace(
        cast(ModelSpec[Any], PROBE_SPEC),
        name="finetune",
        options_type=FinetuneConfig,
        create_network=_create_network,
        trainer=TrainerKind.FINETUNE,
        default_backbone=DEFAULT_BACKBONE,
        sample_cost=4.0,
    )
)
