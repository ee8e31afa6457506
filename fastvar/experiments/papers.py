"""The named sets of experiments, and their published results."""

from dataclasses import dataclass, field
from functools import cache
from statistics import mean
from typing import Any

import yaml

from fastvar.utils.files import get_configs_directory


@dataclass(frozen=True)
class ExperimentSet:
    """Recipes to compare: a description, their names, and `key=value` settings for all of them."""

    about: str
    configs: list[str]
    settings: list[str] = field(default_factory=list)


@cache
def _read_yaml(name: str) -> dict[str, Any]:
    return yaml.safe_load((get_configs_directory() / "experiments" / name).read_bytes())


def list_experiment_sets() -> dict[str, ExperimentSet]:
    """Return the built-in sets, by name."""
    return {name: ExperimentSet(**fields) for name, fields in _read_yaml("sets.yaml").items()}


def list_published_datasets() -> list[str]:
    """Return the names of the data sets that have published results."""
    return list(_read_yaml("published.yaml"))


def identify_dataset(classes: list[str]) -> str | None:
    """Return the published data set that has exactly `classes`, or `None`."""
    for name, dataset in _read_yaml("published.yaml").items():
        if len(classes) == dataset["classes"] and dataset["known_by"] in classes:
            return name
    return None


def get_published_top1(dataset: str, config: str, splits: list[int]) -> dict[str, Any] | None:
    """Return the mean published `top1` of the recipe `config`, as a fraction, and the `splits` that it covers.

    The mean is over the published ones among `splits`, or else over all published splits.
    """
    top1_by_split = _read_yaml("published.yaml")[dataset]["top1"].get(config)
    if not top1_by_split:
        return None
    common_splits = [split for split in splits if split in top1_by_split] or list(top1_by_split)
    return {"top1": mean(top1_by_split[split] for split in common_splits) / 100, "splits": common_splits}
