import csv
import io
import json
import os
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

import fastvar
from fastvar.inference import recognizer
from fastvar.runs.run_directory import RunDirectory
from fastvar.utils.console import print_notice_once
from tests.tiny_models import create_color_model, make_color_frames, save_tiny_model
from tests.videos import make_moving_frames, write_class_directories, write_video

CLASSES = ["=SUM(A1)", "<b>a & b --> c", 'line\nbreak, "quoted"']


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("run"), classes=CLASSES)


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_predict_expands_files_directories_and_globs(run, run_command, tmp_path):
    for seed, name in enumerate(["a [1].mp4", "a 1.mp4", "more/b.AVI", "more/deep/c.mp4", "more/.hidden.mp4"]):
        write_video(name, seed=seed)
    (tmp_path / "more/notes.txt").write_text("no video")
    (tmp_path / "more/frames").mkdir()
    for index, frame in enumerate(make_moving_frames(4)):
        Image.fromarray(frame).save(f"more/frames/img_{index}.png")
    nested_paths = ["more/b.AVI", "more/deep/c.mp4", "more/frames"]
    for argument, expected in {
        "a [1].mp4": ["a [1].mp4"],
        "more": nested_paths,
        "more/**": nested_paths,
        "more/frames": ["more/frames"],
        "**/*.mp4": ["a 1.mp4", "a [1].mp4", "more/deep/c.mp4"],
    }.items():
        status, out, _ = run_command("predict", run, argument, "--json")
        assert status == 0 and [line["path"] for line in parse_json_lines(out)] == expected
    prediction = fastvar.load(run).predict("a 1.mp4")
    assert parse_json_lines(out)[0] == {
        "path": "a 1.mp4",
        "label": prediction.label,
        "probabilities": prediction.probabilities,
    }


@pytest.mark.parametrize("options", [[], ["--timeline"]])
def test_predict_continues_after_unreadable_files(run, run_command, tmp_path, options):
    (tmp_path / "bad.mp4").write_bytes(b"no video")
    write_video("good.mp4")
    status, out, err = run_command("predict", run, "bad.mp4", "absent.mp4", "good.mp4", "--json", *options)
    assert status == 1 and [line["path"] for line in parse_json_lines(out)] == ["good.mp4"]
    assert "Skipped bad.mp4: " in err and "Skipped absent.mp4: " in err


def test_predict_escapes_file_and_class_names(run, run_command):
    names = ["@cmd.mp4", os.fsdecode(b"caf\xe9\x1b[2J.mp4")]
    for name in names:
        write_video("plain.mp4").rename(name)
    rows = list(csv.reader(io.StringIO(run_command("predict", run, *names, "--csv")[1])))
    assert rows[0][:4] == ["path", "label", "confidence", "p(=SUM(A1))"] and {len(row) for row in rows} == {6}
    assert [row[0] for row in rows[1:]] == ["'@cmd.mp4", r"caf\udce9\x1b[2J.mp4"]
    assert sum(map(float, rows[1][3:])) == pytest.approx(1)
    table = run_command("predict", run, *names)[1].splitlines()
    assert len(table) == 3 and table[0].split() == ["label", "probability", "video"] and "\x1b" not in table[2]
    assert [line["path"] for line in parse_json_lines(run_command("predict", run, *names, "--json")[1])] == names


@pytest.fixture
def recording(monkeypatch):
    """A red, gray and green video, for a model that classifies colors."""
    monkeypatch.setattr(recognizer, "load_model", lambda *_: create_color_model(CLASSES))
    frames = make_color_frames([0] * 48 + [1] * 24)
    frames[24:48] = 128
    return write_video("recording.mp4", frames)


def test_timeline_prints_each_format(run_command, recording):
    print_notice_once.cache_clear()
    command = ["predict", "run", recording, "--timeline", "--step", 0.48]
    status, out, err = run_command(*command, "--json")
    assert status == 0 and "no background class" in err
    segments = [(segment["start"], segment["end"], segment["label"]) for segment in json.loads(out)["segments"]]
    assert segments == [(0, 0.96, CLASSES[0]), (0.96, 1.92, None), (1.92, 2.88, CLASSES[1])]
    assert run_command(*command, "--vtt")[1] == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:00.960\n=SUM(A1)\n\n"
        "00:00:01.920 --> 00:00:02.880\n&lt;b&gt;a &amp; b --&gt; c\n"
    )
    rows = list(csv.DictReader(io.StringIO(run_command(*command, "--csv")[1])))
    assert [row["label"] for row in rows] == ["'=SUM(A1)", "", CLASSES[1]]
    assert run_command(*command)[1].splitlines()[2].split() == ["00:00:00.960", "00:00:01.920", "-", "recording.mp4"]


def test_annotated_video_preserves_timestamps_and_captions_only_labeled_segments(run_command, recording):
    stamps = [index + index // 3 for index in range(72)]
    write_video("uneven.mkv", fastvar.read_frames(recording)[:, :47, :63], timestamps=stamps, pix_fmt="yuv444p")
    assert run_command("predict", "run", "uneven.mkv", "--timeline", "--annotate", "out/labelled.mp4")[0] == 0
    with av.open("out/labelled.mp4") as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(np.array(stamps) / 25, abs=1e-3)
    captioned = [frames[index].to_ndarray(format="gray")[:14].std() > 20 for index in (5, 36, 66)]
    assert captioned == [True, False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.mp4"], "absent.mp4: no such file"),
        ([""], "no such file"),
        (["empty"], "holds no videos"),
        (["a.mp4", "--vtt"], "--vtt needs --timeline"),
        (["a.mp4", "--threshold", "0"], "--threshold needs --timeline"),
        (["a.mp4", "a.mp4", "--timeline", "--vtt"], "describes one video"),
        (["a.mp4", "--timeline", "--annotate", "a.mp4"], "already exists"),
        (["a.mp4", "--timeline", "--annotate", "b.txt"], "must end in .mp4"),
        (["a.mp4", "--stream", "flow"], "no flow stream"),
    ],
)
def test_predict_rejects_invalid_arguments(run, run_command, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    before = write_video("a.mp4").read_bytes()
    status, out, err = run_command("predict", run, *arguments)
    assert (status, out) == (2, "") and message in err and (tmp_path / "a.mp4").read_bytes() == before


def test_predict_imports_no_slow_module(run):
    command = [sys.executable, "-X", "importtime", "-m", "fastvar.predict", run, write_video("a.mp4"), "--device=cpu"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    slow_modules = {
        "torch._dynamo",
        "sympy",
        "triton",
        "timm",
        "torchvision",
        "sklearn",
        "scipy",
        "matplotlib",
        "nvidia.dali",
    }
    assert "torch" in imported and not imported & slow_modules


def test_trained_run_predicts_its_test_scores_and_initializes_another_run(run_command, tmp_path):
    write_class_directories("videos", ["a", "b"], videos=4)
    write_class_directories("others", ["x", "y", "z"], videos=4)
    arguments = [
        "--config",
        "demo",
        "--epochs",
        "1",
        "--device",
        "cpu",
        "model.backbone=resnet18",
        "data.crop=32",
        "data.segments=4",
    ]
    assert run_command("train", "--data", "videos", "--out", "first", *arguments)[0] == 0
    assert "Confusion matrix" in (tmp_path / "first/report.html").read_text(encoding="utf-8")
    scores = RunDirectory("first").read_scores()["rgb"]
    out = run_command("predict", "first", *(sample.path for sample in scores.samples), "--json", "--device=cpu")[1]
    assert [list(line["probabilities"].values()) for line in parse_json_lines(out)] == scores.probabilities.tolist()
    assert fastvar.load("first").stored_model.clip_seconds == pytest.approx(12 / 25)

    status, _, err = run_command("train", "--data", "others", "--out", "second", *arguments, "model.pretrained=first")
    assert status == 0 and "from scratch: head.weight, head.bias\n" in err
    shutil.rmtree("first")
    assert list(fastvar.load("second").predict("videos/a/a0.avi").probabilities) == ["x", "y", "z"]
