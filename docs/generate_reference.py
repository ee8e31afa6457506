"""Writes docs/settings.md and docs/api.md from the source code: `python -m docs.generate_reference`.

A setting is described by the comment after its dataclass field, or by the comment lines directly above it.
"""

import ast
import dataclasses
import inspect
import json
import re
import textwrap
import typing
from pathlib import Path
from pkgutil import resolve_name

import fastvar
from fastvar.config.data import DataConfig
from fastvar.config.model import BackboneModelConfig
from fastvar.config.training import FusionConfig, TrainConfig
from fastvar.models.backbones.factory import get_backbone_name
from fastvar.models.registry import list_model_specs

DOCS_DIRECTORY = Path(__file__).parent
NOTICE = "<!-- Generated from the source code by python -m docs.generate_reference -->"
SETTINGS_INTRODUCTION = """\
Give a setting as `SECTION.KEY=VALUE` on the command line, or in a [recipe](training.md#configs). The defaults
below apply where the recipe sets nothing; a run's `config.yaml` has the values that it used.
`seed`, 0 by default, is the only key outside a section."""
ENVIRONMENT_VARIABLES = """\
## Environment variables

| Variable | Default | Meaning |
|---|---|---|
| `FASTVAR_CACHE` | `~/.cache/fastvar` | The cache directory. It can be deleted whenever fastvar is not running |
| `FASTVAR_CACHE_GB` | A third of the free disk space | The size limit of [the cache](flow.md#the-cache), in GB |"""
API_INTRODUCTION = """\
The public names are those on this page and in the manual's examples. Any other may change between releases.
In shapes, B is the batch size, N or T the frames or flow stacks of a clip, C the channels,
H and W the size in pixels, and K the classes or a layer's output channels."""
API_SECTIONS = {
    "The `fastvar` module": [f"fastvar.{name}" for name in sorted(fastvar.__all__, key=lambda name: name[0].isupper())],
    "Returned objects": [
        "fastvar.inference.recognizer.Recognizer",
        "fastvar.inference.recognizer.Prediction",
        "fastvar.structures.timeline.Segment",
        "fastvar.inference.live_detector.LiveDetector",
        "fastvar.inference.live_detector.LiveEvent",
        "fastvar.structures.samples.Problem",
        "fastvar.training.public_loader.DatasetLoader",
    ],
    "Layers and kernels": [
        "fastvar.ops.autotune.tune_kernels",
        "fastvar.ops.dispatch.set_kernels",
        "fastvar.ops.convolution.convolve",
        "fastvar.ops.stem3d.stem3d",
        "fastvar.ops.md3d.split_filters",
        "fastvar.ops.linear.Linear",
    ],
    "Adding a model": ["fastvar.models.registry.register_model", "fastvar.models.registry.ModelSpec"],
}


def parse_definition(definition):
    """Return the syntax tree and the source lines of a class or a function."""
    source = textwrap.dedent(inspect.getsource(definition))
    return ast.parse(source).body[0], source.splitlines()


def read_field_comments(dataclass_type):
    """Return the comment of each field of `dataclass_type`, by name. It is empty for a field without one."""
    comments = {}
    for base in filter(dataclasses.is_dataclass, reversed(dataclass_type.__mro__)):
        tree, lines = parse_definition(base)
        for field in (node for node in tree.body if isinstance(node, ast.AnnAssign)):
            first_index = field.lineno - 1
            while lines[first_index - 1].lstrip().startswith("#"):
                first_index -= 1
            parts = [line.partition("# ")[2] for line in lines[first_index : field.end_lineno]]
            comments[field.target.id] = " ".join(filter(None, parts))
    return comments


def format_value(value):
    return f"`{value if isinstance(value, str) else json.dumps(value).replace(chr(34), '')}`"


def format_settings_table(section, dataclass_type, omitted_names=()):
    """Return the table of the fields of `dataclass_type`. Raises ValueError for a field without a comment."""
    comments, field_types = read_field_comments(dataclass_type), typing.get_type_hints(dataclass_type)
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for field in dataclasses.fields(dataclass_type):
        if field.name in omitted_names:
            continue
        if dataclasses.is_dataclass(field_types[field.name]):
            rows += format_settings_table(f"{section}.{field.name}", field_types[field.name]).splitlines()[2:]
            continue
        if not (meaning := comments[field.name]):
            raise ValueError(f"{dataclass_type.__name__}.{field.name} needs a comment that describes it")
        if typing.get_origin(field_types[field.name]) is typing.Literal:
            meaning += f". One of {', '.join(map(format_value, typing.get_args(field_types[field.name])))}"
        default = "" if field.default is dataclasses.MISSING else format_value(field.default)
        rows.append(f"| `{section}.{field.name}` | {default} | {meaning[0].upper()}{meaning[1:]} |")
    return "\n".join(rows)


def create_settings_page():
    parts = [
        "# Settings",
        NOTICE,
        SETTINGS_INTRODUCTION,
        "## Model",
        format_settings_table("model", BackboneModelConfig),
    ]
    shared_names = read_field_comments(BackboneModelConfig).keys()
    for name, spec in list_model_specs().items():
        if spec.options_type.__module__.startswith("fastvar."):  # the process may have registered other models
            hub_backbone = get_backbone_name(spec.create_options(pretrained=True))
            exception = f", or `{hub_backbone}` with `model.pretrained=true`" * (hub_backbone != spec.default_backbone)
            parts += [f"### `model.name={name}`", f"Its default backbone is `{spec.default_backbone}`{exception}."]
            if read_field_comments(spec.options_type).keys() - shared_names:
                parts.append(format_settings_table("model", spec.options_type, shared_names))
    for section, dataclass_type in {"data": DataConfig, "train": TrainConfig, "fusion": FusionConfig}.items():
        parts += [
            f"## {section.title()}",
            inspect.getdoc(dataclass_type),
            format_settings_table(section, dataclass_type),
        ]
    return "\n\n".join([*parts, ENVIRONMENT_VARIABLES]) + "\n"


def format_docstring(tree):
    """Return the docstring of `tree` as Markdown, with each entry of a section such as `Args:` as a list item."""
    text = re.sub(r"\n {8,}", " ", ast.get_docstring(tree) or "")
    text = re.sub(r"(?m)^Args:$", "Parameters:", text)
    text = re.sub(r"(?m)^(\w+:)\n", r"\1\n\n", text)
    text = re.sub(r"(?m)^    ([\w*]+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^    ", "", text)


def format_signature(name, function_tree):
    arguments = re.sub(r"^self(, )?", "", ast.unparse(function_tree.args)).replace("=", " = ")
    returns = f" -> {ast.unparse(function_tree.returns)}" if function_tree.returns else ""
    return f"{name}({arguments}){returns.removesuffix(' -> None')}"


def format_definition(path, is_constructible):
    """Return the section of the class or function `path`. `is_constructible` adds a class's constructor."""
    definition = resolve_name(path)
    tree, _ = parse_definition(definition)
    name = path.rpartition(".")[2]
    if not (docstring := format_docstring(tree)):
        raise ValueError(f"{path} needs a docstring")
    parts = [f"### `{path if is_constructible else name}`"]
    if isinstance(tree, ast.FunctionDef):
        return "\n\n".join([*parts, f"`{format_signature(name, tree)}`", docstring])
    methods = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if is_constructible and "__init__" in methods:
        parts.append(f"`{format_signature(name, methods['__init__'])}`")
    parts.append(docstring)
    if dataclasses.is_dataclass(definition) and "Attributes:" not in docstring:
        comments = read_field_comments(definition).items()
        parts.append("\n".join(f"- `{field}`{': ' if comment else ''}{comment}" for field, comment in comments))
    for method_name, method in methods.items():
        if not method_name.startswith("_") and (
            not is_constructible or (method_name == "forward" and ast.get_docstring(method))
        ):
            is_property = isinstance(getattr(definition, method_name), property)
            signature = method_name if is_property else format_signature(method_name, method)
            parts += filter(None, [f"**`{signature}`**", format_docstring(method)])
    return "\n\n".join(parts)


def create_api_page():
    parts = ["# Python API", NOTICE, API_INTRODUCTION]
    for title, paths in API_SECTIONS.items():
        parts += [f"## {title}", *(format_definition(path, title != "Returned objects") for path in paths)]
    return "\n\n".join(parts) + "\n"


PAGE_GENERATORS = {"settings.md": create_settings_page, "api.md": create_api_page}

if __name__ == "__main__":
    for filename, create_page in PAGE_GENERATORS.items():
        (DOCS_DIRECTORY / filename).write_text(create_page())
