"""Merges a YAML recipe, its bases and `key=value` overrides into untyped settings by stream.

A recipe may start from another with `base: NAME_OR_FILE`. Its `model`, `data` and `train` sections apply to every
stream. Any other top-level key names a stream, whose own sections take precedence.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fastvar.config.conversion import format_suggestion, list_setting_keys
from fastvar.config.data import MODALITIES, DataConfig
from fastvar.config.training import FusionConfig, TrainConfig
from fastvar.models.registry import list_model_options
from fastvar.utils.errors import UserError
from fastvar.utils.files import get_configs_directory

STREAM_SECTIONS = ("model", "data", "train")
FUSED = "fused"  # the name of the scores of all streams together
RESERVED_NAMES = (*STREAM_SECTIONS, "fusion", "seed", "base", FUSED)

_STREAM_NAME_PATTERN = r"[a-z][a-z0-9_]{0,31}"  # stream names become file names and tensor name prefixes
_RUN_KEYS = ["seed", *list_setting_keys("fusion", FusionConfig)]
_DATA_KEYS = list_setting_keys("data", DataConfig)
_TRAIN_KEYS = list_setting_keys("train", TrainConfig)


class Setting(NamedTuple):
    """An unconverted value, and where it was written."""

    value: Any
    source: str  # the file, if any, and the key as written, for error messages


@dataclass
class Recipe:
    """The merged settings of a recipe, its bases and the overrides."""

    streams: dict[str, dict[str, Setting]] = field(default_factory=dict)  # by stream name, then `SECTION.NAME`
    run_settings: dict[str, Setting] = field(default_factory=dict)  # `seed` and `fusion.*`


def list_recipes() -> dict[str, Path]:
    """Return the built-in recipes' files, by name."""
    return {path.stem: path for path in sorted(get_configs_directory().glob("*.yaml"))}


def flatten_settings(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts, with their keys joined by dots."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def parse_overrides(overrides: Sequence[str]) -> dict[str, str]:
    """Return the values of `key=value` strings by key. The last value of a repeated key wins."""
    if isinstance(overrides, str | Mapping):
        raise UserError(f"overrides must be a list of strings such as ['train.lr=0.01'], not {overrides!r}")
    for text in overrides:
        if "=" not in text:
            raise UserError(f"{text!r} is not of the form key=value, as in train.lr=0.01; for data, use --data")
    return {key.strip(): value.strip() for key, _, value in (text.partition("=") for text in overrides)}


def split_stream_prefix(key: str) -> tuple[str | None, str]:
    """Return the stream that `key` is restricted to, or `None`, and the key without that prefix."""
    prefix, dot, remainder = key.partition(".")
    return (prefix, remainder) if dot and prefix not in RESERVED_NAMES else (None, key)


def create_unknown_key_error(key: str, source: str) -> UserError:
    """Return the error for `key`, which has no stream prefix and was written as `source`."""
    known_keys = [*(f"model.{name}" for name in list_model_options()), *_DATA_KEYS, *_TRAIN_KEYS, *_RUN_KEYS, "base"]
    path, separator, written_key = source.rpartition(": ")
    hint = f"{FUSED!r} cannot name a stream" if key.startswith(f"{FUSED}.") else format_suggestion(key, known_keys)
    return UserError(f"{path}{separator}unknown setting {written_key}; {hint}")


def read_recipe(name_or_file: str | Path, overrides: dict[str, str]) -> Recipe:
    """Return a recipe merged with its bases and `overrides`. Overrides for a stream that it lacks have no effect."""
    recipe = _read_with_bases(str(name_or_file), ())
    _merge_settings(recipe, overrides, "")
    return recipe


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects a repeated key, where PyYAML would silently drop the first value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _find_recipe(name: str, children: tuple[Path, ...]) -> Path:
    if name in list_recipes():
        return list_recipes()[name]
    path = (children[-1].parent if children else Path()) / Path(name).expanduser()
    if not path.is_file():
        location = f"{children[-1]}: " if children else ""
        raise UserError(
            f"{location}there is no config or file named {name!r}; {format_suggestion(name, list_recipes())}"
        )
    return path.resolve()


def _read_settings(path: Path) -> dict[str, Any]:
    """Return the file's settings by dotted key, without its empty sections."""
    try:
        with path.open("rb") as file:
            tree = yaml.load(file, _UniqueKeyLoader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as model:, data: and train:")
    sections = (*MODALITIES, *STREAM_SECTIONS, "fusion")
    return {
        key: value for key, value in flatten_settings(tree) if value is not None or key.split(".")[-1] not in sections
    }


def _read_with_bases(name: str, children: tuple[Path, ...]) -> Recipe:
    path = _find_recipe(name, children)
    if path in children:
        raise UserError(f"{path} is its own base")
    settings, lineage = _read_settings(path), (*children, path)
    has_base = "base" in settings
    recipe = _read_with_bases(str(settings.pop("base")), lineage) if has_base else Recipe()
    for stream_name in dict.fromkeys(filter(None, (split_stream_prefix(key)[0] for key in settings))):
        if not re.fullmatch(_STREAM_NAME_PATTERN, stream_name):
            raise UserError(
                f"{path}: {stream_name!r} cannot name a stream: expected a lowercase letter, then up to 31 lowercase "
                "letters, digits or underscores"
            )
        if base := settings.pop(f"{stream_name}.base", None):
            base_streams = _read_with_bases(str(base), lineage).streams
            if stream_name not in base_streams and len(base_streams) > 1:
                raise UserError(f"{path}: {stream_name}.base is {base}, which has no {stream_name} stream")
            recipe.streams[stream_name] = base_streams.get(stream_name, next(iter(base_streams.values())))
        elif not has_base:
            recipe.streams[stream_name] = {}
    recipe.streams = recipe.streams or {MODALITIES[0]: {}}
    stream_names = list(recipe.streams)
    _merge_settings(recipe, settings, f"{path}: ")
    for key in settings:
        if (prefix := split_stream_prefix(key)[0]) and prefix not in stream_names:
            raise UserError(
                f"{path}: {key} is for the {prefix} stream, which the base does not have; "
                f"{format_suggestion(prefix, stream_names)} To add a stream, give it a base of its own"
            )
    return recipe


def _merge_settings(recipe: Recipe, settings: dict[str, Any], location: str) -> None:
    """Update `recipe` with one file's or one command's `settings`. `model.*` keys are checked with their model."""
    for written_key in sorted(settings, key=lambda key: split_stream_prefix(key)[0] is not None):
        stream_name, key = split_stream_prefix(written_key)
        setting = Setting(settings[written_key], location + written_key)
        if written_key in _RUN_KEYS:
            recipe.run_settings[key] = setting
            continue
        if not (key.startswith("model.") or key in _DATA_KEYS or key in _TRAIN_KEYS):
            raise create_unknown_key_error(key, setting.source)
        for name, stream_settings in recipe.streams.items():
            if stream_name in (None, name):
                stream_settings[key] = setting
    if len(recipe.streams) == 1:  # unless it has a name of its own, the only stream is named after its modality
        ((name, stream_settings),) = recipe.streams.items()
        if name in MODALITIES and (modality := stream_settings.get("data.modality")) and modality.value in MODALITIES:
            recipe.streams = {modality.value: stream_settings}
