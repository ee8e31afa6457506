"""Probes on video encoders, from training to prediction, and their feature cache."""

import os
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import fastvar
from fastvar.inference import scoring
from fastvar.models.encoders import wrapped
from fastvar.recipes.config import load_config
from fastvar.runs.model_file import load_model
from fastvar.runs.run_directory import RunDirectory
from fastvar.structures.samples import Sample
from fastvar.utils.serialization import read_tensors
from fastvar.video.factory import open_video
from tests.tiny_encoders import MEAN, write_encoder
from tests.tiny_runs import write_split_videos
from tests.videos import write_video

VIDEO_COUNT = 12


class FrameConvolution(nn.Module):
    def __init__(self, activation=torch.relu):
        super().__init__()
        self.convolution, self.activation = nn.Conv2d(3, 8, 8, 8), activation

    def forward(self, clips):
        return self.activation(self.convolution(clips.flatten(0, 1))).mean((2, 3)).unflatten(0, clips.shape[:2])


@pytest.fixture
def videos(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path / "cache"))
    return write_split_videos(tmp_path / "videos", train=4, test=2)


@pytest.fixture
def train_probe(videos, tmp_path, run_command):
    """Trains a probe on `backbone` into the directory `name`, and returns the run."""
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("model: {name: probe}\ndata: {holdout: 0.25}")

    def train(name, backbone, *overrides):
        arguments = "--config", recipe, "--data", videos, "--out", tmp_path / name, "--device=cpu"
        status, _, errors = run_command("train", *arguments, f"model.backbone={backbone}", *overrides)
        assert status == 0, errors
        return RunDirectory(tmp_path / name)

    return train


@pytest.fixture
def pass_sizes(monkeypatch):
    """The number of clips in each forward pass so far."""
    sizes, embed_passes = [], scoring.embed_passes
    monkeypatch.setattr(
        scoring,
        "embed_passes",
        lambda network, passes, dtype: sizes.extend(map(len, passes)) or embed_passes(network, passes, dtype),
    )
    return sizes


@pytest.mark.parametrize("kind", ["xclip_vision_model", "vjepa2", "videomae", "timm", "module"])
def test_model_file_alone_gives_the_runs_scores(kind, tmp_path, train_probe, monkeypatch):
    directory = tmp_path / "encoder"
    if kind == "module":
        fastvar.register_encoder("mine", FrameConvolution(), frame_count=3, size=16)
        run = train_probe("run", "mine")
    elif kind == "timm":
        run = train_probe("run", "vit_tiny_patch16_224", "model.pretrained=false", "model.layers=1", "data.crop=32")
    else:
        write_encoder(directory, kind)
        run = train_probe("run", directory, "model.layers=1,-2")
        shutil.rmtree(directory)
    stored_tensors = read_tensors(run.model, "model")[0]
    matrices = [tensor for name, tensor in stored_tensors.items() if "backbone" in name and tensor.dim() > 1]
    assert {tensor.dtype for tensor in matrices} == {torch.float16}
    assert set(read_tensors(run.get_checkpoint_path("rgb"), "checkpoint")[0]) == {
        "network.head.weight",
        "network.head.bias",
    }
    if kind == "module":
        monkeypatch.delitem(wrapped.REGISTERED_ENCODERS, "mine")
        with pytest.raises(fastvar.UserError, match=r"register_encoder\('mine'"):
            fastvar.load(run.path)
        fastvar.register_encoder("mine", FrameConvolution())  # with other weights
    scores, stream = run.read_model_scores(), load_model(run.model).streams["rgb"]
    for sample, expected in zip(scores.samples, scores.logits, strict=True):
        actual = scoring.compute_outputs(stream, scoring.read_stream_clips(stream, open_video(sample)))
        np.testing.assert_array_equal(stream.weight * actual[0, :-1], expected)


def test_input_defaults_to_the_encoders(tmp_path):
    write_encoder(tmp_path, "vjepa2")
    (recipe := tmp_path / "recipe.yaml").write_text(f"model: {{name: probe, backbone: {tmp_path}}}")
    stream = load_config(recipe).streams["rgb"]
    assert (stream.data.segments, stream.data.resize, stream.data.crop) == (4, (32, 32), "auto")
    assert stream.data.keep_aspect
    assert stream.spec.get_normalization(stream.model).mean == pytest.approx([255 * value for value in MEAN])
    assert load_config(recipe, ["data.crop=48,64"]).data.resize == (48, 64)


def test_each_clip_is_encoded_once_across_runs(videos, tmp_path, train_probe, pass_sizes, run_command, monkeypatch):
    write_encoder(tmp_path / "encoder", "xclip_vision_model")
    first_run = train_probe("first", tmp_path / "encoder")
    assert run_command("evaluate", first_run.path, "--device=cpu")[0] == 0
    assert pass_sizes == [1] * VIDEO_COUNT
    (videos / "train/a/atrain0.avi").rename(videos / "train/b/relabeled.avi")
    write_video(videos / "train/a/added.avi", 6, seed=99, size=(48, 40))
    warm_run = train_probe("warm", tmp_path / "encoder", "data.holdout=0.3")
    assert len(pass_sizes) == VIDEO_COUNT + 1
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("FASTVAR_CACHE_GB", "0")
    cold_run = train_probe("cold", tmp_path / "encoder", "data.holdout=0.3")
    np.testing.assert_array_equal(warm_run.read_model_scores().logits, cold_run.read_model_scores().logits)


def test_cached_features_are_never_stale(videos, tmp_path, train_probe, pass_sizes):
    write_encoder(tmp_path / "encoder", "vjepa2")
    stream = load_model(train_probe("run", tmp_path / "encoder").path).streams["rgb"]
    path = videos / "train/a/atrain0.avi"

    def count_passes(sample, dtype=torch.float32):
        pass_sizes.clear()
        list(scoring.iterate_features([stream], [sample], dtype))
        return len(pass_sizes)

    def replace_video():
        status = path.stat()
        write_video(path, 6, seed=98, size=(48, 40))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert count_passes(Sample(path)) == 0
    assert count_passes(Sample(path, frames=(1, 5))) == count_passes(Sample(path, frames=(2, 6))) == 1
    assert count_passes(Sample(path), torch.bfloat16) == 1
    changes = [
        replace_video,
        lambda: stream.network.backbone.patch_embedding.bias.add_(1),
        lambda: setattr(stream.data, "segments", 2),
        lambda: setattr(stream.network.backbone, "layers", (2,)),
        lambda: setattr(stream.network.backbone.blocks[0].attention, "fused", False),
    ]
    for change in changes:
        change()
        assert [count_passes(Sample(path)), count_passes(Sample(path))] == [1, 0]


def test_frame_directory_is_cached_by_its_content(tmp_path, train_probe, pass_sizes):
    fastvar.register_encoder("mine", FrameConvolution(), frame_count=2, size=16)
    stream, directory = load_model(train_probe("run", "mine").path).streams["rgb"], tmp_path / "frames"
    directory.mkdir()
    for index in range(3):
        Image.new("RGB", (16, 16), (50 * index, 0, 0)).save(directory / f"img_{index:05}.png")
    pass_sizes.clear()
    list(scoring.iterate_features([stream], [Sample(directory)]))
    directory = directory.rename(tmp_path / "moved")
    list(scoring.iterate_features([stream], [Sample(directory)]))
    assert len(pass_sizes) == 1
    Image.new("RGB", (16, 16), "white").save(directory / "img_00002.png")
    list(scoring.iterate_features([stream], [Sample(directory)]))
    assert len(pass_sizes) == 2


def test_registered_module_with_other_code_is_encoded_again(train_probe, pass_sizes):
    module = FrameConvolution()
    for index, (activation, run_count) in enumerate([(torch.relu, 1), (torch.relu, 1), (torch.tanh, 2)]):
        module.activation = activation
        fastvar.register_encoder("mine", module, frame_count=2, size=16)
        train_probe(f"run{index}", "mine")
        assert len(pass_sizes) == run_count * VIDEO_COUNT


@pytest.mark.parametrize("model_type", ["xclip_vision_model", pytest.param("vjepa2", marks=pytest.mark.slow)])
def test_encoder_stream_exports_to_onnx(model_type, videos, tmp_path, train_probe, run_command):
    write_encoder(tmp_path / "encoder", model_type)
    run = train_probe("run", tmp_path / "encoder", "model.layers=1", "data.crop=40,32", "data.segments=5")
    assert run_command("export", run.path, "--out", tmp_path / "model.onnx")[0] == 0
    stream = load_model(run.path, kernels="reference").streams["rgb"]
    clips = torch.cat(
        [scoring.read_stream_clips(stream, open_video(Sample(path))) for path in videos.glob("test/a/*")] * 2
    )
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"clips": clips.numpy()})
    np.testing.assert_allclose(logits, stream.weight * scoring.compute_outputs(stream, clips)[:, :-1], atol=2e-3)
