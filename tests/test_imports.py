"""The package's layout: imports point one way, and each directory stays small."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

from fastvar.cli import COMMANDS

PACKAGE = Path(__file__).parents[1] / "fastvar"
MAX_MODULE_COUNT = 16
# A module may import from its own top-level package and from earlier layers.
LAYERS = [
    {"utils"},
    {"structures", "config", "devices"},
    {"ops"},
    {"video", "models", "metrics"},
    {"datasets", "optical_flow"},
    {"data", "denseflow", "recipes"},
    {"streams"},
    {"runs"},
    {"inference"},
    {"training", "live"},
    {"reporting", "experiments"},
    {"api"},
    {"cli"},
    {*COMMANDS, "__init__", "__main__"},
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer}


def build_import_graph():
    """Return each module's imports from fastvar, including those inside functions."""
    graph = {}
    for path in PACKAGE.rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")
        graph[module] = {name.removeprefix("fastvar.") for name in names if name.startswith("fastvar.")}
    return {module: names & graph.keys() - {module} for module, names in graph.items()}


def is_import_allowed(module, imported):
    source, target = module.partition(".")[0], imported.partition(".")[0]
    return source == target or LAYER_INDICES[target] < LAYER_INDICES[source]


def test_imports_point_to_lower_layers():
    graph = build_import_graph()
    assert not [(module, name) for module in graph for name in graph[module] if not is_import_allowed(module, name)]


def test_modules_have_no_import_cycle():
    graph = build_import_graph()
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_only_commands_are_at_the_top_of_the_package():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {*COMMANDS, "cli", "__init__", "__main__"}


def test_no_directory_exceeds_the_module_limit():
    counts = {path.parent: len(list(path.parent.glob("[!_]*.py"))) for path in PACKAGE.rglob("__init__.py")}
    assert not {directory: count for directory, count in counts.items() if count > MAX_MODULE_COUNT}
