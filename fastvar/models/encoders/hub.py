"""Reads a model in transformers' format from a local directory or the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fastvar.models.pretrained.weight_files import read_weights
from fastvar.utils.errors import UserError

CONFIG_FILE = "config.json"
_PREPROCESSOR_FILES = ("video_preprocessor_config.json", "preprocessor_config.json", "processor_config.json")
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def fetch_file(source: str, *names: str) -> Path:
    """Return the path of the first of `names` that `source` has. A file in the hub's cache needs no network."""
    directory = Path(source).expanduser()
    if directory.is_dir():
        for name in names:
            if (directory / name).is_file():
                return directory / name
        raise UserError(f"model.backbone={source}: that directory has no {' or '.join(names)}")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError

    reason = ""
    try:
        for name in names:
            if isinstance(cached_path := try_to_load_from_cache(source, name), str):
                return Path(cached_path)
        for name in names:
            try:
                return Path(hf_hub_download(source, name))
            except EntryNotFoundError as error:
                reason = reason or str(error)
    except HFValidationError:
        raise UserError(f"model.backbone={source} is neither a directory nor a hub name such as OWNER/MODEL") from None
    except Exception as error:  # the hub client's errors share no base class
        reason = str(error)
    reason = reason.strip().partition("\n")[0]
    raise UserError(
        f"model.backbone={source} is not a directory, and its {' or '.join(names)} could not be fetched from "
        f"huggingface.co ({reason}). Check the name, or download the model elsewhere and give its directory"
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object")
    return content


def read_hub_config(source: str) -> dict[str, Any]:
    """Return the config.json of `source`."""
    return _read_json(fetch_file(source, CONFIG_FILE))


def read_hub_normalization(source: str) -> tuple[list[float], list[float]]:
    """Return the mean and the standard deviation, on the 0–255 scale, that the preprocessor of `source` applies."""
    path = fetch_file(source, *_PREPROCESSOR_FILES)
    config = _read_json(path)
    config = config.get("video_processor") or config.get("image_processor") or config
    mean, std = [0.0] * 3, [1.0] * 3
    if config.get("do_normalize", True):
        if not (config.get("image_mean") and config.get("image_std")):
            raise UserError(f"{path} must give image_mean and image_std")
        mean, std = (
            config[key] if isinstance(config[key], list) else [config[key]] * 3 for key in ("image_mean", "image_std")
        )
    is_rescaled = config.get("do_rescale", True)
    scale = round(1 / config.get("rescale_factor", 1 / 255), 6) if is_rescaled else 1.0
    offset = 1.0 if is_rescaled and config.get("offset") else 0.0  # ViViT subtracts it after rescaling
    return [scale * (value + offset) for value in mean], [scale * value for value in std]


def read_hub_weights(source: str) -> dict[str, Tensor]:
    """Return the tensors of `source`. Those in safetensors files are mapped, and read only when they are used."""
    path = fetch_file(source, *_WEIGHT_FILES)
    if path.suffix == ".bin":
        return read_weights(str(path))[""]
    paths = [path]
    if path.suffix == ".json":
        paths = [fetch_file(source, name) for name in sorted(set(_read_json(path)["weight_map"].values()))]
    try:
        return {name: tensor for shard_path in paths for name, tensor in load_file(shard_path).items()}
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}); download it again") from None
