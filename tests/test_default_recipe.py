"""The `default` recipe, on small untrained networks."""

import json
import re
import signal

import numpy as np
import pytest

import fastvar
from fastvar import cli
from fastvar.inference import scoring
from fastvar.runs.run_directory import RunDirectory
from fastvar.training import auto_config
from tests.flows import expand_to_rgb, make_translating_frames
from tests.test_train_processes import FASTVAR_ARGUMENTS, run_process
from tests.tiny_runs import assert_same_run, write_split_videos
from tests.videos import write_video

SMALL_ARGUMENTS = (
    *("--device=cpu", "model.backbone=resnet18", "model.pretrained=false", "model.width=0.125", "data.resize=36,36"),
    *(
        "flow.data.crop=32",
        "motion.model.motion_crop=32",
        "data.flow_length=2",
        "data.flow_bound=4",
        "data.test_segments=2",
    ),
)
ONE_EPOCH_ARGUMENTS = (*SMALL_ARGUMENTS, "train.epoch_size=0", "train.epochs=1")
# Pixels to the right in a twenty-fifth of a second. A fast clip at 50 frames a second moves as a slow one does at 25.
SPEEDS = {"left": -2, "right": 2, "dash": 4}


def write_motion_video(path, name, rate, seed):
    frames = make_translating_frames(rate // 4, 144, 80, (SPEEDS[name] * 25 // rate, 0), seed)
    return write_video(path, expand_to_rgb(frames).numpy(), rate=rate)


@pytest.fixture(scope="module")
def motion_run(tmp_path_factory):
    """Portrait clips that only motion separates, at two frame rates, with 5 in two classes and 20 in the third."""
    root = tmp_path_factory.mktemp("motions")
    for label, (name, count) in enumerate({"left": 5, "right": 20, "dash": 5}.items()):
        for number in range(count):
            rate = 50 if name == "dash" else 25
            write_motion_video(root / "videos" / name / f"{name}{number}.mp4", name, rate, 100 * label + number)
    with pytest.raises(SystemExit) as exit_info:
        settings = (*SMALL_ARGUMENTS, "train.epoch_size=320", "train.epochs=5", "train.lr=0.01")
        cli.main(["train", f"--data={root}/videos", f"--out={root}/run", *settings])
    assert exit_info.value.code == 0
    return RunDirectory(root / "run")


@pytest.mark.parametrize("rate", [25, 50])
@pytest.mark.parametrize("name", SPEEDS)
def test_default_recipe_learns_direction_and_speed_at_any_frame_rate(motion_run, tmp_path, name, rate):
    assert (
        fastvar.load(motion_run.path, "cpu").predict(write_motion_video(tmp_path / "a.mp4", name, rate, 999)).label
        == name
    )


def test_resolved_config_is_stored_with_a_portrait_crop(motion_run):
    assert [stream.data.crop for stream in motion_run.read_config().streams.values()] == [(32, 64), 32, (32, 64)]
    assert motion_run.read_summary()["epochs"] == {"rgb": 1, "flow": 5, "motion": 1}


def test_evaluate_and_a_timeline_agree_with_training(motion_run, run_command):
    scores = motion_run.read_scores()["fused"]
    assert json.loads(run_command("evaluate", motion_run.path, "--json")[1])["top1"] == scores.top1 == 1
    model, sample = fastvar.load(motion_run.path, "cpu"), scores.samples[0]
    np.testing.assert_allclose(list(model.predict(sample.path).probabilities.values()), scores.probabilities[0], 1e-5)
    assert {segment.label for segment in model.timeline(sample.path, 0.16, threshold=0)} == {
        model.classes[sample.label]
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_split_videos(tmp_path_factory.mktemp("videos"))


def test_plan_is_printed_and_unchanged_by_another_budget(data, tmp_path, run_command, monkeypatch):
    monkeypatch.setattr(auto_config, "MIN_SAMPLES", 24)
    monkeypatch.setattr(auto_config, "MIN_SAMPLES_PER_VIDEO", 1)
    monkeypatch.setattr(auto_config, "BUDGET_PER_THREAD", 0)
    command = "train", "--data", data, "--out", tmp_path, *SMALL_ARGUMENTS, "train.epoch_size=0"
    status, _, errors = run_command(*command)
    assert (
        status == 0 and "2 epochs of 14 clips" in errors and re.search(r"flow epoch 2/2 .* \d+:\d\d:\d\d left", errors)
    )
    monkeypatch.setattr(auto_config, "BUDGET_PER_THREAD", 1000)
    assert "already finished" in run_command(*command)[2]


def test_linear_probe_resumes_exactly(data, tmp_path, run_command, monkeypatch):
    assert run_command("train", "--data", data, "--out", tmp_path / "whole", *ONE_EPOCH_ARGUMENTS)[0] == 0
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path / "cache"))
    command, embed_videos = (
        ("train", "--data", data, "--out", tmp_path / "resumed", *ONE_EPOCH_ARGUMENTS),
        scoring.embed_videos,
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            scoring, "embed_videos", lambda *arguments: signal.raise_signal(signal.SIGTERM) or embed_videos(*arguments)
        )
        assert run_command(*command)[0] == 128 + signal.SIGTERM
    assert run_command(*command)[0] == 0
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_two_processes_fit_the_same_probe(data, tmp_path, run_command):
    run_process(
        *FASTVAR_ARGUMENTS, "train", "--data", data, "--out", tmp_path / "two", *ONE_EPOCH_ARGUMENTS, "--gpus=2"
    )
    run_command("train", "--data", data, "--out", tmp_path / "one", *ONE_EPOCH_ARGUMENTS)
    one, two = (RunDirectory(tmp_path / name).read_scores()["rgb"].logits for name in ("one", "two"))
    np.testing.assert_allclose(one, two, atol=1e-3, rtol=1e-3)
