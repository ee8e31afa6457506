"""The CPU kernels of the transformer layers, with int8 matrix products, for frozen weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastvar.ops.core import extension
from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.dispatch import Operation, needs_gradient
from fastvar.ops.linear import apply_linear
from fastvar.ops.transformer import reference

BLOCK_SIZE = 128  # kBlockSize in csrc/transformer/quantize.h; narrower layers use the reference
MAX_TOKEN_COUNT = 65536  # above it, attention's int32 sums could overflow
# Quantization adds an error of about 2% to each matrix product.
TOLERANCES = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), 5e-2)

_packed_weights = WeakIdKeyDictionary()


def pack_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 words and float32 steps of `weight` [N,K]. They are cached until it is modified or deleted."""
    version = None if weight.is_inference() else weight._version
    key = weight.data_ptr(), weight.dtype, version, extension.get_cpu_target()
    entry = _packed_weights.get(weight)
    if entry is None or entry[0] != key:
        group_count, block_count = (-(-size // BLOCK_SIZE) for size in weight.shape)
        words = weight.new_empty((group_count, block_count, (1 + BLOCK_SIZE // 4) * BLOCK_SIZE), dtype=torch.int32)
        steps = weight.new_empty(group_count * BLOCK_SIZE, dtype=torch.float32)
        extension.call("pack_int8_weight", weight.contiguous(), words, steps)
        entry = _packed_weights[weight] = key, (words, steps)
    return entry[1]


def _to_float(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _pack_layer(weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    return [
        *pack_weight(weight),
        weight.new_zeros(len(weight), dtype=torch.float32) if bias is None else _to_float(bias),
    ]


@custom_op("fastvar::int8_linear", mutates_args=())
def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty((*x.shape[:-1], len(weight)), dtype=torch.float32)
    extension.call("int8_linear", _to_float(x).view(-1, x.shape[-1]), _pack_layer(weight, bias), out)
    return out.to(x.dtype)


@custom_op("fastvar::int8_attention", mutates_args=())
def _apply_attention(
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
    out = x.new_empty(x.shape, dtype=torch.float32)
    layers = _pack_layer(qkv_weight, qkv_bias), _pack_layer(weight, bias)
    rotary = (None if table is None else _to_float(table) for table in (cos, sin))
    extension.call("int8_attention", *map(_to_float, (x, scale, shift)), eps, *layers, head_count, *rotary, out)
    return out.to(x.dtype)


@custom_op("fastvar::int8_feed_forward", mutates_args=())
def _apply_feed_forward(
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
    out = x.new_empty(x.shape, dtype=torch.float32)
    inputs = map(_to_float, (x.reshape(-1, x.shape[-1]), scale, shift))
    layers = _pack_layer(expansion_weight, expansion_bias), _pack_layer(weight, bias)
    extension.call("int8_feed_forward", *inputs, eps, *layers, *reference.ACTIVATIONS[activation].coefficients, out)
    return out.to(x.dtype)


_apply_linear.register_fake(lambda x, weight, _: x.new_empty((*x.shape[:-1], len(weight))))
_apply_attention.register_fake(lambda x, *_: x.new_empty(x.shape))
_apply_feed_forward.register_fake(lambda x, *_: x.new_empty(x.shape))


def _is_frozen(x: Tensor, *arguments: Any) -> bool:
    """Return whether no gradient is needed, and no parameter is being trained, which would repack it at every step."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    return not needs_gradient(x) and all(y.is_cpu and y.dtype in TOLERANCES and not y.requires_grad for y in tensors)


def _supports_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_valid = weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    return is_valid and x.shape[-1] >= BLOCK_SIZE and _is_frozen(x, weight, bias)


def _supports_layer(x: Tensor, parameters: tuple[Any, ...], output_count: int, input_count: int) -> bool:
    """`output_count` is that of the first linear layer, and `input_count` that of the second."""
    width = x.shape[-1]
    shapes = [(width,), (width,), (output_count, width), (output_count,), (width, input_count), (width,)]
    return width >= BLOCK_SIZE and [y.shape for y in parameters[:6]] == shapes and _is_frozen(x, *parameters)


def _supports_attention(x: Tensor, *arguments: Any) -> bool:
    (head_count, cos, sin), width = arguments[-3:], x.shape[-1]
    if x.dim() != 3 or x.shape[1] > MAX_TOKEN_COUNT or width % (2 * head_count):
        return False
    has_valid_tables = (cos is None and sin is None) or cos.shape == sin.shape == (x.shape[1], width // head_count)
    return has_valid_tables and _supports_layer(x, arguments, 3 * width, width)


def _supports_feed_forward(x: Tensor, *arguments: Any) -> bool:
    return _supports_layer(x, arguments, len(arguments[2]), len(arguments[2]))


def _create_layer(generator: torch.Generator, output_count: int, input_count: int) -> list[Tensor]:
    weight = torch.randn(output_count, input_count, generator=generator) / input_count**0.5
    return [weight, 0.2 * torch.randn(output_count, generator=generator)]


def _create_input(generator: torch.Generator, dtype: torch.dtype, width: int) -> list[Tensor]:
    """Return tokens, small enough that the residual does not hide an error, and a layer norm's scale and shift."""
    x, scale, shift = (torch.randn(shape, generator=generator) for shape in [(2, 19, width), (width,), (width,)])
    return [(0.05 * x + 0.02).to(dtype), 1 + 0.2 * scale, 0.2 * shift]


def _create_linear_example(generator: torch.Generator, dtype: torch.dtype) -> list[Tensor]:
    return [torch.randn(13, 200, generator=generator).to(dtype), *_create_layer(generator, 150, 200)]


def _create_attention_example(generator: torch.Generator, dtype: torch.dtype, has_rotary: bool = True) -> list[Any]:
    layers = *_create_layer(generator, 3 * 192, 192), *_create_layer(generator, 192, 192)
    angles = 6 * torch.rand(19, 64, generator=generator)
    rotary = (angles.cos(), angles.sin()) if has_rotary else (None, None)
    return [*_create_input(generator, dtype, 192), *layers, 1e-5, 3, *rotary]


def _create_feed_forward_example(generator: torch.Generator, dtype: torch.dtype, activation: str = "gelu") -> list[Any]:
    layers = *_create_layer(generator, 320, 192), *_create_layer(generator, 192, 320)
    return [*_create_input(generator, dtype, 192), *layers, 1e-5, activation]


_create_operation = partial(Operation, tolerances=TOLERANCES, devices=("cpu",))

INT8_LINEAR = _create_operation(
    "int8_linear", _apply_linear, apply_linear, _create_linear_example, supports_inputs=_supports_linear
)
INT8_ATTENTION = _create_operation(
    "int8_attention",
    _apply_attention,
    reference.apply_attention,
    _create_attention_example,
    more_examples=(partial(_create_attention_example, has_rotary=False),),
    supports_inputs=_supports_attention,
)
INT8_FEED_FORWARD = _create_operation(
    "int8_feed_forward",
    _apply_feed_forward,
    reference.apply_feed_forward,
    _create_feed_forward_example,
    more_examples=(partial(_create_feed_forward_example, activation="quick_gelu"),),
    supports_inputs=_supports_feed_forward,
)
