"""The pages that are generated from the source code."""

import re
from dataclasses import dataclass

import pytest

from docs.generate_reference import DOCS_DIRECTORY, PAGE_GENERATORS, format_settings_table
from fastvar.recipes.config import load_config
from fastvar.recipes.files import list_recipes, split_stream_prefix


@dataclass
class ExampleConfig:
    # on the lines
    # above
    sizes: tuple[int, int] = (1, 2)
    enabled: bool = True  # after the field
    undocumented: int = 0


@pytest.mark.parametrize("filename", PAGE_GENERATORS)
def test_generated_page_is_current(filename):
    assert (DOCS_DIRECTORY / filename).read_text() == PAGE_GENERATORS[filename](), (
        "run python -m docs.generate_reference"
    )


def test_settings_page_lists_every_setting_of_the_recipes():
    keys = {split_stream_prefix(key)[1] for name in list_recipes() for key in load_config(name).to_flat()}
    assert keys == {"seed", *re.findall(r"(?m)^\| `([a-z]+\.[\w.]+)` \|", (DOCS_DIRECTORY / "settings.md").read_text())}


def test_settings_table_requires_a_comment_for_each_field():
    assert format_settings_table("a", ExampleConfig, ["undocumented"]).splitlines()[2:] == [
        "| `a.sizes` | `[1, 2]` | On the lines above |",
        "| `a.enabled` | `true` | After the field |",
    ]
    with pytest.raises(ValueError, match=r"ExampleConfig\.undocumented"):
        format_settings_table("a", ExampleConfig)
