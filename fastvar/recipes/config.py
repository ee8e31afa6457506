"""A run's typed and validated settings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any

from fastvar.config.conversion import AUTO, Section, convert_value, get_field_types, list_setting_keys, to_plain
from fastvar.config.data import LAYOUT_SETTINGS, MODALITIES, DataConfig, get_split_options
from fastvar.config.model import ModelConfig
from fastvar.config.training import FusionConfig, TrainConfig
from fastvar.models.registry import MODEL_DATA_NAMES, ModelSpec, TrainerKind, get_model_spec, list_model_options
from fastvar.recipes.files import (
    FUSED,
    STREAM_SECTIONS,
    Setting,
    create_unknown_key_error,
    flatten_settings,
    parse_overrides,
    read_recipe,
    split_stream_prefix,
)
from fastvar.utils.errors import UserError

DEFAULT_MODEL = "mcn"


@dataclass
class StreamConfig:
    """The settings of one stream."""

    model: ModelConfig
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)

    @property
    def spec(self) -> ModelSpec[Any]:
        """The registered model that `model.name` selects."""
        return get_model_spec(self.model.name)

    @property
    def can_read_prepared(self) -> bool:
        """Whether `data.prepared` applies. Flow is solved from the source videos, and a probe reads each only once."""
        return not self.data.is_flow and self.spec.trainer is TrainerKind.GRADIENT

    def to_plain(self) -> dict[str, Any]:
        """Return the settings that the stream's model uses, by section."""
        sections = {name: to_plain(getattr(self, name)) for name in STREAM_SECTIONS}
        sections["train"] = {key: value for key, value in sections["train"].items() if _uses_train_key(self.model, key)}
        return sections

    def get_defaults(self) -> "StreamConfig":
        """Return the default settings of the same model."""
        return StreamConfig(self.spec.create_options())


@dataclass
class Config:
    """The streams by name, in the order of `fusion.weights`, and the settings of the whole run."""

    streams: dict[str, StreamConfig]
    fusion: FusionConfig = field(default_factory=FusionConfig)
    seed: int = 0  # seeds the initial weights, the data order and the augmentation, but not the split

    def __post_init__(self) -> None:
        if set(self.streams) == set(MODALITIES):  # the pair `fusion.weights` is (rgb, flow) in any order of declaration
            self.streams = {name: self.streams[name] for name in MODALITIES}
        stream_count = len(self.streams)
        if stream_count == 1:
            self.fusion = FusionConfig()
        elif not self.fusion.weights:
            self.fusion = replace(self.fusion, weights=(1 / stream_count,) * stream_count)
        elif len(self.fusion.weights) != stream_count:
            raise UserError(
                f"fusion.weights must be a list of {stream_count} values, for {', '.join(self.streams)}, "
                f"not {list(self.fusion.weights)}"
            )

    @property
    def data(self) -> DataConfig:
        """The first stream's `data` section, for the split settings that all streams share."""
        return next(iter(self.streams.values())).data

    def to_plain(self) -> dict[str, Any]:
        """Return the settings in the form of a recipe."""
        streams = {name: stream.to_plain() for name, stream in self.streams.items()}
        if list(streams) == [self.data.modality]:
            return {"seed": self.seed, **streams[self.data.modality]}
        return self._add_run_settings(streams)

    def to_flat(self) -> dict[str, Any]:
        """Return the settings by dotted key: `seed`, `STREAM.SECTION.NAME` and, with several streams, `fusion.NAME`."""
        return dict(
            flatten_settings(self._add_run_settings({name: stream.to_plain() for name, stream in self.streams.items()}))
        )

    def get_defaults(self) -> "Config":
        """Return the default settings of the same streams and models."""
        return Config({name: stream.get_defaults() for name, stream in self.streams.items()})

    def uses_setting(self, key: str) -> bool:
        """Return whether `key`, with or without a stream prefix, applies to any stream."""
        settings = self.to_flat()
        return key in settings or any(f"{name}.{key}" in settings for name in self.streams)

    def _add_run_settings(self, streams: dict[str, Any]) -> dict[str, Any]:
        return {"seed": self.seed, **streams, **({"fusion": to_plain(self.fusion)} if len(streams) > 1 else {})}


def get_model_scores_name(stream_names: Iterable[str]) -> str:
    """Return the name under which a whole model's scores are stored: `fused`, or that of its only stream."""
    first_name, *other_names = stream_names
    return FUSED if other_names else first_name


def load_config(name_or_file: str | Path, overrides: Sequence[str] = (), *, allow_unused: bool = False) -> Config:
    """Return the config of a built-in recipe or a YAML file.

    A file may hold settings that its models do not use, such as those of a base with another model. They are dropped.

    Args:
        name_or_file: A recipe's name, or the path of a file.
        overrides: `key=value` strings, applied after the file.
        allow_unused: Drop overrides that no stream uses too, instead of raising `UserError`.
    """
    override_values = parse_overrides(overrides)
    recipe = read_recipe(name_or_file, override_values)
    seed = recipe.run_settings.get("seed", Setting(0, "seed"))
    config = Config(
        {name: _create_stream_config(name, settings) for name, settings in recipe.streams.items()},
        _create_section(FusionConfig, "fusion", recipe.run_settings),
        convert_value(seed.value, int, seed.source),
    )
    if config.seed < 0:
        raise UserError(f"seed must be at least 0, not {config.seed}")
    for stream in config.streams.values():
        for key, value in get_split_options(config.data).items():
            if getattr(stream.data, key) != value:
                raise UserError(f"the streams share one split, so set data.{key} without a stream's name before it")
    for key in override_values:
        if not (allow_unused or config.uses_setting(key)):
            raise UserError(_describe_unused_override(key, config))
    return config


def load_split_config(name_or_file: str | Path, overrides: Sequence[str] = ()) -> DataConfig:
    """Return `load_config(name_or_file, overrides).data`, without importing PyTorch for only `data.*` overrides."""
    override_values = parse_overrides(overrides)
    if not all(key.startswith("data.") for key in override_values):
        return load_config(name_or_file, overrides).data
    return _create_section(DataConfig, "data", next(iter(read_recipe(name_or_file, override_values).streams.values())))


def parse_layout_config(overrides: Sequence[str], base: DataConfig | None = None) -> DataConfig:
    """Return `base`, or the defaults, with `overrides`: `key=value` strings that say how label files are read."""
    keys = [key for key in list_setting_keys("data", DataConfig) if key.split(".")[1] in (*LAYOUT_SETTINGS, "fps")]
    override_values = parse_overrides(overrides)
    for key in override_values:
        if key not in keys:
            raise UserError(f"{key} does not apply to a trained model; the settings that do are {', '.join(keys)}")
    values = dict(flatten_settings(to_plain(base or DataConfig()), "data.")) | override_values
    return _create_section(DataConfig, "data", {key: Setting(value, key) for key, value in values.items()})


def parse_fusion_config(overrides: Sequence[str]) -> FusionConfig:
    """Return the `fusion` section that the `key=value` strings in `overrides` describe."""
    settings = {key: Setting(value, key) for key, value in parse_overrides(overrides).items()}
    for key in settings:
        if not key.startswith("fusion."):
            raise UserError(f"--fuse trains nothing, so only fusion.* settings apply, not {key}")
        if key.removeprefix("fusion.") not in get_field_types(FusionConfig):
            raise create_unknown_key_error(key, key)
    return _create_section(FusionConfig, "fusion", settings)


def _uses_train_key(model: ModelConfig, name: str) -> bool:
    trainer = get_model_spec(model.name).trainer
    if trainer is TrainerKind.LINEAR_PROBE:
        return name == "checkpoint_minutes"
    if trainer is TrainerKind.FINETUNE and name == "keep":  # always the best
        return False
    return name != "backbone_lr" or model.pretrained is not False


def _create_section(
    section_type: type[Section],
    section: str,
    settings: dict[str, Setting],
    is_used: Callable[[str], bool] = lambda name: True,
) -> Section:
    values: dict[str, Any] = {}
    for name, field_type in get_field_types(section_type).items():
        if isinstance(field_type, type) and is_dataclass(field_type):
            values[name] = _create_section(field_type, f"{section}.{name}", settings)
        elif (setting := settings.get(f"{section}.{name}")) and is_used(name):
            values[name] = convert_value(setting.value, field_type, setting.source)
    return section_type(**values)


def _create_stream_config(name: str, settings: dict[str, Setting]) -> StreamConfig:
    option_names = list_model_options()
    for key, setting in settings.items():
        if key.startswith("model.") and key.removeprefix("model.") not in option_names:
            raise create_unknown_key_error(key, setting.source)
    settings = {"model.name": Setting(DEFAULT_MODEL, "model.name")} | settings
    spec = get_model_spec(str(settings["model.name"].value))
    model = _create_section(spec.options_type, "model", settings)
    if any(f"data.{key}" not in settings for key in MODEL_DATA_NAMES):  # never for a run's own config.yaml
        settings = _add_data_defaults(settings, spec.get_data_defaults(model))
    data = _create_section(DataConfig, "data", settings)
    train = _create_section(TrainConfig, "train", settings, lambda key: _uses_train_key(model, key))
    train.validate()
    if data.modality != spec.modality:
        raise UserError(
            f"model.name={spec.name} needs data.modality={spec.modality}, not {data.modality}; "
            "for a flow stream, --config flow sets both"
        )
    if name in MODALITIES and name != data.modality:
        raise UserError(f"the stream named {name} has data.modality={data.modality}; change one, or rename the stream")
    return StreamConfig(model, data, train)


def _add_data_defaults(settings: dict[str, Setting], defaults: dict[str, Any]) -> dict[str, Setting]:
    """Return `settings` with `defaults`. Of `data.crop` and `data.resize`, a given one sets the other."""
    crop = settings.get("data.crop")
    if defaults and crop and crop.value != AUTO:
        sides = convert_value(crop.value, get_field_types(DataConfig)["crop"], crop.source)
        defaults = defaults | {"resize": (sides, sides) if isinstance(sides, int) else sides}
    elif defaults and "data.resize" in settings:
        defaults = defaults | {"crop": AUTO}
    return {f"data.{key}": Setting(value, f"data.{key}") for key, value in defaults.items()} | settings


def _describe_unused_override(key: str, config: Config) -> str:
    stream_name, unprefixed_key = split_stream_prefix(key)
    if stream_name and stream_name not in config.streams:
        return f"{key} is for the {stream_name} stream, which this config does not have: {', '.join(config.streams)}"
    if key.startswith("fusion."):
        return f"{key} has no effect: this config has one stream"
    if unprefixed_key == "train.backbone_lr":
        return f"{key} has no effect: it applies only to a pretrained backbone that is trained by gradient descent"
    models = dict.fromkeys(stream.model.name for name, stream in config.streams.items() if stream_name in (None, name))
    return f"{key} has no effect: model.name={' or '.join(models)} does not use it"
