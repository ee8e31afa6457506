"""No output option replaces an input, a run's file or a file of another kind."""

import os
import shutil
from pathlib import Path

import onnx
import pytest
from PIL import Image

from fastvar.runs.outputs import EXPERIMENT_JSON, EXPERIMENT_TABLE, ONNX_MODEL, validate_output_file
from fastvar.utils.errors import UserError
from tests.tiny_runs import TINY_ARGUMENTS, copy_released_run, make_train_command, read_files

COMMANDS = {
    "evaluate": (["evaluate", "run", "--device=cpu", "--scores"], ".json"),
    "report": (["report", "run", "--out"], ".html"),
    "export": (["export", "run", "--stream=rgb", "--out"], ".onnx"),
    "scan": (["scan", "videos", "--config=mcn", "data.segments=2", "--preview"], ".png"),
    "scan_jpeg": (["scan", "videos", "--config=mcn", "data.segments=2", "--preview"], ".jpg"),
    "predict": (["predict", "run", "videos/test/a/atest0.avi", "--timeline", "--annotate"], ".mp4"),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_released_run("v3", tmp_path)


@pytest.mark.parametrize("name", COMMANDS)
def test_output_option_rejects_inputs_run_files_and_other_kinds(name, run_command):
    command, suffix = COMMANDS[name]
    Path("labels.csv").write_text("path,label\nvideos/test/a/atest0.avi,a\n")
    Path("foreign.json").write_text('{"format": "other"}')
    Path("foreign.html").write_text("<!doctype html><title>Notes</title>")
    Path("foreign.mp4").write_bytes(Path("videos/test/a/atest0.avi").read_bytes())
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "foreign", [], [])), "foreign.onnx")
    for image_name in ("foreign.png", "foreign.jpg"):
        Image.new("RGB", (8, 8), "white").save(image_name)
    Path(f"directory{suffix}").mkdir()
    os.mkfifo(f"pipe{suffix}")
    Path(f"dangling{suffix}").symlink_to("absent")
    Path("alias").symlink_to("run")
    targets = [f"{stem}{suffix}" for stem in ("foreign", "directory", "pipe", "dangling", "alias/checkpoints/new")]
    targets += ["run/scores/../trace-rgb.json"]
    protected = ["run/model.safetensors", "run/scores/test-fused.json", "videos/train/a/atrain0.avi", "labels.csv"]
    for index, path in enumerate(protected):
        Path(f"symbolic{index}{suffix}").symlink_to(path)
        Path(f"hard{index}{suffix}").hardlink_to(path)
        targets += [path, f"symbolic{index}{suffix}", f"hard{index}{suffix}"]
    expected_files = read_files(Path())
    for target in targets:
        status, _, errors = run_command(*command, target)
        assert status == 2 and f"{command[-1]} {target}" in errors
    assert read_files(Path()) == expected_files


@pytest.mark.parametrize("name", ["evaluate", "report", "export", "scan", "scan_jpeg"])
def test_output_option_replaces_its_earlier_output(name, run_command):
    command, suffix = COMMANDS[name]
    path = Path(f"run/output{suffix}")
    path.touch()
    for _ in range(2):
        previous_inode = path.stat().st_ino
        assert run_command(*command, path)[0] == 0 and path.stat().st_ino != previous_inode


def test_scores_of_another_run_are_protected(run_command):
    shutil.copytree("run", "other")
    Path("other/scores/val-fused.json").unlink()
    for target in ("other/scores/test-rgb.json", "other/scores/val-fused.json", "other/report.html"):
        status, _, errors = run_command("evaluate", "run", "--scores", target)
        assert status == 2 and "reserved for the run" in errors


def test_reserved_names_are_free_outside_a_run():
    Path("run.json").write_text("{}")
    validate_output_file("--out", Path("checkpoints/model.onnx"), ONNX_MODEL)
    with pytest.raises(UserError, match="reserved"):
        validate_output_file("--out", Path("run/checkpoints/model.onnx"), ONNX_MODEL)


@pytest.mark.parametrize(("suffix", "kind"), [(".md", EXPERIMENT_TABLE), (".json", EXPERIMENT_JSON)])
def test_experiment_rejects_foreign_results_before_training(suffix, kind, run_command):
    Path(f"results-test{suffix}").write_text("notes")
    expected_files = read_files(Path())
    status, _, errors = run_command("experiment", "mcn", "--data", "videos", "--out", ".", *TINY_ARGUMENTS)
    assert status == 2 and kind.description in errors and read_files(Path()) == expected_files


@pytest.mark.parametrize("file_name", ["run.json", "trace-rgb.json", ".extension/notes"])
def test_train_rejects_a_directory_with_foreign_files(file_name, run_command):
    Path("output", file_name).parent.mkdir(parents=True)
    Path("output", file_name).write_text("{}")
    expected_files = read_files(Path())
    for command in (make_train_command("videos", "output"), ["train", "--fuse", "run", "run", "--out", "output"]):
        status, _, errors = run_command(*command)
        assert status == 2 and "not a run directory" in errors
    assert read_files(Path()) == expected_files


def test_train_rejects_a_directory_reserved_by_another_run(run_command):
    status, _, errors = run_command(*make_train_command("videos", "run/.extension"))
    assert status == 2 and "reserved for the run" in errors
