"""Encoders that another library or the user implements. They run on PyTorch's own operators."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from fastvar.models.backbones.factory import get_timm_normalization
from fastvar.models.encoders.base import Architecture, Tokens, VideoEncoder, convert_to_storage
from fastvar.models.encoders.hub import read_hub_config, read_hub_normalization
from fastvar.ops.linear import convert_linear_layers
from fastvar.utils.dependencies import format_pip_command, get_installed_version, import_timm
from fastvar.utils.errors import UserError

DEFAULT_FRAME_COUNT = 8  # for an encoder that was not trained on clips


class WrappedEncoder(VideoEncoder):
    """Runs `model`, whose parameters are float32 with the values that `convert_to_storage` keeps."""

    model: Any

    def __init__(self, architecture: Architecture, layers: Sequence[int], model: nn.Module) -> None:
        super().__init__(architecture, layers)
        self.model = model.to("cpu", torch.float32)
        _round_parameters(self)
        self.register_load_state_dict_post_hook(_round_parameters)


def _round_parameters(encoder: nn.Module, *_: object) -> None:
    with torch.no_grad():
        for parameter in encoder.parameters():
            parameter.copy_(convert_to_storage(parameter))


class TransformersEncoder(WrappedEncoder):
    """VideoMAE, ViViT or TimeSformer. They take one shape, so other clips are center-cropped and split into groups."""

    MODEL_TYPES = ("videomae", "vivit", "timesformer")
    has_fixed_size = True

    @classmethod
    def describe_source(cls, source: str) -> Architecture:
        config = _import_transformers().AutoConfig.for_model(**read_hub_config(source))
        if getattr(config, "attention_type", "") == "space_only":
            raise UserError(f"model.backbone={source}: TimeSformer's attention_type=space_only is not supported")
        settings = {key: value for key, value in config.to_dict().items() if key not in ("id2label", "label2id")}
        if "video_size" in settings:  # ViViT's first checkpoints
            settings["num_frames"], settings["image_size"] = settings["video_size"][:2]
        counts = settings["num_hidden_layers"], settings["num_frames"], settings["image_size"]
        family = config.model_type
        return Architecture(
            family, settings, *counts, *read_hub_normalization(source), config.hidden_size, family != "videomae"
        )

    @classmethod
    def create(cls, architecture: Architecture, layers: Sequence[int], source: str | None) -> VideoEncoder:
        transformers = _import_transformers()
        config = transformers.AutoConfig.for_model(**architecture.config | {"num_hidden_layers": layers[-1]})
        options = {"dtype": torch.float32} | ({"add_pooling_layer": False} if architecture.family == "vivit" else {})
        if source is None:
            model = transformers.AutoModel.from_config(config, **options)
        else:
            model = _load_transformers_model(source, config, options)
        if type(positions := model.embeddings.position_embeddings) is Tensor:  # it would not follow to a GPU
            del model.embeddings.position_embeddings
            model.embeddings.register_buffer("position_embeddings", positions, persistent=False)
        model.layernorm = nn.Identity()  # it follows the last layer that is read
        convert_linear_layers(model)
        return cls(architecture, layers, model)

    def forward(self, clips: Tensor) -> list[Tokens]:
        group_count = -(-clips.shape[1] // self.architecture.frame_count)
        states = self.model(self._fit_clips(clips, group_count), output_hidden_states=True).hidden_states
        return [self._split_tokens(states[layer], group_count) for layer in self.layers]

    def _fit_clips(self, clips: Tensor, group_count: int) -> Tensor:
        """Return `clips` as [B·`group_count`,F,3,S,S], where F and S are the model's frame count and size."""
        group_size, size = self.architecture.frame_count, self.architecture.size
        _, frame_count, _, height, width = clips.shape
        if frame_count % group_size:
            total_count = group_count * group_size
            clips = clips[
                :, (2 * torch.arange(total_count, device=clips.device) + 1) * frame_count // (2 * total_count)
            ]
        side = min(height, width)
        frames = clips.narrow(3, (height - side) // 2, side).narrow(4, (width - side) // 2, side).flatten(0, 1).float()
        if side != size:
            frames = F.interpolate(frames, (size, size), mode="bilinear", antialias=side > size)
        return frames.unflatten(0, (-1, group_size)).contiguous()

    def _split_tokens(self, hidden: Tensor, group_count: int) -> Tokens:
        architecture, class_tokens = self.architecture, None
        if architecture.has_class_tokens:
            class_tokens, hidden = hidden[:, 0].unflatten(0, (-1, group_count)), hidden[:, 1:]
        config = architecture.config
        side = architecture.size // (
            config["tubelet_size"][1] if architecture.family == "vivit" else config["patch_size"]
        )
        if architecture.family == "timesformer":
            patches = hidden.unflatten(1, (side, side, -1)).movedim(3, 1)
        else:
            patches = hidden.unflatten(1, (-1, side, side))
        return Tokens(patches.unflatten(0, (-1, group_count)).flatten(1, 2), class_tokens)

    def list_blocks(self) -> list[nn.Module]:
        return list(next(module for module in self.model.modules() if isinstance(module, nn.ModuleList)))

    def describe_implementation(self) -> Any:
        return get_installed_version("transformers")


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        command = format_pip_command(["transformers>=5"])
        raise UserError(f"this encoder needs transformers, which did not load ({error}). Run: {command}") from error
    return transformers


def _load_transformers_model(source: str, config: Any, options: dict[str, Any]) -> Any:
    transformers = _import_transformers()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the tensors of the unused layers
    try:
        model, report = transformers.AutoModel.from_pretrained(
            str(Path(source).expanduser()), config=config, output_loading_info=True, **options
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(f"model.backbone={source}: its weights did not load ({error})") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing_keys := sorted(key for key in report["missing_keys"] if not key.startswith("layernorm.")):
        raise UserError(f"model.backbone={source}: its weights have no tensor {missing_keys[0]}")
    return model


class TimmEncoder(WrappedEncoder):
    """One of timm's vision transformers, applied to each frame."""

    NAME_PREFIXES = ("vit_", "deit", "eva", "flexivit_")

    @classmethod
    def describe_source(cls, source: str) -> Architecture:
        with torch.device("meta"):
            model = _create_timm_model(source, pretrained=False)
        normalization = get_timm_normalization(source)
        counts = len(model.blocks), DEFAULT_FRAME_COUNT, model.pretrained_cfg["input_size"][-1]
        statistics = normalization.mean, normalization.std
        return Architecture(
            "timm", {"name": source}, *counts, *statistics, model.embed_dim, model.cls_token is not None
        )

    @classmethod
    def create(cls, architecture: Architecture, layers: Sequence[int], source: str | None) -> VideoEncoder:
        model = _create_timm_model(architecture.config["name"], pretrained=source is not None)
        model.prune_intermediate_layers([layer - 1 for layer in layers], prune_norm=True)
        convert_linear_layers(model)
        return cls(architecture, layers, model)

    def forward(self, clips: Tensor) -> list[Tokens]:
        has_class_tokens, shape = self.architecture.has_class_tokens, (-1, clips.shape[1])
        outputs = self.model.forward_intermediates(
            clips.flatten(0, 1).float(),
            [layer - 1 for layer in self.layers],
            return_prefix_tokens=has_class_tokens,
            intermediates_only=True,
        )
        pairs = outputs if has_class_tokens else [(maps, None) for maps in outputs]
        return [
            Tokens(
                maps.movedim(1, -1).unflatten(0, shape), None if prefix is None else prefix[:, 0].unflatten(0, shape)
            )
            for maps, prefix in pairs
        ]

    def list_blocks(self) -> list[nn.Module]:
        return list(self.model.blocks)

    def describe_implementation(self) -> Any:
        return get_installed_version("timm")


def _create_timm_model(name: str, pretrained: bool) -> Any:
    timm = import_timm(name)
    try:
        return timm.create_model(name, pretrained, num_classes=0, dynamic_img_size=True, dynamic_img_pad=True)
    except Exception as error:  # the hub client's errors share no base class
        raise UserError(f"model.backbone={name}: timm could not create it for any input size ({error})") from error


class RegisteredEncoder(WrappedEncoder):
    """A module from `register_encoder`. It counts as one layer."""

    has_fixed_size = True

    @classmethod
    def describe_source(cls, source: str) -> Architecture:
        return REGISTERED_ENCODERS[source][0]

    @classmethod
    def create(cls, architecture: Architecture, layers: Sequence[int], source: str | None) -> VideoEncoder:
        if (name := architecture.config["name"]) not in REGISTERED_ENCODERS:
            raise UserError(f"this model uses a Python module; call fastvar.register_encoder({name!r}, ...) first")
        return cls(architecture, layers, copy.deepcopy(REGISTERED_ENCODERS[name][1]))

    def forward(self, clips: Tensor) -> list[Tokens]:
        output = self.model(clips.float().contiguous())
        if not isinstance(output, Tensor) or output.dim() not in (2, 3, 5):
            actual = f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise UserError(f"the encoder must return a tensor [B,D], [B,T,D] or [B,T,h,w,D], not {actual}")
        while output.dim() < 5:
            output = output.unsqueeze(-2)
        return [Tokens(output)]

    def list_blocks(self) -> list[nn.Module]:
        return [self.model]

    @torch.no_grad()
    def describe_implementation(self) -> Any:
        """Return the output for a fixed clip, because the module's code may change while its weights do not."""
        frame_count, size = self.architecture.frame_count, self.architecture.size
        clips = torch.randn(1, frame_count, 3, size, size, generator=torch.Generator().manual_seed(0))
        device = next((tensor.device for tensor in self.state_dict().values()), clips.device)
        return self(clips.to(device))[0].patches.flatten(0, -2).mean(0).tolist()


REGISTERED_ENCODERS: dict[str, tuple[Architecture, nn.Module]] = {}


def register_encoder(
    name: str,
    module: nn.Module,
    *,
    frame_count: int = DEFAULT_FRAME_COUNT,
    size: int = 224,
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
) -> None:
    """Make a copy of `module` available as `model.backbone=name` in this process.

    A model file stores the module's weights but not its code, so register it again before `fastvar.load`.

    Args:
        name: Any name. It replaces an earlier encoder of that name.
        module: Maps float32 clips [B, N, 3, H, W] to features [B, D], [B, T, D] or [B, T, h, w, D], where T is time.
        frame_count: The default of `data.segments`.
        size: The default frame side, in pixels.
        mean: Subtracted from RGB values in the range 0–1.
        std: Divides them after that.
    """
    if min(frame_count, size) < 1 or len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise UserError(
            "frame_count and size must be above 0, and mean and std must have 3 values, those of std above 0"
        )
    statistics = [255 * value for value in mean], [255 * value for value in std]
    architecture = Architecture("registered", {"name": name}, 1, frame_count, size, *statistics, 0, False)
    encoder = RegisteredEncoder(architecture, [1], copy.deepcopy(module)).eval()
    with torch.no_grad():
        width = encoder(torch.zeros(1, frame_count, 3, size, size))[0].patches.shape[-1]
    REGISTERED_ENCODERS[name] = replace(architecture, width=width), encoder.model
