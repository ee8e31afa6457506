"""ResNet-18, -34 and -50 on the fused layers, with the parameter names of timm and torchvision."""

from torch import Tensor, nn

from fastvar.models.backbones.base import Backbone, Branch, keep_tap, scale_channels
from fastvar.ops.batch_norm.layer import BatchNorm
from fastvar.ops.conv_bn_relu import apply_conv_norm
from fastvar.ops.convolution import Conv2d

# Blocks in each stage, and whether they are bottlenecks.
RESNETS = {"resnet18": ((2, 2, 2, 2), False), "resnet34": ((3, 4, 6, 3), False), "resnet50": ((3, 4, 6, 3), True)}


class Block(nn.Module):
    """A basic or `bottleneck` residual block on maps [N,C,H,W]."""

    def __init__(self, in_channels: int, channels: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.out_channels = 4 * channels if bottleneck else channels
        if bottleneck:
            layers = [
                (in_channels, channels, 1, 1),
                (channels, channels, 3, stride),
                (channels, self.out_channels, 1, 1),
            ]
        else:
            layers = [(in_channels, channels, 3, stride), (channels, channels, 3, 1)]
        self.depth = len(layers)
        for layer_number, (layer_in, layer_out, kernel_size, layer_stride) in enumerate(layers, 1):
            self.add_module(
                f"conv{layer_number}",
                Conv2d(layer_in, layer_out, kernel_size, layer_stride, kernel_size // 2, bias=False),
            )
            self.add_module(f"bn{layer_number}", BatchNorm(layer_out))
        self.downsample = None
        if stride != 1 or in_channels != self.out_channels:
            self.downsample = nn.ModuleList(
                [Conv2d(in_channels, self.out_channels, 1, stride, bias=False), BatchNorm(self.out_channels)]
            )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else apply_conv_norm(x, *self.downsample, relu=False)  # type: ignore
        for layer_number in range(1, self.depth + 1):
            residual = shortcut if layer_number == self.depth else None
            x = apply_conv_norm(x, getattr(self, f"conv{layer_number}"), getattr(self, f"bn{layer_number}"), residual)
        return x


class ResNet(Backbone):
    """The ResNet `name`, a key of `RESNETS`, with its channel counts scaled by `width`."""

    def __init__(self, name: str, in_channels: int = 3, width: float = 1.0) -> None:
        super().__init__()
        depths, bottleneck = RESNETS[name]
        self.channels = scale_channels(64, width)
        self.conv1 = Conv2d(in_channels, self.channels, 7, 2, 3, bias=False)
        self.bn1 = BatchNorm(self.channels)
        self.layer1 = self._create_stage(scale_channels(64, width), depths[0], 1, bottleneck)
        self.layer2 = self._create_stage(scale_channels(128, width), depths[1], 2, bottleneck)
        self.tap_channels = self.channels
        self.layer3 = self._create_stage(scale_channels(256, width), depths[2], 2, bottleneck)
        self.layer4 = self._create_stage(scale_channels(512, width), depths[3], 2, bottleneck)

    def _create_stage(self, channels: int, depth: int, stride: int, bottleneck: bool) -> nn.Sequential:
        stage = nn.Sequential()
        for index in range(depth):
            block = Block(self.channels, channels, 1 if index else stride, bottleneck)
            stage.append(block)
            self.channels = block.out_channels
        return stage

    def forward(self, images: Tensor, branch: Branch = keep_tap) -> tuple[Tensor, Tensor]:
        tap = self.layer2(self.layer1(apply_conv_norm(images, self.conv1, self.bn1, pool_padding=1)))
        return branch(tap), self.layer4(self.layer3(tap))
