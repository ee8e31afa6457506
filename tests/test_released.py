"""Run directories of earlier releases. released/ has one for each format version, and their videos."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
import yaml

import fastvar
from fastvar.inference.scoring import iterate_features
from fastvar.runs.model_file import load_model
from fastvar.runs.run_directory import RunDirectory
from fastvar.training.step.train_step import TrainStep
from fastvar.utils.serialization import read_tensors, write_tensors
from tests.tiny_runs import RELEASED_DIRECTORY, assert_same_run, copy_released_run, make_train_command

SETTINGS = ("model.width=0.01", "model.use_3d=false", "data.flow_length=2", "data.test_views=1")
# With today's `light` recipe, these wrote released/v3.
V3_SETTINGS = (
    *("model.backbone=resnet18", "model.pretrained=false", "model.width=0.01", "data.holdout=0.25"),
    *("data.resize=36,36", "flow.data.crop=32", "data.flow_length=2", "data.flow_bound=4", "data.test_segments=2"),
    *("train.epoch_size=8", "train.lr=0.001", "train.epochs=1"),
)


@pytest.fixture(params=sorted(path.name for path in RELEASED_DIRECTORY.glob("v[0-9]*")))
def root(request, tmp_path):
    return copy_released_run(request.param, tmp_path / "released")


def test_released_run_scores_as_it_did_and_can_be_reported(root, run_command):
    run = RunDirectory(root / "run")
    expected, model = run.read_scores()["fused"], fastvar.load(run.path, "cpu")
    probabilities = [list(model.predict(sample.path).probabilities.values()) for sample in expected.samples]
    assert np.ptp(expected.probabilities, axis=0).max() > 1e-4
    np.testing.assert_allclose(probabilities, expected.probabilities, atol=2e-5)
    assert json.loads(run_command("evaluate", run.path, "--json")[1])["top1"] == run.read_summary()["top1"]
    assert run_command("report", run.path)[0] == 0


@pytest.mark.parametrize("root", ["v1"], indirect=True)
def test_released_run_can_be_extended_by_its_command(root, run_command):
    status, _, errors = run_command(*make_train_command(root / "videos", root / "run", *SETTINGS, config="htsnet"))
    assert status == 0 and "Resuming rgb at epoch 2" in errors and "Resuming flow at epoch 2" in errors
    assert RunDirectory(root / "run").read_summary()["epochs"] == {"rgb": 2, "flow": 2}


def test_released_run_can_be_extended_from_its_config(root, run_command):
    run = RunDirectory(root / "run")
    command = "train", "--config", run.config, "--data", root / "videos", "--out", run.path, "--device=cpu"
    status, _, errors = run_command(*command, "flow.train.epochs=2")
    assert status == 0 and "Resuming flow at epoch 2" in errors
    assert run.read_summary()["epochs"] == {"rgb": 1, "flow": 2}


def test_released_run_resumes_after_interruption(root, run_command):
    run = RunDirectory(root / "run")
    expected_scores = run.read_scores()
    run.summary.unlink()
    run.model.unlink()
    command = "train", "--config", run.config, "--data", root / "videos", "--out", run.path, "--device=cpu"
    assert run_command(*command)[0] == 0
    for name in ("rgb", "flow"):  # their fusion is fitted again
        np.testing.assert_allclose(run.read_scores()[name].logits, expected_scores[name].logits, atol=1e-4)


@pytest.mark.parametrize("root", ["v3"], indirect=True)
def test_version_3_command_extends_its_run_after_the_recipe_gains_a_setting(root, run_command, monkeypatch):
    monkeypatch.chdir(root)
    recipe = root / "recipes" / "default.yaml"
    recipe.parent.mkdir()
    recipe.write_text(yaml.safe_dump({"base": "light", "flow": {"data": {"flow_lossless": True}}}))
    command = ["train", "--config", recipe, "--data", "videos", "--device=cpu", *V3_SETTINGS]
    run = RunDirectory("run")
    command += ["--out", run.path]
    status, _, errors = run_command(*command, "flow.data.flow_lossless=true")
    assert status == 2 and "flow_lossless was False, and is now True" in errors
    status, _, errors = run_command(*command)
    assert status == 0 and "already finished" in errors and "flow.data.flow_lossless" in errors

    run_step = TrainStep.__call__
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", lambda *args: (signal.raise_signal(signal.SIGTERM), run_step(*args))[1])
        assert run_command(*command, "flow.train.epochs=3")[0] == 143
    assert "Resuming flow at epoch 2, batch 2" in run_command(*command, "flow.train.epochs=3")[2]
    assert "already finished" in run_command(*command, "flow.train.epochs=3")[2]
    assert run.read_summary()["epochs"] == {"rgb": 1, "flow": 3}
    assert not load_model(run.path).streams["flow"].data.flow_lossless


@pytest.mark.parametrize("root", ["v3"], indirect=True)
def test_version_3_linear_probe_checkpoint_resumes_mid_epoch(root, run_command):
    run = RunDirectory(root / "run")
    tensors, content = read_tensors(run.get_checkpoint_path("rgb"), "checkpoint")
    expected_features = tensors["probe.features"].clone()
    assert any(key.startswith("optimizer.") or key.startswith("scaler.") for key in tensors)
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith("best.")}
    tensors["probe.gathered"][1:], tensors["probe.features"][1:], tensors["network.head.weight"][:] = False, 0, 0
    content["position"] |= {"epoch": 0, "batch": 1, "history": []}
    write_tensors(run.get_checkpoint_path("rgb"), "checkpoint", tensors, content)
    run.summary.unlink()
    run.model.unlink()
    command = "train", "--config", run.config, "--data", root / "videos", "--out", run.path, "--device=cpu"
    assert run_command(*command)[0] == 0
    tensors, _ = read_tensors(run.get_checkpoint_path("rgb"), "checkpoint")
    (batch,) = iterate_features([load_model(run.path).streams["rgb"]], run.read_dataset().train)
    np.testing.assert_allclose(batch.features[0], expected_features, atol=1e-4)
    assert tensors["network.head.weight"].any()


def test_tagged_resnet_stored_under_timms_keys_loads_and_resumes(tmp_path, run_command):
    def train(out, epochs):
        settings = ("model.backbone=resnet18.tv_in1k", "model.use_3d=false", f"train.epochs={epochs}")
        assert run_command(*make_train_command(RELEASED_DIRECTORY / "videos", out, *settings))[0] == 0

    train(tmp_path / "new", 1)
    old = RunDirectory(shutil.copytree(tmp_path / "new", tmp_path / "old"))
    for kind, path in (("model", old.model), ("checkpoint", old.get_checkpoint_path("rgb"))):
        tensors, content = read_tensors(path, kind)
        renamed = {key.replace("backbone.", "backbone.net."): tensor for key, tensor in tensors.items()}
        write_tensors(path, kind, renamed, content | {"version": 1})
    new, stored = (load_model(tmp_path / name).streams["rgb"] for name in ("new", "old"))
    warm_started = fastvar.create_model("mcn", 2, str(old.path), backbone=stored.model.backbone, use_3d=False)
    for network in (stored.network, warm_started):
        torch.testing.assert_close(network.state_dict(), new.network.state_dict(), rtol=0, atol=0)
    for name in ("new", "old"):
        train(tmp_path / name, 2)
    assert_same_run(tmp_path / "new", old.path)
