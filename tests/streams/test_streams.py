"""Registered models, and runs of any number of streams."""

import ast
import json
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml

import fastvar
from fastvar import cli, models
from fastvar.config.data import MODALITIES
from fastvar.models import registry
from fastvar.recipes.config import load_config
from fastvar.recipes.files import FUSED
from fastvar.runs.run_directory import RunDirectory
from fastvar.training.step.train_step import TrainStep
from tests.tiny_runs import assert_same_run, write_split_videos

PACKAGE = Path(fastvar.__file__).parent
# These define the names, convert files that stored them, or look for MMAction2's directory called "flow".
NAME_TEST_EXEMPTIONS = ("models", "config/data.py", "runs/migrations.py", "datasets/layouts/detection.py")
TOY_MODEL = """
from dataclasses import dataclass

from torch import nn

from fastvar.config.model import ModelConfig
from fastvar.models.network import Network
from fastvar.models.registry import ModelSpec, register_model
from fastvar.structures.normalization import Normalization


@dataclass(kw_only=True)
class ToyConfig(ModelConfig):
    hidden_size: int = 8


class Toy(Network):
    def __init__(self, config, class_count, input_spec, load_pretrained):
        super().__init__()
        self.projection = nn.Linear(input_spec.channels, config.hidden_size)
        self.head = nn.Linear(config.hidden_size, class_count)

    def embed(self, clips):
        return self.projection(clips.mean((1, 3, 4))).tanh()


register_model(ModelSpec("toy", ToyConfig, Toy, lambda config: Normalization((128.0,), (8.0,))))
"""
SHARED_SETTINGS = {
    "model": {"pretrained": False, "backbone": "resnet18", "width": 0.05},
    "data": {"segments": 2, "resize": [32, 32], "crop": 32, "flow_length": 1, "holdout": 0.25},
    "train": {"epochs": 2, "batch_size": 4},
}
# The first name is a prefix of the second, which is an attribute of nn.Module.
STREAMS = {
    "trai": {"model": {"name": "toy", "hidden_size": 5}},
    "training": {"model": {"name": "toy", "hidden_size": 7}, "data": {"segments": 3}},
    "motion": {"model": {"name": "flow"}, "data": {"modality": "flow"}, "train": {"epochs": 1}},
}


@pytest.fixture(scope="module", autouse=True)
def toy_model(tmp_path_factory):
    """Add one file to the `fastvar.models` package."""
    directory = tmp_path_factory.mktemp("models")
    (directory / "toy.py").write_text(TOY_MODEL)
    specs = registry.list_model_specs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "__path__", [*models.__path__, str(directory)])
        patch.setattr(registry, "_MODEL_SPECS", specs)
        registry._import_model_modules.cache_clear()
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_split_videos(tmp_path_factory.mktemp("videos"), train=4, test=2)


def create_command(data, output_directory, *overrides, stream_names=tuple(STREAMS)):
    recipe = output_directory.with_suffix(".yaml")
    recipe.write_text(yaml.safe_dump(SHARED_SETTINGS | {name: STREAMS[name] for name in stream_names}, sort_keys=False))
    return ["train", f"--config={recipe}", f"--data={data}", f"--out={output_directory}", "--device=cpu", *overrides]


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "three"
    with pytest.raises(SystemExit, match="0"):
        cli.main(create_command(data, path))
    return RunDirectory(path)


def test_model_in_one_new_file_trains_evaluates_and_predicts(data, tmp_path, run_command):
    overrides = ["model.name=toy", "model.hidden_size=3", "data.resize=32,32", "data.crop=32", "train.epochs=2"]
    assert run_command("train", "--config=mcn", "--data", data, "--out", tmp_path, "--device=cpu", *overrides)[0] == 0
    run, model = RunDirectory(tmp_path), fastvar.load(tmp_path, "cpu")
    scores = run.read_model_scores()
    assert run.report.exists() and run.read_config().streams["rgb"].model.hidden_size == 3
    assert json.loads(run_command("evaluate", tmp_path, "--json")[1])["top1"] == scores.top1
    probabilities = [list(model.predict(sample.path).probabilities.values()) for sample in scores.samples]
    np.testing.assert_allclose(probabilities, scores.probabilities, atol=1e-6)
    assert model.embed(scores.samples[0].path).shape == (3,)
    with pytest.raises(fastvar.UserError, match=r"model\.backbone has no effect"):
        load_config("mcn", ["model.name=toy", "model.backbone=resnet18"])


def test_three_streams_are_trained_fused_and_reported(run, run_command):
    summary, scores = run.read_summary(), run.read_scores()
    assert summary["epochs"] == {"trai": 2, "training": 2, "motion": 1}
    assert summary["streams"] == {name: scores[name].top1 for name in STREAMS}
    assert [row["stream"] for row in run.read_metrics()] == ["trai", "trai", "training", "training", "motion"]
    assert summary["scoring_decoder"] == {"trai": {"pipeline": "cpu"}, "training": {"pipeline": "cpu"}, "motion": {}}
    weights = summary["fusion"]["weights"]
    expected_logits = sum(weights[name] * scores[name].logits for name in STREAMS)
    np.testing.assert_allclose(run.read_model_scores().logits, expected_logits, atol=1e-5)
    assert json.loads(run_command("evaluate", run.path, "--json")[1])["streams"] == summary["streams"]
    assert all(name in run.report.read_text() for name in STREAMS)
    assert run_command("evaluate", run.path, "--scores", run.get_scores_path("motion"))[0] == 2


@pytest.mark.parametrize("name", [None, *STREAMS])
def test_prediction_uses_all_streams_or_the_named_one(run, name):
    scores = run.read_scores()[name or FUSED]
    predictions = fastvar.load(run.path, "cpu", stream=name).predict_many(sample.path for sample in scores.samples)
    probabilities = [list(prediction.probabilities.values()) for prediction in predictions]
    np.testing.assert_allclose(probabilities, scores.probabilities, atol=1e-5)


def test_export_has_one_input_for_each_stream(run, data, tmp_path, run_command):
    assert run_command("export", run.path, "--out", tmp_path / "model.onnx")[0] == 0
    inputs = {
        name: next(iter(fastvar.loader(data, run.config, "test", stream=name, device="cpu")))[0].contiguous().numpy()
        for name in STREAMS
    }
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], inputs)
    np.testing.assert_allclose(logits, run.read_model_scores().logits, atol=1e-4)


def test_run_resumes_in_its_second_stream_with_its_kernel_selection(run, data, tmp_path, run_command, monkeypatch):
    command, call_step, restored_selections = create_command(data, tmp_path / "run"), TrainStep.__call__, []

    def select_and_interrupt(step, *arguments):
        if step.network.head.in_features == 7:
            step.kernel_selection = {"convolution": "triton"}
            signal.raise_signal(signal.SIGTERM)
        return call_step(step, *arguments)

    def record_selection(step, *arguments):
        restored_selections.append(step.kernel_selection)
        return call_step(step, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", select_and_interrupt)
    assert run_command(*command)[0] == 128 + signal.SIGTERM
    assert "training.train.lr was 0.001" in run_command(*command, "training.train.lr=0.5")[2]
    monkeypatch.setattr(TrainStep, "__call__", record_selection)
    assert "Resuming training at epoch 1" in run_command(*command)[2]
    assert_same_run(run.path, tmp_path / "run")
    assert restored_selections[0] == {"convolution": "triton"}
    selections = RunDirectory(tmp_path / "run").read_summary()["kernel_selection"]
    assert selections == {"trai": {}, "training": {"convolution": "triton"}, "motion": {}}


def test_each_stream_warm_starts_from_the_stream_of_its_name(run, data, tmp_path, run_command):
    command = create_command(data, tmp_path / "run", f"model.pretrained={run.path}", "train.lr=1e-12", "--epochs=1")
    assert run_command(*command)[0] == 0
    before, after = (fastvar.load(path, "cpu").stored_model.streams for path in (run.path, tmp_path / "run"))
    for name in STREAMS:
        torch.testing.assert_close(*(dict(streams[name].network.named_parameters()) for streams in (before, after)))


def test_fuse_takes_any_number_of_runs_and_renames_repeated_streams(run, data, tmp_path, run_command):
    assert run_command(*create_command(data, tmp_path / "one", "seed=1", stream_names=["trai"]))[0] == 0
    settings = "fusion.learn=false", "fusion.weights=1,2,3,4"
    assert run_command("train", "--fuse", run.path, tmp_path / "one", *settings, "--out", tmp_path / "all")[0] == 0
    fused = RunDirectory(tmp_path / "all")
    assert fused.read_summary()["fusion"]["weights"] == {"trai": 1, "training": 2, "motion": 3, "trai_2": 4}
    assert fused.read_summary()["epochs"] == run.read_summary()["epochs"] | {"trai_2": 2}
    expected_logits = RunDirectory(tmp_path / "one").read_model_scores().logits
    weight = fastvar.load(tmp_path / "one", "cpu").stored_model.weights["trai"]
    assert weight != 1
    np.testing.assert_allclose(weight * fused.read_scores()["trai_2"].logits, expected_logits, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mcn", {"width": 0}, "model.width must be above 0"),
        ("mcn", {"echoes": True}, "model.name=mcn has no setting model.echoes"),
        ("mcn", {"shortcut": "none"}, "model.shortcut must be one of pad, conv"),
        ("flow", {"dropout": 1}, "model.dropout must be at least 0 and below 1"),
        ("flow", {"flow_length": 0}, "flow_length must be above 0"),
        ("mnc", {}, "model.name must be one of"),
    ],
)
def test_create_model_validates_its_settings(name, settings, message):
    with pytest.raises(fastvar.UserError, match=message):
        fastvar.create_model(name, **settings)


def test_loader_builds_no_network(data, monkeypatch):
    monkeypatch.setitem(registry._MODEL_SPECS, "toy", replace(registry.get_model_spec("toy"), create_network=None))
    clips, _ = next(iter(fastvar.loader(data, overrides=["model.name=toy", "data.crop=32"], device="cpu")))
    assert -16 <= clips.min() < 0 < clips.max() <= 16


def find_name_tests(source):
    """Return the lines that compare with or index by a model's or a stream's name, or import a model's module."""
    specs = registry.list_model_specs()
    names, modules = {*specs, *MODALITIES}, {f"fastvar.models.{name}" for name in specs}
    lines = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=module) if module in modules:
                lines.append(node.lineno)
            case ast.Compare() | ast.Subscript() | ast.MatchValue() | ast.Tuple() | ast.List() | ast.Set():
                children = ast.iter_child_nodes(node)
                lines += [
                    child.lineno for child in children if isinstance(child, ast.Constant) and child.value in names
                ]
    return lines


def test_no_module_compares_with_a_model_or_stream_name():
    for example in ('a == "probe"', 'a in ("rgb", 1)', 'a["flow"]', "from fastvar.models.mdf import MDF"):
        assert find_name_tests(example) == [1]
    paths = [
        path
        for path in PACKAGE.rglob("*.py")
        if not any(path.is_relative_to(PACKAGE / exemption) for exemption in NAME_TEST_EXEMPTIONS)
    ]
    assert len(paths) > 50
    assert not [f"{path}:{line}" for path in paths for line in find_name_tests(path.read_text())]
