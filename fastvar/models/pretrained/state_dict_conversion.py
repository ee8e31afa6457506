"""Initializes a network from BN-Inception, TSN, TSM and ECO checkpoints, timm and torchvision files, or a run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fastvar.models.backbones import bninception
from fastvar.models.backbones.factory import widen_first_convolution
from fastvar.models.network import Network
from fastvar.models.pretrained.weight_files import read_weights
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError

_HEAD_NAMES = ("head", "last_linear", "fc", "fc_final", "new_fc", "cls_head.fc_cls")

# In order, these turn a network's key into the one that public checkpoints use.
_PUBLIC_KEY_RULES = [
    (r"^(backbone\.net|backbone|net3d)\.", ""),
    *bninception.PUBLIC_KEY_RULES,
    (r"^(res\d\w)\.conv(\d)\.", r"\1_\2."),
    (r"^(res\d\w)\.bn1\.", r"\1_1_bn."),
]
# In order, these turn the ResNet keys of TSM, which wraps shifted layers in `net`, and of mmaction2 into timm's.
_RESNET_KEY_RULES = [
    (r"^((?:backbone\.)?layer\d\..*?)\bnet\.", r"\1"),
    (r"^((?:backbone\.)?(?:layer\d\.\d+\.)?conv\d)\.conv\.", r"\1."),
    (r"^((?:backbone\.)?(?:layer\d\.\d+\.)?)conv(\d)\.bn\.", r"\1bn\2."),
    (r"^((?:backbone\.)?layer\d\.\d+\.downsample)\.conv\.", r"\1.0."),
    (r"^((?:backbone\.)?layer\d\.\d+\.downsample)\.bn\.", r"\1.1."),
]
_ECO_LITE_OMITTED_KEY = re.compile(r"backbone\.inception\.(3c|4|5)")


@dataclass
class WeightLoadResult:
    """What `load_weights` loaded, skipped and did not find."""

    loaded: dict[str, Tensor] = field(default_factory=dict)  # by the network's keys
    skipped: list[str] = field(default_factory=list)  # the checkpoint's keys that match none of the network's
    missing: list[str] = field(default_factory=list)  # the network's keys that keep their initial values


def load_weights(model: Network, source: str, stream_name: str | None = None) -> WeightLoadResult:
    """Load the matching tensors of `source` into `model`, which an error leaves unchanged.

    Args:
        model: The network to initialize.
        source: A checkpoint's path or URL, or a run directory.
        stream_name: The stream to take from a run. If the run lacks it, the stream that fits `model` best is taken.
    """
    tensors = _select_stream(model, read_weights(source), stream_name)
    result = _match_tensors(model, tensors, source)
    if all(key.startswith("head.") for key in result.loaded):
        raise UserError(
            f"no weights of {source} fit this model: its keys are {_format_keys(list(tensors))}. "
            "Set model.name and model.backbone to the network that it was saved from"
        )
    _validate_backbone(model, list(tensors), result.missing, source)
    model.prepare_warm_start(source, result.missing, result.skipped)
    model.load_state_dict(result.loaded, strict=False)
    print_notice(f"Loaded {len(result.loaded)} tensors from {source}.")
    for title, keys in (("Skipped", result.skipped), ("Missing, so trained from scratch", result.missing)):
        if keys:
            print_notice(f"  {title}: {_format_keys(keys)}")
    return result


def _validate_backbone(model: Network, source_keys: list[str], missing_keys: list[str], source: str) -> None:
    """Raise UserError if backbone weights are among `missing_keys`, except those that ECO-Lite leaves to be trained."""
    keys = [key for key in missing_keys if key.startswith("backbone.")]
    is_eco_lite = any("res3a" in key for key in source_keys) and all(map(_ECO_LITE_OMITTED_KEY.match, keys))
    is_trained = any(value.requires_grad for key, value in model.named_parameters() if key in keys)
    if keys and not (is_eco_lite and is_trained):
        raise UserError(
            f"{source} would leave part of the backbone uninitialized: it lacks {_format_keys(keys)}. "
            "Set model.backbone, and any model.layers, to those that it was saved with"
        )


def _select_stream(model: Network, streams: dict[str, dict[str, Tensor]], name: str | None) -> dict[str, Tensor]:
    if name is not None and name in streams:
        return streams[name]
    shapes = {_normalize_key(key): tensor.shape for key, tensor in model.state_dict().items()}
    return max(
        streams.values(),
        key=lambda tensors: sum(shapes.get(_normalize_key(key)) == tensor.shape for key, tensor in tensors.items()),
    )


def _normalize_key(key: str) -> str:
    """Return `key` without wrapper prefixes, and with underscores for dots, as in a flattened network."""
    stripped_key = key.removeprefix("_orig_mod.").removeprefix("module.").removeprefix("base_model.")
    stripped_key = stripped_key.replace("res3a_2n.", "res3a_2.").replace("backbone.net.", "backbone.")
    return _apply_rules(stripped_key, _RESNET_KEY_RULES).replace(".", "_")


def _apply_rules(key: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def _list_key_aliases(key: str) -> list[str]:
    if key.startswith("head."):
        return [_normalize_key(key.replace("head", name, 1)) for name in _HEAD_NAMES]
    return [_normalize_key(key), _normalize_key(_apply_rules(key, _PUBLIC_KEY_RULES))]


def _match_tensors(model: Network, tensors: dict[str, Tensor], source: str) -> WeightLoadResult:
    by_normalized_key = {_normalize_key(key): key for key in tensors}
    state = model.state_dict(keep_vars=True)
    source_keys = {
        key: next((by_normalized_key[name] for name in _list_key_aliases(key) if name in by_normalized_key), None)
        for key in state
    }
    head_key = source_keys["head.weight"]
    if head_key is None or tensors[head_key].shape != model.head.weight.shape:
        source_keys["head.weight"] = source_keys["head.bias"] = None
    result, first_convolution = WeightLoadResult(), model.first_convolution
    for key, source_key in source_keys.items():
        if source_key is not None:
            # A backbone may have several convolutions that read its input.
            is_first = first_convolution is not None and state[key].shape[1:2] == first_convolution.weight.shape[1:2]
            result.loaded[key] = _adapt_tensor(tensors[source_key], state[key], is_first, f"{source}: {source_key}")
        elif not key.endswith("num_batches_tracked"):
            result.missing.append(key)
    matched_keys = set(source_keys.values())
    result.skipped = [key for key in tensors if key not in matched_keys]
    return result


def _adapt_tensor(tensor: Tensor, target: Tensor, is_first: bool, name: str) -> Tensor:
    if target.dim() <= 1 and tensor.shape == (1, *target.shape):
        tensor = tensor[0]
    if is_first and tensor.dim() == 4 and tensor.shape[1] == 3 != target.shape[1]:
        tensor = widen_first_convolution(tensor.float(), target.shape[1])
    if tensor.shape != target.shape:
        raise UserError(
            f"{name} has shape {list(tensor.shape)}, where this model needs {list(target.shape)}. "
            "Set model.backbone, model.width and the clip's shape to those that it was trained with"
        )
    if not tensor.isfinite().all():
        raise UserError(f"{name} holds NaN or infinite values; the file is damaged, or its training diverged")
    return tensor


def _format_keys(keys: Sequence[str], max_count: int = 12) -> str:
    """Return up to `max_count` keys by name, or more keys by their layers."""
    if len(keys) <= max_count:
        return ", ".join(keys)
    layer_names = list(dict.fromkeys(".".join(key.split(".")[:-1][:3]) or key for key in keys))
    remainder = f" and {len(layer_names) - max_count} more layers" if len(layer_names) > max_count else ""
    return f"{len(keys)} tensors of {', '.join(layer_names[:max_count])}{remainder}"
