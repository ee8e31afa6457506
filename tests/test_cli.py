import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from fastvar.cli import COMMANDS
from fastvar.ops import pool
from tests.videos import write_class_directories

VERSION = version("fastvar")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_an_example_without_loading_torch(name):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", f"fastvar.{name}", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"fastvar {name} " in result.stdout.lower().split("example", 1)[1]
    assert " torch\n" not in result.stderr


@pytest.mark.parametrize(("option", "expected"), [("--help", "usage: fastvar"), ("--version", f"fastvar {VERSION}\n")])
def test_top_level_options_do_not_import_torch(option, expected):
    command = [sys.executable, "-X", "importtime", "-m", "fastvar", option]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(expected)
    assert " fastvar.utils\n" in result.stderr and " torch\n" not in result.stderr


def test_main_rejects_an_unknown_command(run_command):
    status, _, errors = run_command("trian")
    assert status == 2
    assert "train" in errors


def test_check_reports_each_operation(run_command):
    status, output, _ = run_command("check", "--json")
    operations = json.loads(output)["operations"]
    assert status == 0
    assert {"md3d", "stem3d", "tvl1"} <= {row["name"] for row in operations if row["ok"] and row["path"]}
    assert ("first_convolution", "cpu") not in {(row["name"], row["device"]) for row in operations}


def test_check_fails_on_a_wrong_kernel(run_command, monkeypatch):
    monkeypatch.setitem(pool.AVERAGE_POOL.__dict__, "kernel", lambda x: x + 0)
    monkeypatch.setattr("fastvar.reporting.diagnostics.load_operations", lambda: {"average_pool": pool.AVERAGE_POOL})
    status, output, _ = run_command("check")
    assert status == 1
    assert "FAILED" in output


def test_output_escapes_names_that_the_locale_cannot_encode(tmp_path):
    data = write_class_directories(tmp_path, classes=("бег", "walk"))
    command = [sys.executable, "-m", "fastvar.scan", data]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert "бег".encode("ascii", "backslashreplace") in result.stdout
