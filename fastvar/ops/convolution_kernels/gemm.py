"""Convolutions of any size and stride on the CPU, as matrix products. `csrc/gemm_conv` describes the algorithm.

Its products are no faster than oneDNN's forward pass, but it needs no cast or reorder, and has an epilogue.
"""

import torch
from torch import Tensor

from fastvar.devices import cpu_features
from fastvar.ops.convolution_kernels.cpu import CpuConvolution
from fastvar.ops.dispatch import TOLERANCES

CHANNEL_MULTIPLE = 16


def _supports_weight(weight: Tensor) -> bool:
    return weight.shape[0] % CHANNEL_MULTIPLE == 0


def _supports_inputs(x: Tensor, weight: Tensor, *_: object) -> bool:
    has_fast_bf16 = cpu_features.HAS_AVX512_BF16 and not cpu_features.HAS_AMX
    is_fast = has_fast_bf16 if x.dtype == torch.bfloat16 else cpu_features.HAS_AVX2
    return is_fast and _supports_weight(weight) and (x.shape[1] % CHANNEL_MULTIPLE == 0 or not x.requires_grad)


GEMM_CONV = CpuConvolution(
    "gemm_conv",
    _supports_weight,
    example_stride=2,
    tolerances={dtype: TOLERANCES[dtype] for dtype in (torch.float32, torch.bfloat16)},
    supports_inputs=_supports_inputs,
)
