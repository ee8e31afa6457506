"""fastvar as it is installed: from the last commit, into a fresh environment, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from fastvar.recipes.files import list_recipes
from tests.tiny_runs import TINY_ARGUMENTS, write_split_videos

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
ISOLATED_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run_program(*command, cwd=ROOT):
    environment = ISOLATED_ENVIRONMENT | {"FASTVAR_CACHE": os.environ["FASTVAR_CACHE"]}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def iter_declared_distributions():
    """The installed distributions that fastvar declares, and those that they declare."""
    pending, seen = [(text, "") for text in PROJECT["project"]["dependencies"]], set()
    while pending:
        text, extra = pending.pop()
        requirement = Requirement(text)
        if (requirement.marker is None or requirement.marker.evaluate({"extra": extra})) and text not in seen:
            seen.add(text)
            yield (package := distribution(requirement.name))
            pending += [
                (dependency, extra) for dependency in package.requires or [] for extra in ("", *requirement.extras)
            ]


def create_environment(directory):
    """Link only the declared dependencies, which saves gigabytes and still detects an undeclared one."""
    venv.create(directory, symlinks=True)
    packages = next(directory.glob("lib/python*/site-packages"))
    for package in iter_declared_distributions():
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(package.locate_file(name))
    return directory / "bin"


@pytest.fixture(scope="module")
def pip_command(tmp_path_factory):
    """A pip command that caches the wheel of a commit, so the extension is compiled once."""
    return sys.executable, "-m", "pip", "--cache-dir", tmp_path_factory.mktemp("pip")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["git", "wheel"])
def test_installed_package_trains_predicts_and_exports(source, pip_command, tmp_path):
    package = (
        f"git+{ROOT.as_uri()}@{run_program('git', 'rev-parse', 'HEAD').strip()}#egg=fastvar"  # named, for the cache
    )
    if source == "wheel":
        run_program(*pip_command, "wheel", "--no-deps", "--wheel-dir", tmp_path, package)
        (package,) = tmp_path.glob("fastvar-*.whl")
    bin_directory = create_environment(tmp_path / "environment")
    run_program(*pip_command, "--python", bin_directory / "python", "install", package)

    def run_installed(program, *arguments):
        return run_program(bin_directory / program, *arguments, cwd=tmp_path)

    module_path, *names = run_installed(
        "python", "-c", "import fastvar.recipes.config as c; print(c.__file__, *c.list_recipes(), sep='\\n')"
    ).splitlines()
    assert Path(module_path).is_relative_to(tmp_path) and names == list(list_recipes())
    video = next(write_split_videos(tmp_path / "videos").glob("test/a/*"))
    run_installed("python", "-m", "fastvar.train", "--amp", "--data", "videos", "--out", "run", *TINY_ARGUMENTS)
    assert (tmp_path / "run" / "report.html").is_file()
    assert json.loads(run_installed("fastvar", "predict", "run", video, "--json"))["label"] in ("a", "b")
    assert "mcn-no3d" in run_installed(
        "fastvar", "experiment", "no3d", "--data", "videos", "--published", "UCF101", *TINY_ARGUMENTS
    )
    run_installed("fastvar", "export", "run", "--stream", "rgb", "--out", "model.onnx")
    assert all(row["ok"] for row in json.loads(run_installed("fastvar", "check", "--json"))["operations"])


def test_every_file_is_packaged(tmp_path):
    run_program(sys.executable, "setup.py", "--quiet", "egg_info", "-e", tmp_path, "build_py", "-d", tmp_path / "lib")
    expected = {
        Path(prefix, path.relative_to(ROOT))
        for prefix, directory in (("", "fastvar"), ("fastvar", "configs"))
        for path in (ROOT / directory).rglob("*.*")
        if path.suffix not in (".pyc", ".so")
    }
    assert {path.relative_to(tmp_path / "lib") for path in (tmp_path / "lib").rglob("*.*")} == expected


def test_no_dependency_constrains_the_installed_torch():
    constraints = {
        (package.name, str(requirement))
        for package in iter_declared_distributions()
        for requirement in map(Requirement, package.requires or [])
        if requirement.name == "torch" and requirement.specifier
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""})
    }
    assert constraints == set()


def test_make_explains_a_failed_venv_every_time(tmp_path):
    for name in ("Makefile", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    python = tmp_path / "python3"  # as on Debian without python3-venv
    python.write_text("#!/bin/sh\nmkdir -p .venv/bin; touch .venv/bin/python; exit 1\n")
    python.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    for _ in range(2):
        result = subprocess.run(["make", "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode and "apt install python3-venv" in result.stderr
        assert "make demo PYTHON=python3" in result.stderr


@pytest.mark.parametrize(("missing", "advice"), [("compiler", "apt install g++"), ("headers", "python3-dev")])
def test_setup_reports_a_missing_build_tool(tmp_path, missing, advice):
    shutil.copy(ROOT / "setup.py", tmp_path)
    script = "import runpy, sysconfig; runpy.run_path('setup.py')"
    environment = {"PATH": str(tmp_path)}
    if missing == "headers":
        script = script.replace(";", "; sysconfig.get_path = lambda *_, **__: '.';")
        environment["CXX"] = sys.executable
    command = [sys.executable, "-c", script, "build_ext"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and advice in result.stderr and "Traceback" not in result.stderr
