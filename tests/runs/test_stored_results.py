"""Stored results survive failed extensions, name their model, and are verified when read."""

import errno
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from fastvar import cli
from fastvar.metrics.scores import read_scores
from fastvar.reporting.html import page
from fastvar.runs import resume
from fastvar.runs.model_file import load_model, save_model
from fastvar.runs.resume import lock_run
from fastvar.runs.run_directory import RunDirectory
from fastvar.training.step.train_step import TrainStep
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import read_checksum, read_tensors, write_tensors
from tests.tiny_models import create_tiny_model
from tests.tiny_runs import RELEASED_DIRECTORY, assert_same_run, make_train_command, read_files

VIDEOS = RELEASED_DIRECTORY / "videos"
WRITE_REPORT = page.write_report


def make_command(run, epoch_count):
    return make_train_command(VIDEOS, run.path, "model.width=0.01", "model.use_3d=false", "--epochs", epoch_count)


def train_run(run, epoch_count):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(make_command(run, epoch_count))
    assert exit_info.value.code == 0
    return run


def read_results(run):
    scores = run.read_scores()["rgb"]
    return run.read_summary(), run.read_config(), run.read_metrics(), scores.logits.tolist(), run.model.read_bytes()


@pytest.fixture(scope="module", autouse=True)
def skip_report_rendering():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "write_report", lambda runs, out: out.touch())
        yield


@pytest.fixture(scope="module")
def one_epoch_run(tmp_path_factory):
    return train_run(RunDirectory(tmp_path_factory.mktemp("one_epoch")), 1)


@pytest.fixture(scope="module")
def three_epoch_run(tmp_path_factory):
    return train_run(RunDirectory(tmp_path_factory.mktemp("three_epochs")), 3)


@pytest.fixture
def run(one_epoch_run, tmp_path):
    return RunDirectory(shutil.copytree(one_epoch_run.path, tmp_path / "run"))


@pytest.mark.parametrize("supports_hard_links", [True, False])
def test_interrupted_extension_preserves_the_run_and_resumes(
    run, three_epoch_run, run_command, monkeypatch, supports_hard_links
):
    def reject_link(*_):
        raise PermissionError

    expected_files, run_step = read_files(run.path), TrainStep.__call__
    with monkeypatch.context() as patch:
        if not supports_hard_links:
            patch.setattr(Path, "hardlink_to", reject_link)
        patch.setattr(TrainStep, "__call__", lambda *args: (signal.raise_signal(signal.SIGTERM), run_step(*args))[1])
        assert run_command(*make_command(run, 3))[0] == 143
    assert expected_files.items() <= read_files(run.path).items()

    status, _, errors = run_command(*make_command(run, 1))
    assert status == 0 and "already finished" in errors and "incomplete extension" in errors
    status, _, errors = run_command(*make_command(run, 2))
    assert status == 2 and "being extended to rgb.train.epochs=3" in errors
    with monkeypatch.context() as patch:
        patch.setattr(page, "write_report", WRITE_REPORT)
        for command in (["report"], ["evaluate"], ["predict", VIDEOS / "test"]):
            assert run_command(command[0], run.path, *command[1:])[0] == 0

    options = "--config", run.extension.config, "--data", VIDEOS, "--out", run.path, "--device=cpu"
    status, _, errors = run_command("train", *options)
    assert status == 0 and "Resuming rgb at epoch 2, batch 2" in errors
    assert_same_run(three_epoch_run.path, run.path)
    assert not run.extension.path.exists() and len(list(run.tensorboard.glob("rgb/*"))) == 1


@pytest.mark.parametrize(
    "file_name", ["run.json", "config.yaml", "rgb.safetensors", "model.safetensors", "test-rgb.json", "summary.json"]
)
def test_full_disk_during_extension_preserves_the_run(run, three_epoch_run, run_command, monkeypatch, file_name):
    expected_files, replace_file = read_files(run.path), Path.replace

    def fail_write(source, destination):
        if destination.name == file_name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace_file(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_write)
        status, _, errors = run_command(*make_command(run, 3))
    assert status == 2 and "No space left" in errors
    assert expected_files.items() <= read_files(run.path).items()
    assert_same_run(three_epoch_run.path, train_run(run, 3).path)


def test_kill_at_any_step_of_the_commit_leaves_consistent_results(run, three_epoch_run, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    previous_results = read_results(run)
    with monkeypatch.context() as patch:
        patch.setattr(resume, "commit_extension", lambda run: None)
        train_run(run, 3)
    extended_results, observed_epoch_counts = read_results(run.extension), []

    def kill_after(function, remaining_calls):
        def call(*args, **kwargs):
            if next(remaining_calls) <= 0:
                raise Killed
            return function(*args, **kwargs)

        return call

    for call_count in itertools.count():
        copy = RunDirectory(shutil.copytree(run.path, tmp_path / str(call_count)))
        remaining_calls = itertools.count(call_count, -1)
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, kill_after(getattr(os, name), remaining_calls))
            try:
                with lock_run(copy):
                    break
            except Killed:
                pass
        assert read_results(copy) in (previous_results, extended_results)
        observed_epoch_counts.append(copy.read_summary()["epochs"]["rgb"])
        with lock_run(copy):
            assert read_results(copy) == extended_results and not copy.report.exists()
            assert not copy.extension.config.exists() and len(list(copy.tensorboard.glob("rgb/*"))) == 1
        assert_same_run(three_epoch_run.path, copy.path)
    assert observed_epoch_counts == sorted(observed_epoch_counts) and set(observed_epoch_counts) == {1, 3}


@pytest.mark.parametrize("is_truncated", [True, False])
def test_damaged_checkpoint_is_rejected_before_the_run_changes(run, run_command, is_truncated):
    content = run.get_checkpoint_path("rgb").read_bytes()
    midpoint = len(content) // 2
    run.get_checkpoint_path("rgb").write_bytes(content[:midpoint].ljust(0 if is_truncated else len(content), b"\0"))
    expected_files = read_files(run.path)
    status, _, errors = run_command(*make_command(run, 3))
    assert status == 2 and f"{run.get_checkpoint_path('rgb')} is damaged" in errors
    assert read_files(run.path) == expected_files and run_command(*make_command(run, 1))[0] == 0


def test_scores_name_their_model_and_extension_archives_stale_ones(run, run_command):
    previous_checksum = json.loads(run_command("evaluate", run.path, "--json")[1])["model"]
    assert previous_checksum == read_checksum(run.model, "model") == run.read_summary()["model"]
    evaluation = json.loads((run.scores_directory / "evaluation.json").read_text())
    assert evaluation.pop("model") == previous_checksum
    (run.scores_directory / "evaluation-unnamed.json").write_text(json.dumps(evaluation))
    (run.scores_directory / "notes.json").write_text("{}")

    checksum = train_run(run, 3).read_summary()["model"]
    assert previous_checksum != checksum == read_checksum(run.model, "model")
    checksums = {
        str(path.relative_to(run.scores_directory)): json.loads(path.read_text()).get("model")
        for path in run.scores_directory.rglob("*.json")
    }
    assert checksums == {
        "val-rgb.json": checksum,
        "test-rgb.json": checksum,
        "notes.json": None,
        f"superseded/{previous_checksum[7:19]}/evaluation.json": previous_checksum,
        "superseded/unknown/evaluation-unnamed.json": None,
    }


def test_results_are_not_presented_for_a_substituted_model(run, run_command):
    model = load_model(run.path)
    model.classes.reverse()
    checksum = save_model(run.model, model)
    for read in (run.read_summary, run.read_scores):
        with pytest.raises(UserError, match="produced by another model"):
            read()
    assert run_command("evaluate", run.path)[0] == 0
    assert read_scores(run.scores_directory / "evaluation.json").model_checksum == checksum


def test_commands_reject_a_partly_zeroed_model(run, run_command, tmp_path):
    content = run.model.read_bytes()
    run.model.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    warm_start = *make_command(RunDirectory(tmp_path / "other"), 1), f"model.pretrained={run.path}"
    for command in (["predict", run.path, VIDEOS / "test"], ["evaluate", run.path], warm_start):
        status, output, errors = run_command(*command)
        assert (status, output) == (2, "") and "checksum" in errors


def test_no_single_bit_flip_changes_what_is_read(tmp_path):
    path, generator = tmp_path / "file.safetensors", np.random.default_rng(0)
    tensors = {
        "weight": torch.arange(24.0).reshape(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "half": torch.ones(3, dtype=torch.bfloat16),
        "mask": torch.tensor([True, False]),
        "scalar": torch.tensor(7),
        "strided": torch.arange(8.0)[::8],
        "empty": torch.zeros(0, 4),
    }
    checksum = write_tensors(path, "model", tensors, {"classes": ["a", "b"]})
    original, (_, expected_content) = path.read_bytes(), read_tensors(path, "model")
    assert expected_content["checksum"] == checksum
    for offset in range(len(original)):
        damaged = bytearray(original)
        damaged[offset] ^= 1 << int(generator.integers(8))
        path.unlink()
        path.write_bytes(damaged)
        try:
            actual_tensors, actual_content = read_tensors(path, "model")
        except UserError:
            continue
        assert actual_content == expected_content
        torch.testing.assert_close(actual_tensors, tensors, rtol=0, atol=0)


def test_file_without_checksum_opens_with_the_same_identifier(tmp_path):
    path, tensors = tmp_path / "file.safetensors", {"weight": torch.ones(3)}
    checksum = write_tensors(path, "model", tensors, {})
    with safe_open(path, "pt") as file:
        metadata = {"fastvar": file.metadata()["fastvar"]}
    save_file(tensors, path, metadata)
    assert read_checksum(path, "model") is None and read_tensors(path, "model")[1]["checksum"] == checksum


@pytest.mark.parametrize("name", ["htsnet", "mdf", "probe"])
def test_load_model_restores_every_tensor_without_initializing_the_layers(tmp_path, name):
    expected_model, filled_counts = create_tiny_model(name), []
    save_model(tmp_path / "model.safetensors", expected_model)

    class RandomFillRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function in (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default):
                filled_counts.append(args[0].numel())
            return function(*args, **kwargs or {})

    with RandomFillRecorder():
        model = load_model(tmp_path)
    assert max(filled_counts, default=0) <= (101 * 101 if name == "mdf" else 0)  # MDF's orthogonal LSTM matrices
    for stream_name, stream in model.streams.items():
        expected_state = expected_model.streams[stream_name].network.state_dict()
        torch.testing.assert_close(stream.network.state_dict(), expected_state, rtol=0, atol=0)
