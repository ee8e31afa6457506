"""The GPU kernels between a transformer layer's matrix products. They have no gradient."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvar.ops.core.custom_op import custom_op
from fastvar.ops.dispatch import HALF_TOLERANCES, Operation, needs_gradient
from fastvar.ops.transformer import reference

MAX_NORM_WIDTH = 8192  # a row must fit in registers


def _allocate_norm_outputs(
    x: Tensor, update: Tensor | None, scale: Tensor, shift: Tensor, eps: float, dtype: torch.dtype
) -> list[Tensor]:
    out = x.new_empty(x.shape, dtype=dtype)
    return [out] if update is None else [out, x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, update.dtype))]


@custom_op("fastvar::add_layer_norm", mutates_args=())
def _add_layer_norm(
    x: Tensor, update: Tensor | None, scale: Tensor, shift: Tensor, eps: float, dtype: torch.dtype
) -> list[Tensor]:
    from fastvar.ops.transformer import gpu_triton

    outputs = _allocate_norm_outputs(x, update, scale, shift, eps, dtype)
    update, total = (None, None) if update is None else (update.contiguous(), outputs[1])
    gpu_triton.add_layer_norm(x.contiguous(), update, scale.contiguous(), shift.contiguous(), eps, total, outputs[0])
    return outputs


def _add_layer_norm_reference(
    x: Tensor, update: Tensor | None, scale: Tensor, shift: Tensor, eps: float, dtype: torch.dtype
) -> list[Tensor]:
    """Return the layer norm of x + update in `dtype`, followed by that sum unless `update` is None."""
    total = x if update is None else x + update
    out = reference.apply_layer_norm(total, scale, shift, eps).to(dtype)
    return [out] if update is None else [out, total]


def _allocate_rotated(qkv: Tensor, *_: Tensor) -> Tensor:
    return qkv.new_empty((*qkv.shape[:2], 2, *qkv.shape[3:]))


@custom_op("fastvar::rotary", mutates_args=())
def _rotate_queries_and_keys(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from fastvar.ops.transformer import gpu_triton

    out = _allocate_rotated(qkv)
    gpu_triton.rotate_queries_and_keys(qkv.contiguous(), cos.contiguous(), sin.contiguous(), out)
    return out


@custom_op("fastvar::linear_activation", mutates_args=())
def _apply_linear_activation(x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    from fastvar.ops.transformer import gpu_triton

    weight, bias = weight.to(x.dtype), bias.to(x.dtype)
    if activation == "quick_gelu":
        out = F.linear(x, weight, bias).contiguous()
        gpu_triton.apply_quick_gelu(out)
        return out
    # cuBLAS's epilogue. It uses the tanh approximation, which is within 5e-4 of the exact GELU.
    return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).view(*x.shape[:-1], -1)


_add_layer_norm.register_fake(_allocate_norm_outputs)
_rotate_queries_and_keys.register_fake(_allocate_rotated)
_apply_linear_activation.register_fake(lambda x, weight, *_: x.new_empty((*x.shape[:-1], len(weight))))


def _is_eager_inference(*tensors: Tensor | None) -> bool:
    """`torch.compile` fuses the references itself."""
    return not torch.compiler.is_compiling() and not needs_gradient(*tensors)


def _supports_norm(x: Tensor, update: Tensor | None, scale: Tensor, shift: Tensor, *_: Any) -> bool:
    is_valid = scale.shape == shift.shape == x.shape[-1:] and (update is None or update.shape == x.shape)
    return is_valid and x.shape[-1] <= MAX_NORM_WIDTH and _is_eager_inference(x, update, scale, shift)


def _supports_rotary(qkv: Tensor, cos: Tensor, sin: Tensor) -> bool:
    is_valid = cos.shape == sin.shape == (qkv.shape[1], qkv.shape[-1]) and qkv.shape[-1] % 2 == 0
    return is_valid and _is_eager_inference(qkv, cos, sin)


def _supports_linear_activation(x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> bool:
    return x.dim() > 1 and activation in ("gelu", "gelu_tanh", "quick_gelu") and _is_eager_inference(x, weight, bias)


def _create_norm_example(generator: torch.Generator, dtype: torch.dtype, has_update: bool = True) -> list[Any]:
    x, update, scale, shift = (torch.randn(shape, generator=generator) for shape in [(2, 5, 768)] * 2 + [(768,)] * 2)
    half_dtype = torch.float16 if dtype == torch.float32 else dtype
    return [(x + 1).to(dtype), update.to(half_dtype) if has_update else None, scale, shift, 1e-5, half_dtype]


def _create_rotary_example(generator: torch.Generator, dtype: torch.dtype) -> list[Tensor]:
    angles = 6 * torch.rand(5, 64, generator=generator)
    return [torch.randn(2, 5, 3, 12, 64, generator=generator).to(dtype), angles.cos(), angles.sin()]


def _create_activation_example(generator: torch.Generator, dtype: torch.dtype, activation: str = "gelu") -> list[Any]:
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in [(2, 5, 64), (200, 64), (200,)])
    return [x.to(dtype), (weight / 8).to(dtype), bias, activation]


_create_operation = partial(Operation, tolerances=HALF_TOLERANCES, gpu_path="triton", devices=("cuda",))

ADD_LAYER_NORM = _create_operation(
    "add_layer_norm",
    _add_layer_norm,
    _add_layer_norm_reference,
    _create_norm_example,
    tolerances=HALF_TOLERANCES | {torch.float32: HALF_TOLERANCES[torch.float16]},  # the output is in half precision
    more_examples=(partial(_create_norm_example, has_update=False),),
    supports_inputs=_supports_norm,
)
ROTARY = _create_operation(
    "rotary",
    _rotate_queries_and_keys,
    reference.rotate_queries_and_keys,
    _create_rotary_example,
    supports_inputs=_supports_rotary,
)
LINEAR_ACTIVATION = _create_operation(
    "linear_activation",
    _apply_linear_activation,
    reference.apply_linear_activation,
    _create_activation_example,
    more_examples=(partial(_create_activation_example, activation="quick_gelu"),),
    supports_inputs=_supports_linear_activation,
)
