"""Untrained miniatures of each model, and synthetic run directories for them."""

from pathlib import Path

import numpy as np
import torch

from fastvar.config.data import DataConfig
from fastvar.metrics.classification import compute_metrics
from fastvar.metrics.scores import Scores, fuse_scores, write_scores
from fastvar.models.registry import get_model_spec
from fastvar.recipes.config import Config, StreamConfig
from fastvar.runs.model_file import StoredModel, build_stream, save_model
from fastvar.runs.run_directory import RunDirectory
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from fastvar.utils.serialization import write_json

CLASSES = ("walk", "run", "jump")


def create_tiny_stream(name, classes=3, backbone=None, seed=0, echoes=False, **data):
    """Return a stream with random norm statistics and large head weights, so that videos get distinct scores."""
    torch.manual_seed(seed)
    backbone = backbone or ("auto" if name == "mdf" else "resnet18")
    options = {"echoes": echoes} if name == "flow" else {}
    model = get_model_spec(name).create_options(backbone=backbone, pretrained=False, width=0.125, **options)
    defaults = {
        "mcn": {"segments": 4},
        "flow": {"segments": 2, "modality": "flow", "flow_length": 2, "test_views": 10},
        "probe": {"segments": 2, "test_segments": 3, "crop": (64, 32), "keep_aspect": True},
        "mdf": {"segments": 3, "sampling": "interval", "scales": ()},
    }
    stream = build_stream(model, DataConfig(**{"resize": (48, 36), "crop": 32} | defaults[name] | data), classes)
    for module in stream.network.modules():
        if hasattr(module, "running_var"):
            module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.5, 1.5)
    torch.nn.init.normal_(stream.network.head.weight, std=0.3)
    if name == "flow":  # small videos have small motions
        stream.normalization = stream.network.normalization = Normalization(mean=(128.0,), std=(4.0,))
    stream.network.eval()
    return stream


def create_tiny_model(name="mcn", classes=CLASSES, **settings):
    """`name` is mcn, flow, mdf, probe or htsnet."""
    if name != "htsnet":
        stream = create_tiny_stream(name, len(classes), **settings)
        return StoredModel(list(classes), {stream.data.modality: stream}, 0.48)
    streams = {
        "rgb": create_tiny_stream("mcn", len(classes), **settings),
        "flow": create_tiny_stream("flow", len(classes), **settings),
    }
    streams["rgb"].weight, streams["flow"].weight = 0.7, 1.9
    return StoredModel(list(classes), streams, 0.48, {"rgb": 0.8, "flow": 0.7, "fused": 0.875})


def save_tiny_model(directory, name="mcn", classes=CLASSES, **settings):
    save_model(RunDirectory(directory).model, create_tiny_model(name, classes, **settings))
    return Path(directory)


def write_run(directory, videos, name="mcn", classes=CLASSES, videos_per_class=4, skipped=(), seed=0, model=None):
    """Write a finished run with random, mostly correct scores for test samples that cycle through `videos`."""
    run, stored_model, generator = (
        RunDirectory(directory),
        model or create_tiny_model(name, classes),
        np.random.default_rng(seed),
    )
    save_model(run.model, stored_model)
    run.write_config(
        Config({key: StreamConfig(value.model, value.data) for key, value in stored_model.streams.items()}, seed=seed)
    )
    labels = np.arange(len(classes)).repeat(videos_per_class)
    samples = [
        Sample(videos[row % len(videos)], int(label), seconds=(0, 0.4 + row / 1e5)) for row, label in enumerate(labels)
    ]
    class_logits = 0.5 * np.log(len(classes)) * np.eye(len(classes))[labels]
    scores = {
        key: Scores(
            list(classes),
            samples,
            (class_logits + generator.normal(size=class_logits.shape)).astype(np.float32),
            list(skipped),
        )
        for key in stored_model.streams
    }
    fusion_metadata = {}
    if len(scores) > 1:
        fusion_metadata = {"streams": {key: value.top1 for key, value in scores.items()}}
        fusion_metadata["fusion"] = {"weights": stored_model.weights, "learned": True}
        scores["fused"] = fuse_scores(scores, stored_model.weights)
    for key, value in scores.items():
        write_scores(run.get_scores_path(key), value)
    run.write_metrics(
        {"stream": key, "epoch": epoch, "train_loss": 2 / epoch, "train_top1": 1 - 0.8 / epoch}
        | {"val_loss": 2 / epoch + generator.random() / 4, "val_top1": 0.8 - 0.6 / epoch - generator.random() / 10}
        for key in stored_model.streams
        for epoch in range(1, 7)
    )
    epochs = dict.fromkeys(stored_model.streams, 6)
    run_metadata = {"videos_per_second": 12.5, "seconds": {"data": 4.0, "steps": 120.0, "validation": 9.0, "test": 7.0}}
    run_metadata |= {"epochs": epochs, "kept_epoch": epochs, "train_videos": 40, "val_videos": 5, "data": "videos"}
    run_metadata |= {"device": "cpu", "dtype": "float32", "kernels": "fused"}
    write_json(run.summary, "summary", compute_metrics([*scores.values()][-1]) | run_metadata | fusion_metadata)
    return run.path


def make_color_frames(channels):
    """A frame of pure red, green or blue for each of 0, 1 or 2."""
    return np.tile(255 * np.eye(3, dtype=np.uint8)[channels][:, None, None], (1, 48, 64, 1))


def create_color_model(classes=("red", "green", "blue")):
    """Return a model that predicts a clip's dominant color, so that the expected timeline is known."""
    stored_model = create_tiny_model(classes=classes)
    stream = stored_model.streams["rgb"]
    stream.normalization = Normalization(mean=(0.0,), std=(16.0,))
    stream.network.embed = lambda clips: clips.mean((1, 3, 4))
    stream.network.head = torch.nn.Linear(3, 3)
    stream.network.head.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    return stored_model
