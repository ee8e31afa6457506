"""Changed inputs never return or destroy earlier results, and no score counts a video that training saw."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from fastvar import cli
from fastvar.recipes import files as recipe_files
from fastvar.reporting.html import page
from fastvar.runs.model_file import load_model
from fastvar.runs.run_directory import RunDirectory
from fastvar.training import pipeline
from tests.tiny_runs import TINY_ARGUMENTS, copy_released_run, read_files, write_split_videos
from tests.videos import decode_all_frames, write_class_directories, write_video

SETTINGS = (
    *(argument for argument in TINY_ARGUMENTS if not argument.startswith("train.epochs")),
    *("model.width=0.01", "model.use_3d=false", "model.backbone=test_resnet"),
)


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "write_report", lambda runs, out: out.touch())


@pytest.fixture
def train(run_command):
    """Trains on `./videos`, and returns the standard error."""

    def run(*arguments, epochs=1, status=0):
        epoch_arguments = ["--epochs", epochs] if epochs else []
        result = run_command("train", "--config", "mcn", "--data", "videos", *SETTINGS, *epoch_arguments, *arguments)
        assert result[0] == status, result[2]
        return result[2]

    return run


@pytest.fixture
def evaluate(run_command):
    return lambda *arguments: json.loads(run_command("evaluate", *arguments, "--json")[1])


@pytest.fixture
def videos(tmp_path):
    return write_split_videos(tmp_path / "videos", train=3, test=2)


def read_run_files(directory):
    files = {str(path.relative_to(directory)): content for path, content in read_files(Path(directory)).items()}
    return {name: content for name, content in files.items() if not name.startswith((".", "previous"))}


def get_leaked_names(metrics):
    return sorted(Path(problem["path"]).name for problem in metrics["leaked"])


def relabel_video(videos):
    (videos / "test/a/atest0.avi").rename(videos / "test/b/atest0.avi")


def test_leaked_test_videos_are_listed_and_not_scored(videos, train, evaluate):
    shutil.copy(videos / "train/a/atrain0.avi", videos / "test/a/same.avi")
    write_video(videos / "test/b/reencoded.mkv", decode_all_frames(videos / "train/b/btrain1.avi"))
    train("--out", "run")
    model_copy = shutil.copy("run/model.safetensors", "copy.safetensors")
    for metrics in (RunDirectory("run").read_summary(), evaluate("run"), evaluate(model_copy, "--data", videos)):
        assert (metrics["videos"], get_leaked_names(metrics)) == (4, ["reencoded.mkv", "same.avi"])


def test_warm_starts_inherit_the_training_clips(train, evaluate, run_command):
    write_class_directories(Path("videos"), videos=5, frames=4)
    train("--out", "first")
    first = RunDirectory("first").read_dataset()
    shutil.copytree("videos", "old")
    shutil.move("first/model.safetensors", "first.safetensors")
    shutil.rmtree("videos")
    write_split_videos(Path("videos"), train=3, test=1)
    for path in Path("videos").rglob("*.avi"):
        write_video(path, 4, seed=5000 + sum(path.name.encode()) + 100 * int(path.stem[-1]))
    seen = Path("old", *first.val[0].path.parts[-2:])
    shutil.copy(seen, "videos/test/a/seen.avi")
    train("--out", "second", "model.pretrained=first.safetensors")
    assert get_leaked_names(RunDirectory("second").read_summary()) == ["seen.avi"]
    metrics = evaluate("second", "--data", "old")
    assert (metrics["videos"], len(metrics["leaked"])) == (len(first.test), len(first.train + first.val))
    status, _, errors = run_command("evaluate", "second", "--data", "videos/train")
    assert status == 2 and "trained on all 6 test videos" in errors


def test_released_run_excludes_renamed_copies(tmp_path, evaluate):
    root = copy_released_run("v3", tmp_path)
    shutil.copy(next((root / "videos/train/a").iterdir()), root / "videos/test/a/renamed.avi")
    assert get_leaked_names(evaluate("run")) == ["renamed.avi"]


def test_evaluate_uses_the_data_as_it_is_now(videos, train, run_command):
    train("--out", "run")
    relabel_video(videos)
    write_video(videos / "test/b/btest0.avi", 6, seed=99)
    for arguments in (["--data", videos], []):
        _, output, errors = run_command("evaluate", "run", "--json", *arguments)
        assert [counts["videos"] for counts in json.loads(output)["per_class"].values()] == [1, 3]
    assert "test/b/btest0.avi: its frames have changed" in errors


def test_changed_data_gets_a_new_default_directory(videos, train):
    train()
    (first,) = Path("runs").iterdir()
    expected_files = read_files(first)
    relabel_video(videos)
    assert "test/b/atest0.avi is new" in train() and "-v2 is already finished" in train()
    assert RunDirectory(f"{first}-v2").read_summary()["per_class"]["b"]["videos"] == 3
    (videos / "test/b/atest0.avi").rename(videos / "test/a/atest0.avi")
    assert f"{first} is already finished" in train() and read_files(first) == expected_files


@pytest.mark.parametrize("recipe_epochs", [2, "auto"])
def test_trial_run_is_neither_returned_nor_replaced_by_the_full_run(videos, train, monkeypatch, recipe_epochs):
    recipes = recipe_files.list_recipes()
    Path("recipe.yaml").write_text(f"base: {recipes['mcn']}\ntrain: {{epochs: {recipe_epochs}}}")
    monkeypatch.setattr(recipe_files, "list_recipes", lambda: recipes | {"mcn": Path("recipe.yaml").resolve()})
    monkeypatch.setattr("fastvar.training.auto_config._compute_epoch_count", lambda *_: 2)
    for epochs in (1, None, 1, None):
        train(epochs=epochs)
    runs = [RunDirectory(path) for path in sorted(Path("runs").iterdir())]
    assert [run.read_summary()["epochs"]["rgb"] for run in runs] == [1, 2]
    assert "Resuming rgb at epoch 3" in train(epochs=3)
    train("--out", shutil.copytree(runs[0].path, "run"), epochs=None)
    assert [RunDirectory(path).read_summary()["epochs"]["rgb"] for path in ("run/previous/1", "run")] == [1, 2]


def test_finished_run_stays_until_its_replacement_is_complete(videos, train, monkeypatch):
    train("--out", "run")
    expected_files = read_run_files("run")
    write_video(videos / "test/a/atest0.avi", 6, seed=99)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "write_results", Mock(side_effect=KeyboardInterrupt))
        assert "atest0.avi: its frames have changed" in train("--out", "run", status=130)
    assert read_run_files("run") == expected_files
    checkpoint = RunDirectory("run").extension.get_checkpoint_path("rgb").read_bytes()  # has the epoch's timings
    train("--out", "run")
    assert RunDirectory("run").get_checkpoint_path("rgb").read_bytes() == checkpoint
    assert read_run_files("run/previous/1") == expected_files and not Path("run/previous/2").exists()
    assert read_run_files("run")["run.json"] != expected_files["run.json"]
    assert load_model("run/previous/1").classes == ["a", "b"] and "already finished" in train("--out", "run")


def test_unfinished_run_is_kept_when_its_labels_change(videos, train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "write_results", Mock(side_effect=KeyboardInterrupt))
        train("--out", "run", status=130)
    checkpoint = RunDirectory("run").get_checkpoint_path("rgb").read_bytes()
    relabel_video(videos)
    assert "Resuming" not in train("--out", "run")
    assert RunDirectory("run/previous/1").get_checkpoint_path("rgb").read_bytes() == checkpoint


def test_changed_weights_are_detected(videos, train):
    train("--out", "source")
    state = load_model("source").streams["rgb"].network.state_dict()
    torch.save(state, "weights.pt")
    train("--out", "run", "model.pretrained=weights.pt")
    torch.save({name: 0.5 * tensor for name, tensor in state.items()}, "weights.pt")
    assert "the weights in weights.pt have changed" in train("--out", "run", "model.pretrained=weights.pt")


def test_test_videos_stay_in_the_test_list_as_data_is_added(train):
    write_class_directories(Path("videos"), videos=3, frames=3)
    train()
    write_class_directories(Path("videos"), videos=12, frames=3)
    train()
    first, second = (RunDirectory(path).read_dataset() for path in sorted(Path("runs").iterdir()))
    old_paths = {sample.path for sample in first.train + first.val + first.test}
    assert {sample.path for sample in second.test} & old_paths == {sample.path for sample in first.test}


def test_control_characters_in_class_names_are_escaped(videos, train, run_command):
    name = "a\x1b[2J\nb"
    for split in ("train", "test"):
        (videos / split / "a").rename(videos / split / name)
    (videos / "test" / name / "broken.avi").write_bytes(b"nothing")
    text = train("--out", "run") + "".join(run_command("evaluate", "run")[1:])
    assert "\x1b" not in text and "[2J\n" not in text and "a\\x1b[2J\\nb" in text


_PRINTING_COMMAND = """
import sys, types
from fastvar.cli import execute_command

def run_command(args):
    print("notice", file=sys.stderr)
    print("result")
    open("finished", "w").close()
    return 0

execute_command(sys.argv[1], types.SimpleNamespace(add_arguments=id, run_command=run_command, __doc__=""), [])
"""


@pytest.mark.parametrize(("name", "expected"), [("train", (0, True)), ("predict", (128 + signal.SIGPIPE, False))])
def test_closed_pipe_stops_only_predict(name, expected):
    read_end, write_end = os.pipe()
    os.close(read_end)
    environment = os.environ | {"PYTHONPATH": str(Path(cli.__file__).parents[1])}
    command = [sys.executable, "-c", _PRINTING_COMMAND, name]
    stderr = write_end if name == "train" else subprocess.PIPE
    process = subprocess.run(command, stdout=write_end, stderr=stderr, env=environment)
    os.close(write_end)
    assert (process.returncode, Path("finished").exists()) == expected and process.stderr in (None, b"notice\n")
