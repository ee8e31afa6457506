"""Pre-norm transformer layers in PyTorch operators. Parameters are cast to the dtype that the input is computed in."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvar.ops.linear import apply_linear


class Activation(NamedTuple):
    """A PyTorch `function`, which the CPU kernel computes as x·sigmoid(a·x + b·x³ + c·x⁵) with these `coefficients`."""

    function: Callable[[Tensor], Tensor]
    coefficients: tuple[float, float, float]


ACTIVATIONS = {
    "gelu": Activation(F.gelu, (1.5950158, 0.0740113, -0.00070303)),  # a minimax fit, within 3e-5
    "gelu_tanh": Activation(lambda x: F.gelu(x, approximate="tanh"), (1.5957691, 0.0713548, 0.0)),
    "quick_gelu": Activation(lambda x: x * torch.sigmoid(1.702 * x), (1.702, 0.0, 0.0)),
}


def apply_layer_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """Normalize the last axis of `x`."""
    return F.layer_norm(x, scale.shape, scale.to(x.dtype), shift.to(x.dtype), eps)


def apply_linear_activation(x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    """Return activation(x·weightᵀ + bias). `activation` is a key of `ACTIVATIONS`."""
    return ACTIVATIONS[activation].function(apply_linear(x, weight, bias))


def rotate_queries_and_keys(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return x·cos + y·sin [B,T,2,H,C] for the queries and keys x of `qkv` [B,T,3,H,C], with `cos` and `sin` [T,C].

    Along the last axis, y[2i] = -x[2i+1] and y[2i+1] = x[2i].
    """
    x = qkv[:, :, :2]
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x * cos[:, None, None] + torch.stack((-odd, even), -1).flatten(-2) * sin[:, None, None]).to(x.dtype)


def compute_attention(
    qkv: Tensor,
    head_count: int,
    cos: Tensor | None,
    sin: Tensor | None,
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] = rotate_queries_and_keys,
) -> Tensor:
    """Return the attention [B,T,D] for `qkv` [B,T,3·D]. Unless they are None, `rotate` applies `cos` and `sin`."""
    qkv = qkv.unflatten(-1, (3, head_count, -1))
    rotated = qkv if cos is None or sin is None else rotate(qkv, cos, sin)
    query, key, value = (x.transpose(1, 2) for x in (rotated[:, :, 0], rotated[:, :, 1], qkv[:, :, 2]))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def apply_attention(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    head_count: int,
    cos: Tensor | None,
    sin: Tensor | None,
) -> Tensor:
    """Return `x` [B,T,D] plus the projection, by `weight` and `bias`, of the self-attention of its layer norm."""
    qkv = apply_linear(apply_layer_norm(x, scale, shift, eps), qkv_weight, qkv_bias)
    return x + apply_linear(compute_attention(qkv, head_count, cos, sin), weight, bias)


def apply_feed_forward(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    expansion_weight: Tensor,
    expansion_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    activation: str,
) -> Tensor:
    """Return `x` [...,D] plus a two-layer perceptron of its layer norm. `activation` is a key of `ACTIVATIONS`."""
    normalized = apply_layer_norm(x, scale, shift, eps)
    return x + apply_linear(
        apply_linear_activation(normalized, expansion_weight, expansion_bias, activation), weight, bias
    )
