"""Stages that time single kernels: MD3DCNN, MCN's 3D stem and TV-L1."""

import time

import torch

from benchmarks.gpu_report.training import get_batch_size
from benchmarks.kernel_cases import FLOW_SIZE, MD3D_SHAPES, MD3DCase, StemCase, read_frame_pairs
from benchmarks.timing import (
    DTYPE,
    ON_GPU,
    format_dtype,
    measure_copy_bandwidth,
    synchronize,
    time_interleaved,
    wrap_in_cuda_graph,
)
from benchmarks.videos import get_small_videos, select_midpoints
from fastvar.ops.tvl1.reference import solve_tvl1_reference
from fastvar.ops.tvl1.solver import solve_tvl1
from tests.flows import compute_endpoint_errors

TVL1_REFERENCE_PAIR_COUNT = 3


def measure_md3d(context):
    """MD3DCNN at each of MDF's taps, beside torch.compile and the time to copy as many bytes."""
    torch.backends.cudnn.benchmark = True
    clip_count, shapes = (1, [(16, 8)]) if context.tiny else (get_batch_size("mdf"), MD3D_SHAPES)
    context.update(case=f"{clip_count} clips", dtype=format_dtype(DTYPE))
    cases = {f"{channels}×{side}²": MD3DCase(clip_count, channels, side, DTYPE) for channels, side in shapes}
    baselines = {name: case.create_baseline("shifts", compiled=ON_GPU) for name, case in cases.items()}
    with context.lock_gpu():
        context.update(kernels=[choice for case in cases.values() for choice in case.tune()])
        for name, case in cases.items():
            case.check(baselines[name])
    context.wait_for_turn()

    for name, case in cases.items():
        with context.measure(name) as values:
            values |= time_interleaved(
                {"fastvar": wrap_in_cuda_graph(case.run_fastvar), "compiled": wrap_in_cuda_graph(baselines[name])}, 5
            )
            values |= {"copy": case.min_bytes / measure_copy_bandwidth(), "bytes": case.min_bytes}


def measure_stem(context):
    torch.backends.cudnn.benchmark = True
    videos, segments, side = (2, 4, 8) if context.tiny else (get_batch_size("mcn"), 16, 28)
    context.update(case=f"{videos}×{segments}×{side}²", dtype=format_dtype(DTYPE))
    with context.lock_gpu():
        case = StemCase(videos, segments, side, DTYPE, compiled=ON_GPU)
        context.update(kernels=case.tune())
        case.check()
    context.wait_for_turn()

    with context.measure("seconds") as values:
        values |= time_interleaved({name: wrap_in_cuda_graph(function) for name, function in case.functions.items()}, 5)


def measure_tvl1(context):
    """TV-L1 on frames from all over the data set, since the work for a pair grows steeply with its motion."""
    description, paths = get_small_videos()
    video_count, pairs_per_video, size = (3, 1, (48, 32)) if context.tiny else (50, 20, FLOW_SIZE)
    first, second = read_frame_pairs(select_midpoints(paths, video_count), pairs_per_video, size)
    context.update(case=f"{len(first)} pairs of {size[0]}×{size[1]}, {description}")
    checked = slice(None, None, -(-len(first) // TVL1_REFERENCE_PAIR_COUNT))
    with context.lock_gpu():
        flow = solve_tvl1(first, second)[checked].clone()
        solve_tvl1_reference(first[:1], second[:1], 5, 1, 2, 0.01)  # loads PyTorch's kernels
    context.wait_for_turn()

    with context.measure("pairs_per_second") as values:
        values["fastvar"] = len(first) / time_interleaved({"solve": lambda: solve_tvl1(first, second)}, 3)["solve"]
        start = time.perf_counter()
        expected = solve_tvl1_reference(first[checked], second[checked], 5, 5, 300, 0.01)
        synchronize()
        values["pytorch"] = len(expected) / (time.perf_counter() - start)
        error = compute_endpoint_errors(flow, expected).median().item()
        assert error < 0.02, f"the median endpoint error against the PyTorch reference is {error:.3g} pixels"
