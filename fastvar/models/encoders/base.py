"""The interface of video encoders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastvar.models.encoders.hub import read_hub_weights
from fastvar.structures.normalization import Normalization
from fastvar.utils.errors import UserError

Grid = tuple[int, int, int]  # timesteps, rows and columns of tokens

_ACTIVATION_NAMES = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Architecture:
    """All that builds an encoder and prepares its input, without its weights. A model file stores it.

    Attributes:
        family: The key of the encoder's class in `factory.ENCODER_TYPES`.
        config: That class's parameters, as JSON values.
        layer_count: The number of layers in the whole model.
        frame_count: The frames in a clip that it was trained on.
        size: The frame side that it was trained on, in pixels.
        mean: Of the input normalization, on the 0–255 scale.
        std: Likewise.
        width: The channels of a token.
        has_class_tokens: Whether `Tokens.class_tokens` is given.
    """

    family: str
    config: dict[str, Any]
    layer_count: int
    frame_count: int
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    width: int
    has_class_tokens: bool

    @property
    def normalization(self) -> Normalization:
        """The mapping from pixel values to the encoder's input."""
        return Normalization(tuple(self.mean), tuple(self.std))


class Tokens(NamedTuple):
    """The output of one layer, before any final normalization.

    Attributes:
        patches: [B,T,h,w,D].
        class_tokens: [B,T,D], or [B,1,D] if a clip has one, or None if the encoder has none.
    """

    patches: Tensor
    class_tokens: Tensor | None = None


class VideoEncoder(nn.Module):
    """Clips [B,N,3,H,W] -> the `Tokens` of each of `layers`, which ascend from 1. Later layers are not built."""

    has_fixed_size = False  # whether the default crop is a square, instead of having the videos' aspect ratio

    def __init__(self, architecture: Architecture, layers: Sequence[int]) -> None:
        super().__init__()
        self.architecture, self.layers = architecture, tuple(layers)

    @classmethod
    def describe_source(cls, source: str) -> Architecture:
        """Return the architecture of `source`, a value of `model.backbone`."""
        raise NotImplementedError

    @classmethod
    def create(cls, architecture: Architecture, layers: Sequence[int], source: str | None) -> "VideoEncoder":
        """Return an encoder with the weights of `source`, or with random weights for None."""
        raise NotImplementedError

    def forward(self, clips: Tensor) -> list[Tokens]:
        raise NotImplementedError

    def describe_implementation(self) -> Any:
        """Return a JSON value that changes with the code outside fastvar that `forward` runs."""
        return None

    def list_blocks(self) -> list[nn.Module]:
        """Return the modules that fine-tuning counts as blocks, in order."""
        raise NotImplementedError


class FusedEncoder(VideoEncoder):
    """An encoder on fastvar's transformer layers. It can be split between any two `blocks`."""

    blocks: nn.ModuleList

    @classmethod
    def create(cls, architecture: Architecture, layers: Sequence[int], source: str | None) -> "FusedEncoder":
        with torch.device("meta"):
            encoder = cls(architecture, layers)
        shapes = {name: tensor.shape for name, tensor in encoder.state_dict().items()}
        if source is None:
            weights = {name: _create_random_parameter(name, shape) for name, shape in shapes.items()}
        else:
            try:
                weights = encoder.convert_weights(read_hub_weights(source))
            except KeyError as error:
                raise UserError(f"model.backbone={source}: its weights have no tensor {error}") from None
            for name, shape in shapes.items():
                if weights[name].shape != shape:
                    raise UserError(f"model.backbone={source}: the shape of {name} does not match its config.json")
        encoder.load_state_dict({name: convert_to_storage(weights[name]) for name in shapes}, assign=True)
        return encoder

    def forward(self, clips: Tensor) -> list[Tokens]:
        return self.read_layers(self.embed_patches(clips), self.compute_grid(clips.shape[1:]))

    def read_layers(self, hidden: Tensor, grid: Grid, start: int = 0) -> list[Tokens]:
        """Return the tokens of `layers` from `hidden`, the output of layer `start`, which is at most the first."""
        outputs = []
        for layer in self.layers:
            hidden, start = self.run_blocks(hidden, grid, start, layer), layer
            outputs.append(self.split_tokens(hidden, grid))
        return outputs

    def list_blocks(self) -> list[nn.Module]:
        return list(self.blocks)

    def compute_grid(self, clip_shape: Sequence[int]) -> Grid:
        """Return the token grid of a clip [N,3,H,W]. Pixels past the last whole patch are ignored."""
        raise NotImplementedError

    def embed_patches(self, clips: Tensor) -> Tensor:
        """Return the float32 input [B,...,D] of the first block."""
        raise NotImplementedError

    def run_blocks(self, hidden: Tensor, grid: Grid, start: int, stop: int) -> Tensor:
        """Return `hidden` after `blocks[start:stop]`."""
        raise NotImplementedError

    def split_tokens(self, hidden: Tensor, grid: Grid) -> Tokens:
        """Return a block's output `hidden` as `Tokens`."""
        raise NotImplementedError

    def convert_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the `state_dict` that corresponds to transformers' `weights`."""
        raise NotImplementedError


def convert_to_storage(tensor: Tensor) -> Tensor:
    """Return a frozen weight as it is stored: matrices in float16, vectors in float32."""
    return tensor.detach().to(torch.float16 if tensor.dim() > 1 else torch.float32, copy=tensor.dim() <= 1).contiguous()


def _create_random_parameter(name: str, shape: torch.Size) -> Tensor:
    if len(shape) > 1:
        return nn.init.normal_(nn.Parameter(torch.empty(shape, dtype=torch.float16)), std=0.02)
    return torch.full(shape, float(name.endswith("norm.weight")))


def extract_patches(clips: Tensor, frames_per_patch: int, patch_size: int) -> Tensor:
    """Return `clips` [B,N,3,H,W] as float32 [B,T,h·w,P]. A patch is ordered by frame, row, column and channel."""
    _, frame_count, channels, height, width = clips.shape
    rows, columns, timesteps = height // patch_size, width // patch_size, frame_count // frames_per_patch
    pixels = clips[..., : rows * patch_size, : columns * patch_size].movedim(2, -1)
    pixels = pixels.reshape(-1, timesteps, frames_per_patch, rows, patch_size, columns, patch_size * channels)
    return pixels.permute(0, 1, 3, 5, 2, 4, 6).flatten(4).flatten(2, 3).float()


def rename_layers(weights: Mapping[str, Tensor], sources: Mapping[str, Sequence[str]]) -> dict[str, Tensor]:
    """Return the weight and bias of each layer in `sources`, concatenated from its layers in `weights`."""
    return {
        f"{name}.{kind}": torch.cat([convert_to_storage(weights[f"{part}.{kind}"]) for part in parts])
        if len(parts) > 1
        else weights[f"{parts[0]}.{kind}"]
        for name, parts in sources.items()
        for kind in ("weight", "bias")
    }


def convert_activation_name(name: str) -> str:
    """Return fastvar's name for the activation function that transformers calls `name`."""
    if name not in _ACTIVATION_NAMES:
        raise UserError(f"the encoder's hidden_act must be one of {', '.join(_ACTIVATION_NAMES)}, not {name!r}")
    return _ACTIVATION_NAMES[name]
