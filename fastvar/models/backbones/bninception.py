"""BN-Inception (Ioffe and Szegedy, 2015), as TSN and ECO use it."""

import re

from torch import Tensor, nn

from fastvar.models.backbones.base import Backbone, Branch, keep_tap, scale_channels
from fastvar.ops.conv_bn_relu import ConvBNReLU
from fastvar.ops.inception import Inception, Pool
from fastvar.structures.normalization import Normalization
from fastvar.utils.errors import UserError

# The `channels` and `pool` of each `Inception`.
MODULES: dict[str, tuple[tuple[int, ...], Pool]] = {
    "3a": ((64, 64, 64, 64, 96, 96, 32), "avg"),
    "3b": ((64, 64, 96, 64, 96, 96, 64), "avg"),
    "3c": ((0, 128, 160, 64, 96, 96, 0), "max"),
    "4a": ((224, 64, 96, 96, 128, 128, 128), "avg"),
    "4b": ((192, 96, 128, 96, 128, 128, 128), "avg"),
    "4c": ((160, 128, 160, 128, 160, 160, 128), "avg"),
    "4d": ((96, 128, 192, 160, 192, 192, 128), "avg"),
    "4e": ((0, 128, 192, 192, 256, 256, 0), "max"),
    "5a": ((352, 192, 320, 160, 224, 224, 128), "avg"),
    "5b": ((352, 192, 320, 192, 224, 224, 128), "max"),
}
TAP_MODULE = "3c"
IMAGENET_URL = "http://data.lip6.fr/cadene/pretrainedmodels/bn_inception-52deb4733.pth"

# In order, these turn a key of `BNInception` into the one that public checkpoints use.
PUBLIC_KEY_RULES = [
    (r"^inception\.(\w+)\.point\.", r"inception_\1_1x1."),
    (r"^inception\.(\w+)\.single", r"inception_\1_3x3"),
    (r"^inception\.(\w+)\.double", r"inception_\1_double_3x3"),
    (r"^inception\.(\w+)\.pool_proj", r"inception_\1_pool_proj"),
    (r"^((?:conv\d_|inception_).*)\.conv\.", r"\1."),
    (r"^((?:conv\d_|inception_).*)\.bn\.", r"\1_bn."),
]


class BNInception(Backbone):
    """The backbone of TSN and ECO. Its tap is inside module 3c, and `width` scales all channel counts."""

    normalization = Normalization(mean=(104.0, 117.0, 128.0), std=(1.0,), bgr=True)
    flow_normalization = Normalization(mean=(128.0,), std=(1.0,))

    def __init__(self, in_channels: int = 3, width: float = 1.0) -> None:
        super().__init__()
        stem_channels, channels = scale_channels(64, width), scale_channels(192, width)
        self.conv1_7x7_s2 = ConvBNReLU(in_channels, stem_channels, 7, stride=2)
        self.conv2_3x3_reduce = ConvBNReLU(stem_channels, stem_channels, 1)
        self.conv2_3x3 = ConvBNReLU(stem_channels, channels, 3)
        self.inception = nn.ModuleDict()
        for name, (branches, pool) in MODULES.items():
            self.inception[name] = module = Inception(
                channels, [count and scale_channels(count, width) for count in branches], pool
            )
            channels = module.out_channels
            if name == TAP_MODULE:
                self.tap_channels = module.double_1.conv.out_channels
        self.channels = channels

    def forward(self, images: Tensor, branch: Branch = keep_tap) -> tuple[Tensor, Tensor]:
        height, width = images.shape[2:]
        if height % 32 or width % 32:
            raise UserError(f"BN-Inception needs sides that are multiples of 32, not {width}×{height}; set data.crop")
        x = self.conv1_7x7_s2(images, pool_padding=0)
        x = self.conv2_3x3(self.conv2_3x3_reduce(x), pool_padding=0)
        for name, module in self.inception.items():
            x, middle = module(x)
            if name == TAP_MODULE:
                tap = branch(middle)
        return tap, x

    def convert_public_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the published `weights` under this module's keys. They have no batch counters."""
        state = self.state_dict()
        for key, value in state.items():
            if not key.endswith("num_batches_tracked"):
                public_key = key
                for pattern, replacement in PUBLIC_KEY_RULES:
                    public_key = re.sub(pattern, replacement, public_key)
                state[key] = weights[public_key].flatten() if value.dim() == 1 else weights[public_key]
        return state
