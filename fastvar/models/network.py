"""The base class of all networks."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fastvar.config.model import ModelConfig
from fastvar.ops.core.recompute import recompute_activations
from fastvar.structures.normalization import Normalization


class Network(nn.Module):
    """Clips [B,N,C,H,W] -> logits [B,K]. A subclass defines `embed` and `head`.

    `train.backbone_lr` applies to a submodule named `backbone`, if there is one.
    """

    normalization: Normalization  # set by `build_model`
    model_config: ModelConfig  # likewise
    head: nn.Linear
    has_attention = False  # whether `attention` is available
    # The maximum pixels and clips in a scoring pass, by device type, if they differ from the defaults.
    pass_limits: Mapping[str, tuple[int, int]] | None = None
    # If `embed` gives blocks of one width, the first of which describes appearance: their prior weights in the head.
    block_priors: tuple[float, ...] = ()
    content_block = 0  # the index of the block that best tells one kind of footage from another

    def embed(self, clips: Tensor) -> Tensor:
        """Return the features [B,D] that the head classifies."""
        raise NotImplementedError

    def attention(self, clips: Tensor) -> Tensor:
        """Return spatial attention maps [B,N−1,h,w], one for each frame after the first."""
        raise NotImplementedError

    def forward(self, clips: Tensor) -> Tensor:
        """Return the logits [B,K] of `clips` [B,N,C,H,W]."""
        if clips.dim() != 5:
            raise ValueError(f"expected clips [B,N,C,H,W], not shape {list(clips.shape)}")
        with recompute_activations():
            return self.head(self.embed(clips))

    def describe_features(self) -> dict[str, Any] | None:
        """Return what `embed` depends on besides the weights, as JSON values, or None if its result is not cached."""
        return None

    def get_stored_state(self) -> dict[str, Tensor]:
        """Return `state_dict` as a model file holds it. Loading that gives the same values."""
        return self.state_dict()

    def get_checkpoint_state(self) -> dict[str, Tensor]:
        """Return the part of `state_dict` that a linear probe's checkpoint holds."""
        return self.state_dict()

    def prepare_warm_start(self, source: str, missing_keys: Sequence[str], skipped_keys: Sequence[str]) -> None:
        """Adapt to a partial checkpoint that is about to be loaded, or reject it with `UserError`.

        Args:
            source: The checkpoint's path or URL, for error messages.
            missing_keys: This network's `state_dict` keys that keep their initial values.
            skipped_keys: The checkpoint's keys that match none of this network's.
        """

    @property
    def first_convolution(self) -> nn.Conv2d | None:
        """The first 2D convolution of the backbone, or of the whole network if it has no backbone."""
        modules = getattr(self, "backbone", self).modules()
        return next((module for module in modules if isinstance(module, nn.Conv2d)), None)
