"""The 13 convolutions of VGG-16, under torchvision's and timm's names."""

from collections.abc import Iterator
from typing import TypeVar

from torch import Tensor, nn

from fastvar.models.backbones.base import IMAGENET, scale_channels
from fastvar.ops.conv_relu import ConvReLU

Layer = TypeVar("Layer", bound=nn.Linear | nn.Conv2d | nn.Conv3d)

# Channels, and the convolutions' indices in torchvision's `features`. A max pool ends every stage but the last.
STAGES = ((64, (0, 2)), (128, (5, 7)), (256, (10, 12, 14)), (512, (17, 19, 21)), (512, (24, 26, 28)))


class VGG16(nn.Module):
    """Frames [N,3,H,W] -> the maps after pool1, pool2, pool3, pool4 and relu5_3."""

    normalization = IMAGENET
    reductions: tuple[int, ...] = (2, 4, 8, 16, 16)

    def __init__(self, width: float = 1.0) -> None:
        super().__init__()
        self.widths = tuple(scale_channels(channels, width) for channels, _ in STAGES)
        self.features = nn.ModuleDict()
        in_channels = 3
        for out_channels, stage in zip(self.widths, STAGES, strict=True):
            for index in stage[1]:
                pool = index == stage[1][-1] and stage is not STAGES[-1]
                self.features[str(index)] = initialize_layer(ConvReLU(in_channels, out_channels, pool=pool))
                in_channels = out_channels

    def forward(self, x: Tensor) -> Iterator[Tensor]:
        """Yield the maps lazily, so that each consumer also runs next to its stage in backward, which saves memory."""
        for _, indices in STAGES:
            for index in indices:
                x = self.features[str(index)](x)
            yield x


def initialize_layer(layer: Layer) -> Layer:
    """Return `layer` with a zero bias, and Kaiming-normal (convolution) or Xavier-uniform (linear) weights."""
    if isinstance(layer, nn.Linear):
        nn.init.xavier_uniform_(layer.weight)
    else:
        nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
