"""The configs that an experiment compares, from the names and settings on its command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastvar.config.conversion import format_suggestion
from fastvar.experiments.papers import list_experiment_sets
from fastvar.recipes.config import Config, load_config
from fastvar.recipes.files import list_recipes, parse_overrides
from fastvar.utils.errors import UserError


@dataclass
class Variant:
    """One row of an experiment: a recipe with its overrides."""

    name: str  # unique in its experiment
    recipe: str  # a config's name, or a file
    settings: list[str]
    config: Config


def create_variants(names: Sequence[str], settings: Sequence[str]) -> list[Variant]:
    """Return the variants of `names` (sets, recipes or files), each with the `key=value` `settings` that it uses."""
    if "seed" in parse_overrides(settings):
        raise UserError("give seeds with --seeds, as in --seeds 0,1,2")
    sets = list_experiment_sets()
    variants: dict[str, Variant] = {}
    for name in names:
        if name not in sets and name not in list_recipes() and not Path(name).expanduser().is_file():
            raise UserError(
                f"there is no set, config or file named {name!r}; {format_suggestion(name, [*sets, *list_recipes()])}"
            )
        recipes, set_settings = (sets[name].configs, sets[name].settings) if name in sets else ([name], [])
        for recipe in recipes:
            overrides = [*set_settings, *settings]
            config = load_config(recipe, overrides, allow_unused=True)
            used_overrides = [text for text in overrides if config.uses_setting(*parse_overrides([text]))]
            if any((earlier.recipe, earlier.settings) == (recipe, used_overrides) for earlier in variants.values()):
                continue
            label = f"{recipe} ({name})" if recipe in variants else recipe
            variants[label] = Variant(label, recipe, used_overrides, config)
    for setting in settings:
        if not any(setting in variant.settings for variant in variants.values()):
            raise UserError(f"{setting} has no effect: none of these configs has a stream that uses it")
    return list(variants.values())
