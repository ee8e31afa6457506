"""Runs every example of the manual, page by page and in order, on generated videos and with tiny models."""

import ast
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.run import get_args_parser

import fastvar
from fastvar.cli import COMMANDS, create_command_parser
from fastvar.experiments.variants import create_variants
from fastvar.recipes.config import load_config
from tests.docs.inputs import TINY_SETTINGS, ExampleInputs, apply_tiny_settings
from tests.docs.pages import PAGES, ROOT, list_anchors, parse_examples, parse_quoted_commands

# What is parsed but not run, and why. A command under torchrun is run, in one process.
SKIPPED_COMMANDS = {
    r" --gpus ": "needs GPUs",
    r" (\w+://|/dev/|- ).*--live": "needs a camera or standard input; see tests/live",
    r"^srun |\$\(scontrol ": "needs Slurm",
    r" \.\.\.$": "stands for the options of the line before",
    r"^(pip install|source) ": "installs; see tests/test_package.py",
    r"^(make|pytest) ": "runs these tests, the benchmarks or the demo",
    r"^python -m benchmarks\.accuracy": "trains on real videos for minutes; see tests/test_benchmark_results.py",
    r"^export ": "only sets a variable",
}
OUTPUT_OPTIONS = ("--out", "-o", "--annotate", "--preview", "--scores", ">")
COMMANDS_WITH_SETTINGS = ("train", "experiment", "scan", "prepare")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return ExampleInputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path / ".cache"))  # the demo set here is not the real one
    monkeypatch.setattr("fastvar.datasets.demo.VIDEOS", {"train": 3, "test": 1})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    create_model, loader, train_model = fastvar.create_model, fastvar.loader, fastvar.train_model
    tiny_options = {
        "pretrained": False,
        "width": float(TINY_SETTINGS["model.width"]),
        "size": int(TINY_SETTINGS["data.crop"]),
    }
    monkeypatch.setattr(
        fastvar, "create_model", lambda *names, **options: create_model(*names, **options | tiny_options)
    )
    monkeypatch.setattr(
        fastvar,
        "loader",
        lambda *names, overrides=(), **options: loader(*names, overrides=apply_tiny_settings(overrides), **options),
    )

    def train_tiny_probe(*names, overrides=(), **options):
        settings = [word for word in apply_tiny_settings(overrides) if not word.startswith("train.")]
        return train_model(*names, overrides=settings, **options)

    monkeypatch.setattr(fastvar, "train_model", train_tiny_probe)
    mlflow = SimpleNamespace(start_run=nullcontext, log_metrics=lambda metrics, step: None)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)


@pytest.fixture
def run_page(working_directory, inputs, run_command, request):
    """A function that runs the examples of a page."""

    def run(page):
        side = int(TINY_SETTINGS["data.crop"])
        names = {"fastvar": fastvar, "torch": torch, "clips": torch.randn(2, 3, 3, side, side)}
        names["frames"] = torch.randint(256, (3, side, side), dtype=torch.uint8)
        runners = {
            "sh": partial(run_shell, inputs=inputs, run_command=run_command, pytest_config=request.config),
            "python": partial(run_python, inputs=inputs, names=names),
            "yaml": run_recipe,
        }
        for example in parse_examples(page):
            try:
                runners[example.language](example.text)
            except (Exception, SystemExit) as error:
                raise AssertionError(f"{example.location}: {example.text}\n{error!r}") from error

    return run


def run_recipe(text):
    Path("recipe.yaml").write_text(text)
    load_config("recipe.yaml")


def run_python(text, inputs, names):
    tree = ast.parse(text)
    inputs.create_files(str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant))
    exec(compile(tree, "example", "exec"), names)


def run_shell(text, inputs, run_command, pytest_config):
    words = shlex.split(re.sub(r'"\$SLURM_\w+"', "1", text).removeprefix("srun ").removesuffix(" ..."))
    is_runnable = not any(re.search(pattern, text) for pattern in SKIPPED_COMMANDS)
    words = [word for previous, word in pairwise(["", *words]) if ">" not in (previous, word)]
    if words[0] == "torchrun":
        launch = get_args_parser().parse_args(words[1:])
        words = ["python", "-m", launch.training_script, *launch.training_script_args]
    if words[:2] == ["python", "-m"] and words[2].partition(".")[0] == "fastvar":
        words = [*words[2].split("."), *words[3:]]
    inputs.create_files(word.split("=")[-1] for previous, word in pairwise(words) if previous not in OUTPUT_OPTIONS)
    match words:
        case ["fastvar", name, *arguments]:
            validate_arguments(name, arguments)
            if is_runnable:
                single_run_options = ["--splits", "1", "--seeds", "0"] if name == "experiment" else []
                status, _, errors = run_command(
                    name,
                    *(apply_tiny_settings(arguments) if accepts_settings(words) else arguments),
                    *single_run_options,
                )
                assert status == 0, errors
        case ["python", "-m", module, *arguments] if module.startswith("benchmarks.") and is_runnable:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys, "argv", [module, *apply_tiny_settings(arguments)])
                runpy.run_module(module, run_name="__main__")
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets, "PYTHON=python"], cwd=ROOT, check=True, capture_output=True)
        case ["pytest", *arguments]:
            known, unknown = pytest_config._parser.parse_known_and_unknown_args(arguments)
            assert not unknown and all((ROOT / path.split("::")[0]).exists() for path in known.file_or_dir)
        case _:
            assert not is_runnable, "this is neither a command that the test can run nor one of SKIPPED_COMMANDS"


def accepts_settings(words):
    return words[1] in COMMANDS_WITH_SETTINGS and "--fuse" not in words


def create_parser(name):
    assert name in COMMANDS
    return create_command_parser(name, import_module(f"fastvar.{name}"))


def validate_arguments(name, arguments):
    """Parse the options and settings of the command `name` as written, without TINY_SETTINGS."""
    args = create_parser(name).parse_intermixed_args(arguments)
    if name == "experiment":
        create_variants([word for word in args.words if "=" not in word], [word for word in args.words if "=" in word])
    elif accepts_settings(["fastvar", name, *arguments]):
        load_config(args.config or "default", args.overrides)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(run_page, page):
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_quoted_options_and_link_targets_exist(page):
    for name, *words in parse_quoted_commands(page):
        options = {word.split("=")[0] for word in words if word.startswith("-")}
        assert options <= create_parser(name)._option_string_actions.keys(), (name, *words)
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!\w+:)([\w./-]*)(?:#([\w-]+))?[)"]', page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_quoted_source_paths_exist(page):
    paths = re.findall(r"`((?:fastvar|csrc|tests|benchmarks|configs)/[a-z0-9_./]*)`", page.read_text())
    assert not [path for path in paths if path != "benchmarks/results/" and not (ROOT / path).exists()]


@pytest.mark.parametrize(
    "block",
    [
        "sh\nfastvar scan my_videos --jsno",
        "\nfastvar scan nowhere",
        "sh\nfastvar train --gpus 8 train.epoch=3",
        "sh\nmake tset",
        "sh\nfastvra check",
        "python\nfastvar.tvl1(clips)",
        "yaml\nbase: mcm",
    ],
)
def test_invalid_example_fails(run_page, tmp_path, block):
    (tmp_path / "page.md").write_text(f"Try:\n\n```{block}\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md:3"):
        run_page(tmp_path / "page.md")
