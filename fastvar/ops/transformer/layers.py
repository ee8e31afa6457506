"""Pre-norm transformer layers. Each adds its result to its input.

Frozen layers use int8 kernels on the CPU. Without gradients, a GPU uses Triton kernels between its matrix products.
"""

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn

from fastvar.ops.dispatch import FusedModule, get_compute_dtype
from fastvar.ops.linear import apply_linear
from fastvar.ops.transformer.gpu import ADD_LAYER_NORM, LINEAR_ACTIVATION, ROTARY
from fastvar.ops.transformer.int8 import INT8_ATTENTION, INT8_FEED_FORWARD, INT8_LINEAR
from fastvar.ops.transformer.reference import compute_attention

# (cos, sin), each float32 [T, head width]. See `reference.rotate_queries_and_keys`.
Rotary = tuple[Tensor, Tensor]


def _list_parameters(*layers: nn.LayerNorm | nn.Linear) -> list[Tensor]:
    return [parameter for layer in layers for parameter in (layer.weight, layer.bias)]


class TokenLinear(FusedModule, nn.Linear):
    """`nn.Linear` that uses the int8 kernel on the CPU while it is frozen.

    Use `ops.linear.Linear` for pixels: a patch's mean would set the quantization step, and erase a dark video's detail.
    """

    def forward(self, x: Tensor) -> Tensor:
        return INT8_LINEAR(x, self.weight, self.bias, fused=self.fused)


class SelfAttention(FusedModule):
    """x + projection(attention(qkv(norm(x)))). The rows of `qkv.weight` are the queries, the keys, then the values."""

    def __init__(self, width: int, head_count: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm = nn.LayerNorm(width, eps)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)

    def forward(self, x: Tensor, rotary: Rotary | None = None) -> Tensor:
        """Map `x` [B,T,D] to [B,T,D]."""
        if x.is_cuda:
            return _apply_gpu_layers([self], x, rotary)
        parameters = _list_parameters(self.norm, self.qkv, self.projection)
        return INT8_ATTENTION(x, *parameters, self.norm.eps, self.head_count, *rotary or (None, None), fused=self.fused)

    def compute_hidden(self, normalized: Tensor, rotary: Rotary | None) -> Tensor:
        """Return the input of `projection` for the output of `norm`."""
        qkv, (cos, sin) = apply_linear(normalized, self.qkv.weight, self.qkv.bias), rotary or (None, None)
        return compute_attention(qkv, self.head_count, cos, sin, partial(ROTARY, fused=self.fused))


class FeedForward(FusedModule):
    """x + projection(activation(expansion(norm(x)))). `activation` is "gelu", "gelu_tanh" or "quick_gelu"."""

    def __init__(self, width: int, hidden_width: int, activation: str = "gelu", eps: float = 1e-5) -> None:
        super().__init__()
        self.activation = activation
        self.norm = nn.LayerNorm(width, eps)
        self.expansion = nn.Linear(width, hidden_width)
        self.projection = nn.Linear(hidden_width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [B,T,D] to [B,T,D]."""
        if x.is_cuda:
            return _apply_gpu_layers([self], x, None)
        parameters = _list_parameters(self.norm, self.expansion, self.projection)
        return INT8_FEED_FORWARD(x, *parameters, self.norm.eps, self.activation, fused=self.fused)

    def compute_hidden(self, normalized: Tensor, rotary: Rotary | None) -> Tensor:
        """Return the input of `projection` for the output of `norm`. `rotary` is ignored."""
        return LINEAR_ACTIVATION(normalized, *_list_parameters(self.expansion), self.activation, fused=self.fused)


class TransformerBlock(nn.Module):
    """`SelfAttention`, then `FeedForward`."""

    def __init__(
        self, width: int, head_count: int, hidden_width: int, activation: str = "gelu", eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.attention = SelfAttention(width, head_count, eps)
        self.feed_forward = FeedForward(width, hidden_width, activation, eps)

    def forward(self, x: Tensor, rotary: Rotary | None = None) -> Tensor:
        """Map `x` [B,T,D] to [B,T,D]."""
        return apply_blocks([self], x, rotary)


def apply_blocks(blocks: Iterable[TransformerBlock], x: Tensor, rotary: Rotary | None = None) -> Tensor:
    """Apply `blocks` to `x` [B,T,D] in order. A GPU fuses each residual addition with the next norm."""
    if x.is_cuda:
        return _apply_gpu_layers(
            [layer for block in blocks for layer in (block.attention, block.feed_forward)], x, rotary
        )
    for block in blocks:
        x = block.feed_forward(block.attention(x, rotary))
    return x


def _apply_gpu_layers(layers: Iterable[SelfAttention | FeedForward], x: Tensor, rotary: Rotary | None) -> Tensor:
    update = None
    for layer in layers:
        arguments = *_list_parameters(layer.norm), layer.norm.eps, get_compute_dtype(x)
        outputs = ADD_LAYER_NORM(x, update, *arguments, fused=layer.fused)
        x = x if update is None else outputs[1]
        update = apply_linear(layer.compute_hidden(outputs[0], rotary), *_list_parameters(layer.projection))
    return x if update is None else x + update
