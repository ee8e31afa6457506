"""Turns values from YAML or the command line into the types of a dataclass's fields, and back."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Final, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from fastvar.utils.errors import UserError

Section = TypeVar("Section")

AUTO: Final = "auto"  # the value of a setting that is resolved from the data set and the device

_RANGES: dict[str, Callable[[float], bool]] = {
    "above 0": lambda value: value > 0,
    "at least 0": lambda value: value >= 0,
    "at least 0 and below 1": lambda value: 0 <= value < 1,
    "above 0 and at most 1": lambda value: 0 < value <= 1,
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return the end of an error message about the unknown name `word`. A dotted name also matches by its last part."""
    known = list(known)
    last = word.rpartition(".")[2]
    matches = [name for name in known if name.rpartition(".")[2] == last] or get_close_matches(word, known, 1, 0.7)
    matches = matches or [name for name in known if last and last in name.rpartition(".")[2]]
    return f"did you mean {' or '.join(matches[:3])}?" if matches else f"the choices are {', '.join(known)}"


def convert_value(value: Any, annotation: Any, name: str) -> Any:
    """Return `value` converted to the type `annotation`. `name` is the setting's key, for the error message."""
    if isinstance(annotation, type) and is_dataclass(annotation):
        return from_plain(annotation, value, f"{name}.")
    try:
        return _convert(value, annotation)
    except (ValueError, KeyError):
        raise UserError(f"{name} must be {_describe_annotation(annotation)}, not {value!r}") from None


def get_field_types(section_type: type) -> dict[str, Any]:
    """Return the annotations of a dataclass's fields, by name."""
    annotations = get_type_hints(section_type)
    return {field.name: annotations[field.name] for field in fields(section_type)}


def list_setting_keys(section: str, section_type: type) -> list[str]:
    """Return the dotted keys of the dataclass `section_type`, and of those nested in it, with the prefix `section`."""
    keys = []
    for name, field_type in get_field_types(section_type).items():
        key = f"{section}.{name}"
        keys += (
            list_setting_keys(key, field_type) if isinstance(field_type, type) and is_dataclass(field_type) else [key]
        )
    return keys


def require_range(expected: str, section_name: str, section: object, *names: str) -> None:
    """Raise `UserError` unless the fields `names` of `section` are in the range `expected`, such as "above 0"."""
    for name in names:
        value = getattr(section, name)
        if value != AUTO and not all(map(_RANGES[expected], value if isinstance(value, tuple) else [value])):
            raise UserError(f"{section_name}.{name} must be {expected}, not {to_plain(value)}")


def from_plain(section_type: type[Section], values: Mapping[str, Any], key_prefix: str = "") -> Section:
    """Return the dataclass with `values` converted to its fields' types. Errors name a key with `key_prefix`."""
    field_types = get_field_types(section_type)
    return section_type(
        **{key: convert_value(value, field_types[key], key_prefix + key) for key, value in values.items()}
    )


def to_plain(value: Any) -> Any:
    """Return `value` with its dataclasses and tuples as the dicts and lists that YAML and JSON hold."""
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    return [to_plain(item) for item in value] if isinstance(value, tuple | list) else value


def _convert(value: Any, annotation: Any) -> Any:
    origin, options = get_origin(annotation), get_args(annotation)
    if origin in (UnionType, Union):
        for option in sorted(options, key=lambda option: option is str):  # any text would pass as a str
            try:
                return _convert(value, option)
            except (ValueError, KeyError):
                continue
        raise ValueError
    if origin is Literal:
        return {str(option): option for option in options}[str(value)]
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else str(value).strip("[]()").replace(",", " ").split()
        annotations = [options[0]] * len(items) if options[-1] is ... else options
        return tuple(_convert(item, annotation) for item, annotation in zip(items, annotations, strict=True))
    if annotation is NoneType:
        return {"none": None, "null": None}[str(value).lower()]
    if annotation is bool:
        return _BOOLEANS[str(value).lower()]
    if value is None or value == "" or isinstance(value, bool | list | dict):
        raise ValueError
    converted = annotation(str(value))
    if annotation is float and not math.isfinite(converted):
        raise ValueError
    return converted


def _describe_annotation(annotation: Any) -> str:
    origin, options = get_origin(annotation), get_args(annotation)
    if origin in (UnionType, Union):
        return ", or ".join(map(_describe_annotation, options))
    if origin is Literal:
        return ("one of " if len(options) > 1 else "") + ", ".join(map(str, options))
    if origin is tuple:
        count = "" if options[-1] is ... else f"{len(options)} "
        return f"a list of {count}values, separated by commas, each {_describe_annotation(options[0])}"
    return _TYPE_DESCRIPTIONS[annotation]
