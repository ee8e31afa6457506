"""The reshape, 3×3×3 convolution, batch norm and ReLU that open MCN's 3D net, forward and backward."""

import pytest
import torch

from benchmarks.kernel_cases import StemCase
from benchmarks.timing import DTYPE, ON_GPU, format_dtype, measure_matmul_flops, wrap_in_cuda_graph

# Videos, segments and the side of a frame's map.
SIZES = {"small": (4, 8, 14), "paper": (16 if ON_GPU else 2, 16, 28)}


@pytest.mark.parametrize(
    ("size", "dtype", "compiled"),
    [
        ("small", DTYPE, False),
        *([pytest.param("paper", torch.float32, False, marks=pytest.mark.slow)] if torch.float32 != DTYPE else []),
        ("paper", DTYPE, True),
        pytest.param("paper", torch.float16, False, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_stem3d(size, dtype, compiled, compare):
    videos, segments, side = SIZES[size]
    case = StemCase(videos, segments, side, dtype, compiled)
    case.tune()
    case.check()
    functions = {name: wrap_in_cuda_graph(function) for name, function in case.functions.items()}
    # Only tensor cores give a lower bound: on the CPU, Winograd's method does fewer multiplications.
    has_lower_bound = ON_GPU and dtype != torch.float32
    compare(
        f"3D stem, {videos}×{segments}×{side}², {format_dtype(dtype)}",
        fastvar=functions.pop("fastvar"),
        vanilla=functions.pop("vanilla"),
        tuned=functions,
        lower_bound=(case.flop_count / measure_matmul_flops(dtype), "matrix products") if has_lower_bound else None,
        rounds=3,
    )
