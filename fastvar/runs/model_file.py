"""A trained model as one file, with all that prediction needs: weights, class names and preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastvar.config.conversion import from_plain, to_plain
from fastvar.config.data import DataConfig
from fastvar.config.model import ModelConfig
from fastvar.datasets.background import find_background_class
from fastvar.models.factory import build_model
from fastvar.models.registry import get_model_spec
from fastvar.runs.migrations import migrate_model_settings, migrate_state_dict
from fastvar.streams.novelty import NoveltyDetector
from fastvar.streams.stream import Stream
from fastvar.structures.fingerprints import CLIP_DTYPE, TRAINING_CLIPS_KEY
from fastvar.structures.normalization import Normalization
from fastvar.structures.timeline import TimelineSettings
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import add_prefix, read_tensors, resolve_model_file, select_by_prefix, write_tensors


@dataclass
class StoredTimeline:
    """What a run on recordings fits to windows."""

    settings: TimelineSettings
    # Some of the model's streams, each with its own head for `settings.classes`, weight and novelty detector.
    streams: dict[str, Stream]


@dataclass
class StoredModel:
    """The contents of a model file: the class names, and the streams by name."""

    classes: list[str]
    streams: dict[str, Stream]
    clip_seconds: float | None = None  # the median duration of the training clips
    top1: dict[str, float] = field(default_factory=dict)  # on the test list, by stream, and "fused" for several
    checksum: str | None = None  # of the file that it was loaded from
    # `CLIP_DTYPE` [N]: all that it, or a model that it started from, was trained or fitted on. None if unknown.
    training_clips: np.ndarray | None = field(default=None, compare=False)
    timeline: StoredTimeline | None = None
    path: Path | None = field(default=None, compare=False)  # the file that it was loaded from, absolute

    @property
    def background(self) -> str | None:
        """The one of `classes` that means that nothing happens, if any."""
        return find_background_class(self.classes, next(iter(self.streams.values())).data.background)

    @property
    def weights(self) -> dict[str, float]:
        """The fusion weight of each stream, by name."""
        return {name: stream.weight for name, stream in self.streams.items()}

    def select_stream(self, name: str) -> "StoredModel":
        """Return a model with only the stream `name`."""
        if name not in self.streams:
            raise UserError(f"this model has no {name} stream, only {' and '.join(self.streams)}")
        if len(self.streams) == 1:
            return self
        top1 = {name: self.top1[name]} if name in self.top1 else {}
        timeline = None
        if self.timeline and name in self.timeline.streams:
            timeline = replace(self.timeline, streams={name: replace(self.timeline.streams[name], weight=1.0)})
        return replace(self, streams={name: replace(self.streams[name], weight=1.0)}, top1=top1, timeline=timeline)


def build_stream(
    model: ModelConfig,
    data: DataConfig,
    class_count: int,
    *,
    kernels: str = "fused",
    load_pretrained: bool = True,
    name: str | None = None,
) -> Stream:
    """Return a stream with a new network for the clips of `data`. The other parameters are those of `build_model`."""
    network = build_model(
        model,
        class_count,
        size=data.crop_size,
        channels=data.channels,
        kernels=kernels,
        load_pretrained=load_pretrained,
        stream_name=name,
    )
    return Stream(model, data, network.normalization, network)


def save_model(path: Path, stored_model: StoredModel) -> str:
    """Write `stored_model` to `path`, and return the checksum that identifies it."""
    tensors: dict[str, torch.Tensor] = {}
    streams = {}
    for name, stream in stored_model.streams.items():
        tensors |= add_prefix(name, stream.network.get_stored_state())
        if stream.novelty_detector:
            tensors |= add_prefix(f"{name}:novelty", stream.novelty_detector.state_dict())
        streams[name] = {key: to_plain(getattr(stream, key)) for key in ("model", "data", "normalization", "weight")}
        streams[name]["architecture"] = stream.model.architecture
    if stored_model.training_clips is not None:
        tensors[TRAINING_CLIPS_KEY] = torch.from_numpy(stored_model.training_clips.view(np.uint8).copy())
    content: dict[str, Any] = {
        "classes": stored_model.classes,
        "streams": streams,
        "clip_seconds": stored_model.clip_seconds,
        "top1": stored_model.top1,
    }
    if timeline := stored_model.timeline:
        weights = {name: stream.weight for name, stream in timeline.streams.items()}
        content["timeline"] = {"settings": to_plain(timeline.settings), "weights": weights}
        for name, stream in timeline.streams.items():
            tensors |= add_prefix(f"{name}:window_head", stream.network.head.state_dict())
            if stream.novelty_detector:
                tensors |= add_prefix(f"{name}:window_novelty", stream.novelty_detector.state_dict())
    return write_tensors(Path(path), "model", tensors, content)


class _SkipRandomInitialization(TorchFunctionMode):
    """In this thread, leaves parameters uninitialized instead of drawing values that a state dict will overwrite."""

    _FUNCTIONS = (
        torch.Tensor.uniform_,
        torch.Tensor.normal_,
        nn.init.uniform_,
        nn.init.normal_,
        nn.init.kaiming_uniform_,
    )

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self._FUNCTIONS and isinstance(tensor := args[0] if args else kwargs["tensor"], nn.Parameter):
            return tensor
        return function(*args, **(kwargs or {}))


def load_model(run_or_file: str | Path, device: torch.device | str = "cpu", kernels: str = "fused") -> StoredModel:
    """Return the model of a run directory or a model file, on `device` in evaluation mode. Nothing is downloaded."""
    path = resolve_model_file(run_or_file)
    tensors, content = read_tensors(path, "model")
    streams = {}
    try:
        for name, stored_stream in content["streams"].items():
            settings = migrate_model_settings(stored_stream["model"], content["version"])
            model = get_model_spec(settings["name"]).create_options(**settings)
            model.architecture = stored_stream.get("architecture", {})
            data = from_plain(DataConfig, stored_stream["data"])
            # The caller's random state is preserved.
            with torch.random.fork_rng(devices=[]), _SkipRandomInitialization():
                network = build_stream(
                    model, data, len(content["classes"]), kernels=kernels, load_pretrained=False
                ).network
            network.load_state_dict(migrate_state_dict(select_by_prefix(name, tensors), model, content["version"]))
            network.normalization = from_plain(Normalization, stored_stream["normalization"])
            streams[name] = Stream(model, data, network.normalization, network.eval(), stored_stream["weight"])
            if detector_tensors := select_by_prefix(f"{name}:novelty", tensors):
                streams[name].novelty_detector = NoveltyDetector(**detector_tensors).to(device)
        stored_model = StoredModel(
            content["classes"],
            streams,
            content["clip_seconds"],
            content["top1"],
            content["checksum"],
            path=path.absolute(),
        )
        if TRAINING_CLIPS_KEY in tensors:
            stored_model.training_clips = tensors[TRAINING_CLIPS_KEY].numpy().view(CLIP_DTYPE)
    except (KeyError, RuntimeError) as error:
        raise UserError(f"{path} does not hold the model that it describes: {error}") from None
    for stream in streams.values():
        stream.network.to(device)
    if "timeline" in content:
        stored_model.timeline = _load_timeline(content["timeline"], tensors, streams)
    return stored_model


def _load_timeline(
    content: dict[str, Any], tensors: dict[str, torch.Tensor], streams: dict[str, Stream]
) -> StoredTimeline:
    window_streams = {}
    for name, weight in content["weights"].items():
        stream = streams[name].replace_head(select_by_prefix(f"{name}:window_head", tensors))
        detector_tensors = select_by_prefix(f"{name}:window_novelty", tensors)
        detector = NoveltyDetector(**detector_tensors).to(stream.device) if detector_tensors else None
        window_streams[name] = replace(stream, weight=weight, novelty_detector=detector)
    # `from_plain` would parse class names such as "null" as settings.
    settings = {key: _convert_to_tuples(value) for key, value in content["settings"].items()}
    return StoredTimeline(TimelineSettings(**settings), window_streams)


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value
