"""`fastvar.save_model`: a network from a custom training loop as a model file."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from fastvar.config.conversion import AUTO
from fastvar.config.data import DataConfig
from fastvar.datasets.validation import load_metadata
from fastvar.models.network import Network
from fastvar.recipes.config import load_config
from fastvar.runs import model_file
from fastvar.runs.outputs import MODEL, validate_output_file
from fastvar.runs.provenance import read_inherited_clips
from fastvar.streams.stream import Stream
from fastvar.structures.fingerprints import create_clip_records, merge_clip_records
from fastvar.structures.normalization import Normalization
from fastvar.training.auto_config import compute_median_duration
from fastvar.training.public_loader import DatasetLoader, select_stream_config
from fastvar.utils.errors import UserError


def save_model(
    network: nn.Module,
    path: str | os.PathLike[str],
    classes: Sequence[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
    stream: str | None = None,
    loader: DatasetLoader | None = None,
) -> None:
    """Write `network` as a model file that `load`, `predict`, `evaluate` and `export` take.

    Give either `loader`, or `classes` with the `config`, `overrides` and `stream` that `fastvar.loader` was given.

    Args:
        network: From `create_model`, on any device. It may be compiled or wrapped for data parallelism.
        path: The safetensors file to write. It may replace only a model file that is not a run's.
        classes: The class names, in the order of the network's logits. By default those of `loader`.
        config: A recipe's name or a YAML file, which determines the preprocessing.
        overrides: `key=value` settings.
        stream: The stream of `config`, by default the first.
        loader: The training loader. The file then also records the clips' duration, for timelines, and their
            fingerprints, so that `evaluate` can leave them out.
    """
    network, output_path = _unwrap_network(network), Path(path).expanduser()
    validate_output_file("path", output_path, MODEL)
    if loader is None and config is not None and classes is not None:
        name, data, normalization = _resolve_preprocessing(network, config, overrides, stream)
    elif loader is not None and config is None and stream is None and not overrides:
        name, data, normalization = loader.stream_name, loader.data_config, loader.normalization
        classes = loader.classes if classes is None else classes
    else:
        raise UserError("save_model needs either loader=, or classes= and config= with its overrides= and stream=")
    _validate_network(network, classes, data)
    stored_model = model_file.StoredModel(
        list(map(str, classes)), {name: Stream(network.model_config, data, normalization, network)}
    )
    if loader is not None:
        stored_model.clip_seconds = compute_median_duration(loader.samples)
        own_clips = create_clip_records(load_metadata(loader.samples))
        stored_model.training_clips = merge_clip_records([own_clips, read_inherited_clips([network.model_config])])
    model_file.save_model(output_path, stored_model)


def _unwrap_network(module: nn.Module) -> Network:
    while not isinstance(module, Network):
        if not isinstance(inner := getattr(module, "_orig_mod", getattr(module, "module", None)), nn.Module):
            raise UserError(
                f"network must come from fastvar.create_model, not be a {type(module).__name__}, since a model file "
                "holds no code; add another architecture with register_model or register_encoder"
            )
        module = inner
    return module


def _resolve_preprocessing(
    network: Network, config: str | os.PathLike[str], overrides: Sequence[str], stream: str | None
) -> tuple[str, DataConfig, Normalization]:
    name, stream_config = select_stream_config(load_config(os.fspath(config), overrides), config, stream)
    data = stream_config.data
    if data.crop == AUTO:
        raise UserError(f"the config {config} has data.crop=auto, which depends on the videos; pass loader= instead")
    normalization = stream_config.spec.get_normalization(stream_config.model)
    # A backbone that only the network names may or may not have been among the loader's overrides.
    if getattr(network.model_config, "backbone", AUTO) != AUTO and normalization != network.normalization:
        raise UserError(
            f"the config {config} normalizes frames for another backbone than the network's; pass the overrides that "
            "fastvar.loader was given, such as model.backbone, or pass loader= instead"
        )
    return name, data, normalization


def _validate_network(network: Network, classes: Sequence[str], data: DataConfig) -> None:
    """Raise `UserError` unless `load_model` can rebuild `network` for `classes` and the clips of `data`."""
    class_count = network.head.out_features
    if isinstance(classes, str) or not len(classes) == len(set(map(str, classes))) == class_count:
        raise UserError(f"classes must be {class_count} distinct names, one for each logit, not {classes!r}")
    with torch.random.fork_rng(devices=[]):
        rebuilt = model_file.build_stream(network.model_config, data, class_count, load_pretrained=False)
    if rebuilt.spec.modality != data.modality:
        raise UserError(f"the network reads {rebuilt.spec.modality} clips, but the config's are {data.modality}")
    actual, expected = (
        {key: list(tensor.shape) for key, tensor in module.state_dict().items()}
        for module in (network, rebuilt.network)
    )
    if key := next((key for key in actual | expected if actual.get(key) != expected.get(key)), None):
        raise UserError(
            f"the network's {key} has shape {actual.get(key)}, but create_model gives {expected.get(key)} for the "
            "config's clips; keep its layers as they were created, with the config's crop size and flow length"
        )
