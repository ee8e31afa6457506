"""MD3DCNN, forward and backward, at the shapes of MDF's taps."""

import pytest
import torch

from benchmarks.conftest import DTYPE_PARAMETERS
from benchmarks.kernel_cases import MD3D_FRAMES, MD3D_SHAPES, MD3DCase
from benchmarks.timing import ON_GPU, format_dtype, measure_copy_bandwidth, wrap_in_cuda_graph

CLIP_COUNT = 8 if ON_GPU else 1
DEFAULT_SHAPE = (128, 56 if ON_GPU else 28)
SHAPES = [pytest.param(*shape, marks=[] if shape == DEFAULT_SHAPE else pytest.mark.slow) for shape in MD3D_SHAPES]


@pytest.mark.parametrize("dtype", DTYPE_PARAMETERS, ids=str)
@pytest.mark.parametrize(("channels", "side"), SHAPES)
def test_md3d(compare, channels, side, dtype):
    case = MD3DCase(CLIP_COUNT, channels, side, dtype)
    case.tune()
    vanilla = case.create_baseline("conv3d", torch.contiguous_format)
    baselines = {
        "eager 2D": case.create_baseline("conv2d", torch.contiguous_format),
        "eager 2D, channels-last": case.create_baseline("conv2d"),
        "compiled shifts": case.create_baseline("shifts", compiled=True),
    }
    for baseline in (vanilla, *baselines.values()):
        case.check(baseline)
    compare(
        f"MD3DCNN {CLIP_COUNT}×{channels}×{MD3D_FRAMES}×{side}×{side} {format_dtype(dtype)}",
        fastvar=wrap_in_cuda_graph(case.run_fastvar),
        vanilla=vanilla,
        tuned={name: wrap_in_cuda_graph(baseline) for name, baseline in baselines.items()},
        lower_bound=(case.min_bytes / measure_copy_bandwidth(), "a copy"),
    )
