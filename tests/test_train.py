import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import fastvar
from fastvar import cli
from fastvar.data.dali import reader
from fastvar.data.dali.policy import TOLERANCE_LEVELS
from fastvar.metrics.scores import read_scores
from fastvar.models.backbones.base import IMAGENET
from fastvar.reporting.html import page
from fastvar.runs.checkpoint import read_checkpoint
from fastvar.runs.resume import lock_run
from fastvar.runs.run_directory import RunDirectory
from fastvar.streams.fusion import fit_fusion_weights
from fastvar.training import stream_trainer
from fastvar.training.step.train_step import TrainStep
from fastvar.utils import serialization
from tests.tiny_runs import assert_same_run, make_train_command, read_files, read_untimed_metrics, write_split_videos
from tests.videos import write_class_directories, write_video

WRITE_REPORT = page.write_report
FLOW_OVERRIDES = ("data.flow_length=2", "train.epochs=1")


@pytest.fixture(scope="module", autouse=True)
def skip_report_rendering():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "write_report", lambda runs, output: output.touch())
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_split_videos(tmp_path_factory.mktemp("videos"))


def train_run(*arguments, **options):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(make_train_command(*arguments, **options))
    assert exit_info.value.code == 0
    return arguments[1]


@pytest.fixture(scope="module")
def rgb_run(data, tmp_path_factory):
    return train_run(data, tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def two_stream_run(data, tmp_path_factory):
    return train_run(data, tmp_path_factory.mktemp("both"), *FLOW_OVERRIDES, config="htsnet")


@pytest.fixture
def before_step(monkeypatch):
    """`before_step(n, action)` calls `action` once, just before the nth update from now."""
    call_step, actions, count = TrainStep.__call__, {}, [0]

    def call_with_hook(self, *arguments):
        count[0] += 1
        actions.pop(count[0], lambda: None)()
        return call_step(self, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", call_with_hook)
    return lambda number, action: actions.update({count[0] + number: action})


def raise_sigterm():
    signal.raise_signal(signal.SIGTERM)


def test_run_directory_contains_all_results(rgb_run):
    run = RunDirectory(rgb_run)
    summary = run.read_summary()
    assert (summary["videos"], summary["skipped"], summary["top1"]) == (6, [], run.read_scores()["rgb"].top1)
    assert summary["videos_per_second"] > 0 and summary["clip_seconds"] == pytest.approx(6 / 25)
    assert [(row["epoch"], row["steps"]) for row in run.read_metrics()] == [(1, 3), (2, 6)]
    assert run.read_config().streams["rgb"].data.crop == 32
    assert list(run.tensorboard.glob("rgb/events*"))
    assert run.model.stat().st_mode == run.summary.stat().st_mode


def test_train_keeps_the_weights_of_the_best_epoch(rgb_run):
    run = RunDirectory(rgb_run)
    best = max(run.read_metrics(), key=lambda row: (row["val_top1"], -row["val_loss"]))
    assert run.read_summary()["kept_epoch"] == {"rgb": best["epoch"]}
    scores, weight = run.read_scores("val")["rgb"], fastvar.load(rgb_run, "cpu").stored_model.weights["rgb"]
    scores.logits /= weight  # undoes the calibration, up to float32 rounding
    assert scores.loss == pytest.approx(best["val_loss"], rel=1e-6)


@pytest.mark.parametrize("name", ["rgb_run", "two_stream_run"])
def test_training_evaluate_and_predict_give_the_same_scores(name, request, run_command, tmp_path):
    directory = request.getfixturevalue(name)
    stored = [*RunDirectory(directory).read_scores().values()][-1]
    status, output, _ = run_command(
        "evaluate", directory, "--json", "--device", "cpu", "--scores", tmp_path / "again.json"
    )
    metrics = json.loads(output)
    assert status == 0 and {"videos", "top1", "mean_class_accuracy", "skipped"} <= set(metrics)
    assert metrics.items() <= RunDirectory(directory).read_summary().items()
    assert np.array_equal(read_scores(tmp_path / "again.json").logits, stored.logits)
    predicted = fastvar.load(directory, device="cpu").predict(stored.samples[0].path).probabilities
    assert [predicted[name] for name in stored.classes] == pytest.approx(stored.probabilities[0], abs=1e-6)


def test_evaluate_matches_other_data_by_class_name(rgb_run, data, run_command, tmp_path):
    shutil.copytree(data / "test" / "b", tmp_path / "other" / "b")
    shutil.copy(
        next(s.path for s in RunDirectory(rgb_run).read_dataset().train if s.label == 1), tmp_path / "other" / "b"
    )
    (tmp_path / "other" / "b" / "broken.avi").write_bytes(b"nothing")
    scores = tmp_path / "scores.json"
    status, output, _ = run_command("evaluate", rgb_run, "--data", tmp_path / "other", "--scores", scores)
    assert status == 0 and "broken.avi" in output and "1 not scored, as training saw them" in output
    assert read_scores(scores).labels.tolist() == [1] * 3


def test_evaluate_excludes_the_runs_training_videos(run_command, tmp_path):
    data = write_class_directories(tmp_path / "videos", videos=5, frames=3)
    run = RunDirectory(train_run(data, tmp_path / "run", "--epochs", 1, "data.holdout=0"))
    for data_directory in (data, shutil.copytree(data, tmp_path / "copy")):
        assert json.loads(run_command("evaluate", run.path, "--data", data_directory, "--json")[1])["videos"] == 2
    assert run.read_metrics()[0]["val_top1"] is None and run.read_summary()["train_videos"] == 8


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 2), (signal.SIGTERM, 3), (signal.SIGTERM, 4)])
def test_signal_saves_a_checkpoint_and_the_run_resumes_exactly(
    rgb_run, data, tmp_path, run_command, before_step, number, step
):
    before_step(step, lambda: signal.raise_signal(number))
    status, output, errors = run_command(*make_train_command(data, tmp_path))
    assert (status, output) == (128 + number, "") and "same command" in errors
    status, _, errors = run_command(*make_train_command(data, tmp_path))
    assert status == 0 and "Resuming" in errors
    assert_same_run(rgb_run, tmp_path)


def test_resume_after_crash_writes_no_duplicate_metrics(rgb_run, data, tmp_path, run_command, before_step):
    before_step(1, raise_sigterm)
    run_command(*make_train_command(data, tmp_path))
    checkpoint = RunDirectory(tmp_path).get_checkpoint_path("rgb")
    first_checkpoint = checkpoint.read_bytes()
    before_step(3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_command(*make_train_command(data, tmp_path))
    assert len(read_untimed_metrics(tmp_path)) == 1
    checkpoint.write_bytes(first_checkpoint)  # as if the later one had not reached the disk
    checkpoint.with_name(".abc.partial.safetensors").touch()
    assert_same_run(rgb_run, train_run(data, tmp_path))
    assert list(checkpoint.parent.iterdir()) == [checkpoint]


def test_more_epochs_extend_a_run_and_its_schedule(data, tmp_path):
    settings = ("train.patience=1", "train.optimizer=adamw", "train.lr=1e-5")
    train_run(data, tmp_path / "parts", *settings)
    train_run(data, tmp_path / "parts", *settings, "--epochs", 4)
    assert_same_run(train_run(data, tmp_path / "four", *settings, "--epochs", 4), tmp_path / "parts")
    assert read_untimed_metrics(tmp_path / "parts")[-1]["lr"] < 1e-5


def test_finished_run_is_unchanged_after_its_data_moves(rgb_run, data, tmp_path, run_command):
    expected_files = read_files(rgb_run)
    status, output, errors = run_command(
        *make_train_command(shutil.copytree(data, tmp_path / "moved"), rgb_run, "data.workers=3")
    )
    assert status == 0 and "already finished" in errors and "top-1" in output
    assert read_files(rgb_run) == expected_files


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["train.lr=0.5"], "train.lr was 0.001, and is now 0.5"),
        (["--epochs", 1], "train.epochs was 2, and is now 1"),
        (["--seed", 1, "--epochs", 3], "seed was 0"),
        (["--config", "htsnet"], "its streams are rgb"),
    ],
)
def test_resume_rejects_a_changed_config(rgb_run, data, run_command, change, message):
    expected_files = read_files(rgb_run)
    status, _, errors = run_command(*make_train_command(data, rgb_run, *change))
    assert status == 2 and message in errors
    assert read_files(rgb_run) == expected_files


def test_resume_rejects_changed_data(rgb_run, data, tmp_path, run_command):
    other = shutil.copytree(data, tmp_path / "other")
    write_video(other / "train/a/extra.avi", 6, seed=98)
    write_video(other / "test/a/atest0.avi", 9, seed=99)
    status, _, errors = run_command(*make_train_command(other, rgb_run))
    assert status == 2 and "extra.avi is new" in errors and "atest0.avi: its frames" in errors


def test_train_rejects_locked_and_foreign_directories(data, tmp_path, run_command):
    with lock_run(RunDirectory(tmp_path)):
        assert "another process" in run_command(*make_train_command(data, tmp_path))[2]
    (tmp_path / "config.yaml").write_text("mine")
    assert "not a run directory" in run_command(*make_train_command(data, tmp_path))[2]
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_default_run_directory_is_reused_only_by_the_same_command(data, tmp_path, run_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [argument for argument in make_train_command(data, "", "--epochs", 1) if argument not in ("--out", "")]
    error_outputs = [run_command(*command, "--seed", seed)[2] for seed in (0, 1, 0)]
    assert ["already finished" in errors for errors in error_outputs] == [False, False, True]
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize("kind", ["run", "checkpoint", "model"])
def test_commands_reject_a_newer_format(data, tmp_path, run_command, monkeypatch, kind):
    with monkeypatch.context() as patch:
        patch.setitem(serialization.VERSIONS, kind, 99)
        train_run(data, tmp_path, "--epochs", 1)
    status, _, errors = run_command(
        *(["evaluate", tmp_path] if kind == "model" else make_train_command(data, tmp_path))
    )
    assert status == 2 and "newer fastvar" in errors


def test_full_disk_preserves_the_last_checkpoint(rgb_run, data, tmp_path, run_command, before_step, monkeypatch):
    save = serialization.save_file

    def fail_save(tensors, path, metadata):
        path.write_bytes(b"half")
        raise serialization.SafetensorError("No space left on device")

    before_step(1, raise_sigterm)
    run_command(*make_train_command(data, tmp_path))
    monkeypatch.setattr(serialization, "save_file", fail_save)
    status, _, errors = run_command(*make_train_command(data, tmp_path))
    assert status == 2 and "No space left" in errors and "intact" in errors
    monkeypatch.setattr(serialization, "save_file", save)
    assert_same_run(rgb_run, train_run(data, tmp_path))


def test_persistent_nan_stops_the_run_and_preserves_a_finite_checkpoint(
    data, tmp_path, run_command, before_step, monkeypatch
):
    loss = torch.nn.functional.cross_entropy
    compute_nan_loss = lambda *arguments, **options: loss(*arguments, **options) * torch.nan  # noqa: E731
    before_step(4, lambda: monkeypatch.setattr(torch.nn.functional, "cross_entropy", compute_nan_loss))
    status, _, errors = run_command(*make_train_command(data, tmp_path, "--epochs", 9))
    tensors, train_state, *_ = read_checkpoint(RunDirectory(tmp_path).get_checkpoint_path("rgb"))
    assert status == 2 and "diverged" in errors and not RunDirectory(tmp_path).is_finished
    assert train_state.epoch == 1 and all(tensor.isfinite().all() for tensor in tensors.values())


def test_out_of_memory_hint_works_in_the_same_directory(data, tmp_path, run_command, monkeypatch):
    loss = torch.nn.functional.cross_entropy

    def compute_loss_with_memory_limit(logits, *arguments, **options):
        if logits.requires_grad and len(logits) > 2:
            raise torch.OutOfMemoryError
        return loss(logits, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", compute_loss_with_memory_limit)
    status, _, errors = run_command(*make_train_command(data, tmp_path))
    assert status == 2 and "train.accumulate=2" in errors and "train.batch_size=2" in errors
    train_run(data, tmp_path, "train.batch_size=2", "--epochs", 1)


def test_missing_files_are_skipped_and_listed_across_a_resume(rgb_run, data, tmp_path, run_command, before_step):
    data_copy, dataset = shutil.copytree(data, tmp_path / "videos"), RunDirectory(rgb_run).read_dataset()
    removed_path = data_copy / dataset.train[0].path.relative_to(data)
    (data_copy / "test/a/empty.avi").touch()
    before_step(3, lambda: (removed_path.unlink(), raise_sigterm()))
    run_command(*make_train_command(data_copy, tmp_path / "run"))
    summary = RunDirectory(train_run(data_copy, tmp_path / "run")).read_summary()
    assert sorted(Path(problem["path"]).name for problem in summary["skipped"]) == sorted(
        [removed_path.name, "empty.avi"]
    )
    assert (summary["videos"], summary["train_videos"]) == (6, 12)


def test_missing_data_directory_stops_a_run_that_then_resumes_exactly(
    rgb_run, data, tmp_path, run_command, before_step
):
    data_copy = shutil.copytree(data, tmp_path / "videos")
    before_step(4, lambda: data_copy.rename(tmp_path / "away"))
    status, _, errors = run_command(*make_train_command(data_copy, tmp_path / "run"))
    assert status == 2 and "still mounted" in errors
    (tmp_path / "away").rename(data_copy)
    assert_same_run(rgb_run, train_run(data_copy, tmp_path / "run"))


def test_two_streams_are_fused_by_weights_fitted_on_held_out_videos(two_stream_run):
    run = RunDirectory(two_stream_run)
    summary, held_out = run.read_summary(), run.read_scores("val")
    assert summary["streams"] == {name: run.read_scores()[name].top1 for name in ("rgb", "flow")}
    assert held_out.pop("fused").samples == run.read_dataset().val
    assert summary["fusion"] == {"weights": fit_fusion_weights(held_out, (0.5, 0.5)), "learned": True}


def test_two_stream_run_resumes_in_its_second_stream(
    two_stream_run, data, tmp_path, run_command, before_step, monkeypatch
):
    before_step(4, raise_sigterm)
    assert run_command(*make_train_command(data, tmp_path, *FLOW_OVERRIDES, config="htsnet"))[0] == 143
    monkeypatch.setattr(page, "write_report", WRITE_REPORT)
    status, output, errors = run_command(*make_train_command(data, tmp_path, *FLOW_OVERRIDES, config="htsnet"))
    assert status == 0 and "Resuming flow" in errors and "rgb epoch" not in errors
    assert all(f"{name} top-1" in output for name in ("rgb", "flow", "fused"))
    assert "<html" in RunDirectory(tmp_path).report.read_text()
    assert_same_run(two_stream_run, tmp_path)


def test_separately_trained_streams_fuse_into_the_same_model(two_stream_run, data, tmp_path, run_command):
    rgb, flow = (train_run(data, tmp_path / name, *FLOW_OVERRIDES, config=name) for name in ("mcn", "flow"))
    assert run_command("train", "--fuse", flow, rgb, "--out", tmp_path / "fused")[0] == 0
    fused, jointly_trained = (
        serialization.read_tensors(RunDirectory(run).model, "model") for run in (tmp_path / "fused", two_stream_run)
    )
    torch.testing.assert_close(fused[0], jointly_trained[0], atol=0, rtol=0)
    assert fused[1] == jointly_trained[1]
    assert "already holds a run" in run_command("train", "--fuse", flow, rgb, "--out", rgb)[2]
    assert "at least two streams" in run_command("train", "--fuse", rgb, rgb, "--out", tmp_path / "same")[2]
    run_without_holdout = train_run(data, tmp_path / "leaky", "--epochs", 1, "data.holdout=0")
    assert (
        "different val videos"
        in run_command("train", "--fuse", run_without_holdout, flow, "--out", tmp_path / "leak")[2]
    )


def test_profile_reports_phases_without_changing_the_run(rgb_run, data, tmp_path, run_command):
    status, output, _ = run_command(*make_train_command(data, tmp_path, "--profile"))
    assert status == 0 and all(phase in output for phase in ("waiting for data", "forward", "backward", "optimizer"))
    assert json.loads((tmp_path / "trace-rgb.json").read_text())["traceEvents"]
    assert_same_run(rgb_run, tmp_path)


def test_progress_bar_is_shown_on_a_terminal(data, tmp_path, run_command, monkeypatch):
    monkeypatch.setattr(stream_trainer, "_LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    errors = run_command(*make_train_command(data, tmp_path, "--epochs", 1))[2]
    assert "━" in errors and all(argument in errors for argument in ("loss", "top-1", "videos/s", "data wait", "left"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data", "nowhere"], "nowhere"),
        (["--device", "tpu"], "--device"),
        (["--device", "cuda:99"], "--device"),
        (["--gpus", 0], "--gpus"),
        (["--epochs", 0], "train.epochs"),
        (["--config", "htsnett"], "did you mean htsnet"),
    ],
)
def test_train_rejects_invalid_options_without_creating_a_directory(data, tmp_path, run_command, options, message):
    status, output, errors = run_command(*make_train_command(data, tmp_path / "run", *options))
    assert (status, output) == (2, "") and message in errors and not (tmp_path / "run").exists()


def test_public_loader_yields_one_epoch_per_iteration(data):
    overrides = ["data.segments=2", "data.crop=32", "data.resize=40,40", "data.holdout=0"]
    batches = fastvar.loader(data, batch_size=6, overrides=overrides, device="cpu")
    first, second = list(batches), list(batches)
    assert [tuple(clips.shape) for clips, _ in first] == [(size, 2, 3, 32, 32) for size in (6, 6, 4)]
    assert len(batches) == 3 and batches.classes == ["a", "b"]
    assert torch.cat([labels for _, labels in second]).bincount().tolist() == [8, 8]
    assert not torch.equal(first[0][0], second[0][0])
    [(clips, labels)] = fastvar.loader(data, "flow", "test", overrides=overrides)
    assert clips.shape == (6, 2, 10, 32, 32) and labels.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.gpu
def test_gpu_run_resumes_and_matches_evaluate(data, tmp_path, run_command, before_step):
    command = make_train_command(
        data, tmp_path, "--device", "cuda", "--amp", "--profile", "data.flow_length=2", config="htsnet"
    )
    before_step(14, raise_sigterm)
    assert [run_command(*command)[0] for _ in range(2)] == [143, 0]
    assert run_command("evaluate", tmp_path, "--scores", tmp_path / "again.json")[0] == 0
    assert np.array_equal(
        read_scores(tmp_path / "again.json").logits, RunDirectory(tmp_path).read_scores()["fused"].logits
    )


def test_training_through_dali_decodes_vp9_there_and_matches_the_default(tmp_path, monkeypatch):
    data = write_class_directories(tmp_path / "videos", videos=5, suffix=".mp4", codec="libvpx-vp9", size=(64, 64))
    write_video(data / "a" / "for_pyav.avi", seed=99)
    write_video(data / "b" / "for_pyav.avi", seed=98)
    run_pipeline, decoded = reader.run_pipeline, set()

    def record_run(settings, samples, output):
        seconds = run_pipeline(settings, samples, output)
        decoded.update(sample.is_encoded for sample in samples)
        return seconds

    call_step, step_clips = TrainStep.__call__, []
    monkeypatch.setattr(reader, "run_pipeline", record_run)
    monkeypatch.setattr(
        TrainStep, "__call__", lambda self, clips, *rest: step_clips.append(clips) or call_step(self, clips, *rest)
    )
    for backend in ("dali", "auto"):
        train_run(data, tmp_path / backend, f"data.backend={backend}", "train.epochs=1")
    dali_clips, cpu_clips = torch.cat(step_clips).chunk(2)
    assert decoded == {True, False}
    levels = (dali_clips - cpu_clips).abs().flatten(1).mean(1) * max(IMAGENET.std)
    assert levels.max() < TOLERANCE_LEVELS
