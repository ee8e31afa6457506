"""Pools an encoder's tokens into the features that a linear head reads: blocks of statistics, each as wide as a token.

The feature count must depend only on the layers and their widths, not on the token grid. Pooling must be
differentiable for fine-tuning, and traceable for ONNX export.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fastvar.models.encoders.base import Tokens

VARIANCE_EPSILON = 1e-3  # added to each position's variance, so that a static clip is pooled evenly
# Statistics of change carry over to new scenes better than cross-validation within a data set can show.
_CHANGE_PRIOR = 4.0
_TIME_PRIORS = (1.0, _CHANGE_PRIOR, _CHANGE_PRIOR, _CHANGE_PRIOR)
_SPACE_PRIORS = (1.0, 1.0, 1.0)


def list_block_priors(layer_count: int, has_class_tokens: bool) -> tuple[float, ...]:
    """Return the prior weight of each block of `pool_tokens`. The first block is the mean token."""
    patch_layer_count = _count_patch_layers(layer_count, has_class_tokens)
    return (_TIME_PRIORS + _SPACE_PRIORS) * patch_layer_count + _TIME_PRIORS * has_class_tokens


def find_content_block(layer_count: int, has_class_tokens: bool) -> int:
    """Return the index of the block of `pool_tokens` with the mean class token, or else with the mean token."""
    return len(list_block_priors(layer_count, True)) - len(_TIME_PRIORS) if has_class_tokens else 0


def pool_tokens(layers: Sequence[Tokens]) -> Tensor:
    """Return float32 features [B,F]: statistics of the layers' patch tokens, and of the last layer's class tokens."""
    class_tokens = layers[-1].class_tokens
    patch_layers = layers[: _count_patch_layers(len(layers), class_tokens is not None)]
    blocks = [block for layer in patch_layers for block in _pool_patches(_normalize_tokens(layer.patches))]
    if class_tokens is not None:
        blocks += _pool_over_time(_normalize_tokens(class_tokens))
    return torch.cat(blocks, 1)


def _count_patch_layers(layer_count: int, has_class_tokens: bool) -> int:
    """The last of several layers gives only its class tokens, if it has any."""
    return max(1, layer_count - has_class_tokens)


def _normalize_tokens(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens.float(), tokens.shape[-1:])


def _pool_patches(patches: Tensor) -> list[Tensor]:
    """Return the statistics over time of `patches` [B,T,h,w,D], their standard deviation, and their spatial moments.

    Positions that vary over the clip, mostly the actor's, weigh more. The moments say what is below or right of what.
    """
    variance = (patches - patches.mean(1, keepdim=True)).square().mean((1, 4), keepdim=True)
    weights = (variance + VARIANCE_EPSILON).square()
    weights = weights / weights.sum((2, 3), keepdim=True)
    blocks = _pool_over_time((patches * weights).sum((2, 3)))
    centered = patches - blocks[0][:, None, None, None]
    blocks.append(((centered.square() * weights).sum((2, 3)).mean(1) + 1e-8).sqrt())
    weighted_map = centered.mean(1) * weights[:, 0]
    for profile in (weighted_map.sum(2), weighted_map.sum(1)):
        blocks.append((profile * _list_positions(profile)).sum(1))
    return blocks


def _pool_over_time(sequence: Tensor) -> list[Tensor]:
    """Return the mean [B,D] of `sequence` [B,T,D], its standard deviation, and its first two cosine coefficients.

    The first coefficient tells an action from its reverse, and the second describes one that returns to its start.
    """
    mean = sequence.mean(1)
    centered, phases = sequence - mean[:, None], torch.pi * _list_positions(sequence)
    coefficients = [(centered * (order * phases).cos()).mean(1) for order in (1, 2)]
    return [mean, (centered.square().mean(1) + 1e-8).sqrt(), *coefficients]


def _list_positions(values: Tensor) -> Tensor:
    """Return the centers [L,1], from 0 to 1, of the cells along axis 1 of `values` [B,L,D]."""
    return (torch.arange(values.shape[1], device=values.device)[:, None] + 0.5) / values.shape[1]
