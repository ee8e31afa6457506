"""The `finetune` recipe, on tiny encoders."""

import signal

import pytest
import torch

from fastvar.inference.scoring import score_streams
from fastvar.models.encoder_probe import UpperLayers
from fastvar.runs.model_file import load_model
from fastvar.runs.run_directory import RunDirectory
from fastvar.training import finetuning
from fastvar.training.step.train_step import TrainStep
from fastvar.utils.serialization import read_tensors
from tests.tiny_encoders import write_encoder
from tests.tiny_runs import assert_same_run, write_split_videos


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_split_videos(tmp_path_factory.mktemp("videos"), train=6, test=1)


@pytest.fixture
def create_command(videos, tmp_path):
    """Returns the command that fine-tunes the encoder in `tmp_path`/encoder into the directory `name`."""

    def create(name, *overrides):
        settings = "data.holdout=0.3", "data.segments=4", "data.crop=32", "data.resize=32,32", "model.layers=1,3"
        arguments = "--config=finetune", "--data", videos, "--out", tmp_path / name, "--device=cpu"
        training = "train.epochs=2", "train.batch_size=4", "train.lr=0.001"
        return "train", *arguments, f"model.backbone={tmp_path / 'encoder'}", *settings, *training, *overrides

    return create


def set_baseline(monkeypatch, top1):
    fit_initial_head = finetuning.FinetuneTrainer._fit_initial_head
    monkeypatch.setattr(
        finetuning.FinetuneTrainer, "_fit_initial_head", lambda *arguments: (top1, fit_initial_head(*arguments)[1])
    )


def read_model(directory):
    return read_tensors(RunDirectory(directory).model, "model")[0]


@pytest.mark.parametrize(
    ("model_type", "block_name"),
    [("xclip_vision_model", "blocks.2."), pytest.param("videomae", "layer.2.", marks=pytest.mark.slow)],
)
def test_last_blocks_are_trained_or_the_probe_is_kept(
    model_type, block_name, create_command, tmp_path, run_command, monkeypatch
):
    write_encoder(tmp_path / "encoder", model_type)
    for name, baseline in (("kept", 2.0), ("tuned", -0.5)):
        with monkeypatch.context() as patch:
            set_baseline(patch, baseline)
            status, _, errors = run_command(*create_command(name, "model.trained_blocks=1"))
        assert status == 0, errors
        assert ("keeps the linear head" in errors) == (name == "kept")
    probe_command = [
        argument for argument in create_command("probe", "model.name=probe") if "train." not in str(argument)
    ]
    assert run_command(*probe_command)[0] == 0
    probe, tuned = read_model(tmp_path / "probe"), read_model(tmp_path / "tuned")
    torch.testing.assert_close(read_model(tmp_path / "kept"), probe, atol=0, rtol=0)
    changed_names = [name for name in probe if ".backbone." in name and not probe[name].equal(tuned[name])]
    assert changed_names and all(block_name in name for name in changed_names)
    run = RunDirectory(tmp_path / "tuned")
    checkpoint_names = read_tensors(run.get_checkpoint_path("rgb"), "checkpoint")[0]
    assert all(block_name in name for name in checkpoint_names if "backbone" in name)
    # The stored 16-bit weights are those that the kept epoch was validated with.
    kept_row = run.read_metrics()[run.read_summary()["kept_epoch"]["rgb"] - 1]
    scores = score_streams(load_model(run.path).streams, run.read_dataset().val, ["a", "b"])["rgb"]
    assert scores.loss == pytest.approx(kept_row["val_loss"], abs=1e-6)


@pytest.mark.parametrize("learning_rate", [1e-4, 0.03])
def test_validation_is_never_worse_than_the_linear_heads(learning_rate, create_command, tmp_path, run_command):
    write_encoder(tmp_path / "encoder", "vjepa2")
    assert run_command(*create_command("tuned", f"train.lr={learning_rate}"))[0] == 0
    probe_command = [
        argument for argument in create_command("probe", "model.name=probe") if "train." not in str(argument)
    ]
    assert run_command(*probe_command)[0] == 0
    tuned, probe = (RunDirectory(tmp_path / name).read_scores("val")["rgb"] for name in ("tuned", "probe"))
    assert tuned.top1 >= probe.top1


def test_finetuning_resumes_exactly_unless_the_encoder_changed(create_command, tmp_path, run_command, monkeypatch):
    write_encoder(tmp_path / "encoder", "vjepa2")
    set_baseline(monkeypatch, -0.5)
    input_counts, compute_input = [], UpperLayers.compute_input
    monkeypatch.setattr(
        UpperLayers, "compute_input", lambda *arguments: input_counts.append(1) or compute_input(*arguments)
    )
    assert run_command(*create_command("whole"))[0] == 0
    assert len(input_counts) == len(RunDirectory(tmp_path / "whole").read_dataset().train)
    steps, run_step = [], TrainStep.__call__

    def interrupt_third_step(*arguments):
        steps.append(None)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGTERM)
        return run_step(*arguments)

    monkeypatch.setattr(TrainStep, "__call__", interrupt_third_step)
    assert run_command(*create_command("resumed"))[0] == 128 + signal.SIGTERM
    with monkeypatch.context() as patch:  # as after an update on the hub
        patch.setattr(finetuning, "compute_backbone_checksum", lambda _: "sha256:" + "0" * 64)
        assert "weights of model.backbone have changed" in run_command(*create_command("resumed"))[2]
    assert "Resuming rgb at epoch 2" in run_command(*create_command("resumed"))[2]
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_without_validation_videos_the_linear_head_is_kept(create_command, tmp_path, run_command):
    write_encoder(tmp_path / "encoder", "vjepa2")
    status, _, errors = run_command(*create_command("run", "data.holdout=0"))
    assert status == 0 and "no validation videos" in errors


def test_convolutional_backbone_is_rejected(create_command, run_command):
    status, _, errors = run_command(*create_command("run", "model.backbone=resnet18"))
    assert status == 2 and "needs a video encoder" in errors
