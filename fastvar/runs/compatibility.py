"""Lets a command resume its run after a release adds settings. A new setting's default is the old behavior."""

from collections.abc import Sequence
from dataclasses import replace

import yaml

from fastvar.recipes.config import Config
from fastvar.recipes.files import flatten_settings, parse_overrides, split_stream_prefix
from fastvar.runs.run_directory import RunDirectory
from fastvar.utils.console import print_notice


def reset_missing_settings(run: RunDirectory, config: Config, overrides: Sequence[str]) -> Config:
    """Return `config` without its recipe's use of settings that are newer than `run`. Those in `overrides` remain."""
    override_keys = parse_overrides(overrides).keys()
    settings, defaults = config.to_flat(), config.get_defaults().to_flat()
    reset_keys = [
        key
        for key in _find_missing_settings(run)
        if key in settings and settings[key] != defaults[key] and not override_keys & {key, split_stream_prefix(key)[1]}
    ]
    streams = dict(config.streams)
    for stream_name, section, name in (key.split(".")[:3] for key in reset_keys):
        stream = streams[stream_name]
        default = getattr(getattr(stream.get_defaults(), section), name)
        streams[stream_name] = replace(stream, **{section: replace(getattr(stream, section), **{name: default})})
    if reset_keys:
        print_notice(
            f"{run.path} predates {', '.join(reset_keys)} and keeps the earlier behavior; a new --out uses the "
            "recipe's."
        )
    return replace(config, streams=streams)


def find_omitted_settings(run: RunDirectory, config: Config) -> list[str]:
    """Return the keys to omit when `config` replaces that of `run`, so that they stay recognizable as newer."""
    settings, defaults = config.to_flat(), config.get_defaults().to_flat()
    return [key for key in _find_missing_settings(run) if key in settings and settings[key] == defaults[key]]


def _find_missing_settings(run: RunDirectory) -> list[str]:
    """Return the keys, as `STREAM.SECTION.NAME`, that did not exist when `run` wrote its config."""
    if not (run.has_record() and run.config.exists()):
        return []
    keys = [key for key in run.read_config().to_flat() if split_stream_prefix(key)[0]]
    stored_keys = dict(flatten_settings(yaml.safe_load(run.config.read_bytes()))).keys()
    return [key for key in keys if not stored_keys & {key, split_stream_prefix(key)[1]}]
