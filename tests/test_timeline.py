"""Training, evaluating and predicting timelines on generated recordings."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import fastvar
from fastvar import cli
from fastvar.inference.timeline_evaluation import read_timelines, write_timelines
from fastvar.inference.timeline_model import create_timeline_model
from fastvar.metrics.temporal import Detection
from fastvar.runs.run_directory import RunDirectory
from fastvar.structures.timeline import TimelineSettings
from fastvar.training.timeline import stage
from tests.devices.test_simulated_commands import run_simulated
from tests.tiny_runs import RELEASED_DIRECTORY, make_train_command
from tests.videos import make_moving_frames, write_video

RATE = 4
COLORS = {"flash": (220, 40, 40), "<b>rest": (40, 40, 220)}
PROBE_ARGUMENTS = (
    *("--device", "cpu", "model.backbone=resnet18", "model.pretrained=false", "model.width=0.125"),
    *("data.segments=4", "data.resize=32,32", "data.crop=32"),
)


def write_recording(path, events, seconds, seed):
    """Write a gray recording that is tinted during `events`, each a label, a start and an end."""
    frames = make_moving_frames(seconds * RATE, (32, 32), seed) * 0.2 + 100
    for label, start, end in events:
        frames[round(start * RATE) : round(end * RATE)] += np.array(COLORS[label]) * 0.7 - 90
    write_video(path, frames.clip(0, 255).astype(np.uint8), rate=RATE, g=8)
    return [f"{path.name},{label},{start},{end}" for label, start, end in events]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Four short recordings to train on, and one with events of a second and of a minute to test on."""
    root, rows = tmp_path_factory.mktemp("recordings"), ["path,label,start,end,split"]
    for seed in range(4):
        offset = seed / RATE
        events = [("flash", 2 + offset, 3 + offset), ("<b>rest", 6, 11 + offset), ("flash", 14 - offset, 15 - offset)]
        rows += [f"{row},train" for row in write_recording(root / f"{'abcd'[seed]}.mp4", events, 18, seed)]
    events = [("flash", 2.25, 3.25), ("<b>rest", 6, 66), ("flash", 69, 70)]
    rows += [f"{row},test" for row in write_recording(root / "test.mp4", events, 73, 9)]
    (root / "labels.csv").write_text("\n".join(rows))
    return root / "labels.csv"


def make_probe_command(table, out, *arguments):
    return ["train", "--config", "probe", "--data", str(table), "--out", str(out), *PROBE_ARGUMENTS, *arguments]


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "probe"
    with pytest.raises(SystemExit) as exit_info:
        cli.main(make_probe_command(table, out))
    assert exit_info.value.code == 0
    return RunDirectory(out)


def test_run_finds_events_of_a_second_and_of_a_minute(run, table, run_command):
    summary = run.read_summary()
    metrics = summary["timeline"]
    assert metrics["window_seconds"] == 1 and metrics["events"] == 3 and metrics["seconds"] == 73
    assert metrics["event_f1"] == {"0.1": 1, "0.25": 1, "0.5": 1} and metrics["false_alarms_per_hour"] == 0
    assert metrics["frame_accuracy"] > 0.98 and metrics["detection_delay_seconds"] <= 2
    assert summary["classes"] == fastvar.load(run.path).classes == sorted(COLORS)
    assert run_command(*make_probe_command(table, run.path))[1].startswith("timeline             3 events in 1 ")


def test_evaluate_and_predict_give_the_timeline_of_the_run(run, table, run_command):
    status, out, _ = run_command("evaluate", run.path, "--timeline", "--json")
    summary = run.read_summary()
    assert status == 0 and json.loads(out) == summary["timeline"] | {"model": summary["model"]}
    segments = json.loads(run_command("predict", run.path, table.parent / "test.mp4", "--timeline", "--json")[1])[
        "segments"
    ]
    assert [segment.get("reason") for segment in segments] == ["background", None] * 3 + ["background"]
    expected = [(d.start, d.end, d.label, d.confidence) for d in read_timelines(run.timelines)[0].detections]
    assert [tuple(segment.values()) for segment in segments[1::2]] == [pytest.approx(row) for row in expected]


def test_evaluate_scores_another_table_with_a_model_file(run, table, run_command, tmp_path):
    rows = write_recording(tmp_path / "new.mp4", [("flash", 2, 3), ("flash", 8, 9)], 12, 20)
    (tmp_path / "new.csv").write_text("\n".join(["path,label,start,end", rows[0], "new.mp4,<b>rest,4,6"]))
    command = ["evaluate", shutil.copy(run.model, tmp_path), "--timeline", "--data", tmp_path / "new.csv"]
    metrics = json.loads(run_command(*command, "--json")[1])
    assert metrics["event_f1"]["0.25"] == 0.5 and metrics["false_alarms_per_hour"] == 300
    assert [row["recall"] for row in metrics["per_class"].values()] == [0, 1]
    assert "300.0 per hour" in run_command(*command)[1]
    assert (
        json.loads(run_command(*command, "--json", "--threshold", 1)[1])["frame_accuracy"] < metrics["frame_accuracy"]
    )
    assert "--step needs --timeline" in run_command("evaluate", run.path, "--step", 1)[2]


def test_report_draws_the_timelines(run):
    page = run.report.read_text()
    assert page.count('<svg class="timeline"') == 1 and "<title>&lt;b&gt;rest, 6.0 to 66.0 s</title>" in page
    assert "Recall against false alarms" in page and "<b>rest" not in page


def test_named_background_class_yields_no_events(table, run_command, tmp_path):
    assert run_command(*make_probe_command(table, tmp_path / "run", "data.background=<B>Rest"))[0] == 0
    model = fastvar.load(tmp_path / "run")
    assert model.background == "<b>rest" and model.stored_model.timeline.settings.classes == tuple(model.classes)
    assert list(RunDirectory(tmp_path / "run").read_summary()["timeline"]["per_class"]) == ["flash"]
    status, _, err = run_command(*make_probe_command(table, tmp_path / "other", "data.background=idle"))
    assert status == 2 and "data.background=idle is not a class" in err


def test_window_of_zero_fits_no_timeline(table, run_command, tmp_path):
    assert run_command(*make_probe_command(table, tmp_path / "run", "data.window=0"))[1].startswith("top-1")
    assert fastvar.load(tmp_path / "run").stored_model.timeline is None
    assert json.loads(run_command("evaluate", tmp_path / "run", "--timeline", "--json")[1])["events"] == 3


@pytest.mark.slow
def test_gradient_stream_with_gap_clips_gets_a_timeline(table, run_command, tmp_path):
    assert run_command(*make_train_command(table, tmp_path / "run", "data.background=true", "data.window=2"))[0] == 0
    model = fastvar.load(tmp_path / "run")
    settings = model.stored_model.timeline.settings
    assert settings.classes == tuple(model.classes) and (settings.background, settings.step_seconds) == (
        "background",
        1,
    )
    assert RunDirectory(tmp_path / "run").read_summary()["timeline"]["frame_accuracy"] > 0.8


@pytest.mark.slow
def test_frozen_and_flow_streams_share_a_timeline(table, run_command, tmp_path):
    (config := tmp_path / "both.yaml").write_text("rgb: {base: probe}\nflow: {base: light}\nfusion: {learn: false}")
    arguments = [*PROBE_ARGUMENTS, "flow.train.epochs=1", "flow.train.epoch_size=0", "--out", tmp_path / "run"]
    status, _, err = run_command("train", "--config", config, "--data", table, *arguments)
    assert status == 0, err
    assert list(fastvar.load(tmp_path / "run").stored_model.timeline.streams) == ["rgb", "flow"]
    segments = fastvar.load(tmp_path / "run", stream="rgb").timeline(table.parent / "test.mp4")
    assert [segment.label for segment in segments if segment.label] == ["flash", "<b>rest", "flash"]
    assert run_command("train", "--fuse", tmp_path / "run", "--out", tmp_path / "fused")[0] == 0


def test_long_footage_is_sampled_in_training(table, run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "MAX_TRAINING_WINDOW_COUNT", 80)
    monkeypatch.setattr(stage, "MIN_CLASS_WINDOW_COUNT", 1)
    monkeypatch.setattr(stage, "MAX_TEST_WINDOW_COUNT", 80)
    status, out, err = run_command(*make_probe_command(table, tmp_path / "run"))
    counts = [int(count) for count in re.findall(r"(\d+) windows", err)]
    assert status == 0 and len(counts) == 2 and all(60 < count <= 80 for count in counts)
    metrics = RunDirectory(tmp_path / "run").read_summary()["timeline"]
    assert metrics["frame_accuracy"] > 0.9 and metrics["total_seconds"] == 73 and "0.6 min of 1.2" in out


def test_report_shows_false_alarms_and_misses_as_film_strips(run, run_command, tmp_path):
    copy = RunDirectory(shutil.copytree(run.path, tmp_path / "run"))
    (comparison,) = read_timelines(copy.timelines)
    write_timelines(copy.timelines, [replace(comparison, detections=(Detection(30, 32, "flash", 0.75, 31),))], None)
    assert run_command("report", copy.path)[0] == 0
    section = copy.report.read_text().partition('<section id="timelines">')[2].partition("</section>")[0]
    assert "<strong>flash</strong>, 75.0% sure" in section and section.count('alt="Frames of the video"') == 4


def test_released_model_keeps_its_rule_and_gives_no_reasons():
    model = fastvar.load(RELEASED_DIRECTORY / "v3").stored_model
    window = model.clip_seconds
    expected = TimelineSettings(tuple(model.classes), window, window / 2, threshold=0.5, has_reasons=False)
    assert create_timeline_model(model) == (model, expected)


@pytest.mark.slow
def test_timeline_is_fitted_and_evaluated_on_a_simulated_gpu(table, tmp_path):
    command = make_probe_command(table, tmp_path / "run", "data.window=6")
    train_command = [word for word in command if word not in ("--device", "cpu")]
    results, _ = run_simulated(train_command, ("evaluate", tmp_path / "run", "--timeline", "--json"))
    assert [status for status, _, _ in results] == [0, 0], results
    assert RunDirectory(tmp_path / "run").read_summary()["device"] == "cuda"
    assert json.loads(results[1][1])["per_class"]["<b>rest"]["recall"] == 1
