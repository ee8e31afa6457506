"""Stride-1 3×3 and 3×3×3 convolutions on the CPU, with a quarter and a sixth of the multiplications.

`csrc/winograd` describes the algorithm.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from fastvar.devices import cpu_features
from fastvar.ops.convolution_kernels.cpu import CpuConvolution, is_size_preserving

CHANNEL_MULTIPLE = 32


def _supports_weight(weight: Tensor) -> bool:
    has_full_panels = weight.shape[0] % CHANNEL_MULTIPLE == 0 and weight.shape[1] % CHANNEL_MULTIPLE == 0
    return has_full_panels and weight.shape[2:] in ((3, 3), (1, 3, 3), (3, 3, 3))


def _supports_inputs(x: Tensor, weight: Tensor, _: object, stride: Sequence[int], padding: Sequence[int]) -> bool:
    if not (_supports_weight(weight) and is_size_preserving(weight, stride, padding)):
        return False
    if cpu_features.HAS_AMX and x.dtype == torch.bfloat16:
        return False
    height, width = x.shape[-2:]
    tiles_per_frame = -(-height // 4) * -(-width // 4)
    tile_count = x.shape[0] * prod(x.shape[2:-2]) * tiles_per_frame
    # A tile costs as much as four pixels of `gemm_conv`, and few tiles do not amortize the weight transform.
    return height * width >= 6 * tiles_per_frame and tile_count >= 16 and x.numel() > 190 * x.shape[1]


WINOGRAD = CpuConvolution("winograd", _supports_weight, example_stride=1, supports_inputs=_supports_inputs)
