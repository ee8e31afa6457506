"""The examples in the README and under docs/."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
_PROGRAM = re.compile(r"(\w+=\S* +)*(fastvar|python|torchrun|make|pytest|pip) ")


@dataclass
class Example:
    location: str
    language: str  # sh, with one command as its text; python; or yaml
    text: str


def parse_examples(page):
    """Yield the `Example`s of `page`. A block without a language counts as shell if it starts like a command."""
    content = page.read_text()
    for block in _BLOCK.finditer(content):
        indent, language, text = block.groups()
        location = f"{page.name}:{content.count(chr(10), 0, block.start()) + 1}"
        if language in ("python", "yaml"):
            yield Example(location, language, re.sub(f"(?m)^{indent}", "", text))
        elif language in ("sh", "bash", "shell") or (not language and _PROGRAM.match(text.strip())):
            for command in re.split(r"\n|&&", re.sub(r"(?m)(^| )#.*|\\\n", " ", text)):
                if command.strip():
                    yield Example(location, "sh", command.strip())


def parse_quoted_commands(page):
    """Return the words of each fastvar command that is quoted in the prose of `page`. It may be incomplete."""
    prose = _BLOCK.sub("", page.read_text())
    return [shlex.split(text) for text in re.findall(r"`(?:fastvar |python -m fastvar\.)([a-z][^`]*)`", prose)]


def list_anchors(page):
    """Return the link anchors of the headings of `page`, as GitHub derives them."""
    headings = re.findall(r"(?m)^#+ (.*)", _BLOCK.sub("", page.read_text()))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
