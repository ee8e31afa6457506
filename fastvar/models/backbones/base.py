"""The interface of the image networks that models are built on."""

from collections.abc import Callable

from torch import Tensor

from fastvar.ops.dispatch import FusedModule
from fastvar.structures.normalization import Normalization

IMAGENET = Normalization(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))


Branch = Callable[[Tensor], Tensor]


def keep_tap(tap: Tensor) -> Tensor:
    """Return `tap` unchanged: the default `Branch`."""
    return tap


class Backbone(FusedModule):
    """Images [B,C,H,W] -> (`branch` of the tap, an intermediate map at stride 8; the final map at stride 32).

    The branch runs before the later stages, so backward frees their activations before it reaches the branch.
    """

    tap_channels: int
    channels: int
    normalization = IMAGENET
    flow_normalization = Normalization(mean=(127.5,), std=(0.226 * 255,))

    def forward(self, images: Tensor, branch: Branch = keep_tap) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


def scale_channels(channels: int, width: float) -> int:
    """Return `channels` times `width`, rounded to the multiple of 8 that the kernels need."""
    return max(8, round(channels * width / 8) * 8)


def pool_global_average(maps: Tensor) -> Tensor:
    """Average `maps` [B,C,...] to [B,C], in an order that keeps the gradient channels-last."""
    return maps.permute(0, *range(2, maps.dim()), 1).flatten(1, -2).mean(1)
