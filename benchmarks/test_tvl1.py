"""TV-L1 on real 340×256 pairs, and `fastvar flow` against the solver alone."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.kernel_cases import read_frame_pairs, read_gray_frames
from benchmarks.timing import DEVICE, ON_GPU
from benchmarks.videos import select_midpoints
from fastvar import cli
from fastvar.datasets.layouts.directory_tree import is_video
from fastvar.ops.tvl1.reference import solve_tvl1_reference
from fastvar.ops.tvl1.solver import solve_tvl1
from tests.flows import compute_endpoint_errors


def select_videos(real_data, count):
    """Return `count` videos from all over the data set, since the work for a pair grows steeply with its motion."""
    return select_midpoints(sorted(filter(is_video, (real_data / "ucf10").rglob("*"))), count)


def read_real_pairs(real_data, videos, pairs_per_video=1):
    return read_frame_pairs(select_videos(real_data, videos), pairs_per_video)


@pytest.mark.parametrize("count", [5, pytest.param(20, marks=pytest.mark.slow)])
def test_against_opencv_on_one_core(compare, real_data, one_thread, count):
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2, "optflow"):
        pytest.skip("needs opencv-contrib")
    cv2.setNumThreads(1)
    first, second = (frames.cpu() for frames in read_real_pairs(real_data, count))

    def run_opencv(count=count):
        pairs = zip(first[:count].numpy(), second[:count].numpy(), strict=True)
        return [cv2.optflow.DualTVL1OpticalFlow_create().calc(*pair, None) for pair in pairs]

    # OpenCV's CPU variant differs in its resampling and its median filter, so the two agree only roughly.
    opencv_flow = torch.from_numpy(np.stack(run_opencv(2))).permute(0, 3, 1, 2)
    assert compute_endpoint_errors(solve_tvl1(first[:2], second[:2]), opencv_flow).median() < 0.1
    compare(
        f"TV-L1, {count} pairs, one core",
        fastvar=lambda: solve_tvl1(first, second),
        tuned={"OpenCV": run_opencv},
        items=(count, "pairs"),
        per_core=True,
        is_warm=True,
        rounds=1,
    )


def test_against_pytorch(compare, real_data):
    first, second = read_real_pairs(real_data, 3)
    expected = solve_tvl1_reference(first, second, 5, 5, 300, 0.01)
    assert compute_endpoint_errors(solve_tvl1(first, second), expected).median() < 0.02
    compare(
        "TV-L1, 3 pairs",
        fastvar=lambda: solve_tvl1(first, second),
        vanilla=lambda: solve_tvl1_reference(first, second, 5, 5, 300, 0.01),
        items=(3, "pairs"),
        is_warm=True,
        rounds=1,
    )


def test_large_batch(compare, real_data):
    first, second = read_real_pairs(real_data, 50, pairs_per_video=10) if ON_GPU else read_real_pairs(real_data, 40)
    checked = slice(None, None, len(first) // 10)
    assert (
        compute_endpoint_errors(
            solve_tvl1(first, second)[checked], solve_tvl1(first[checked].cpu(), second[checked].cpu())
        ).median()
        < 0.01
    )
    compare(
        f"TV-L1, {len(first)} pairs", fastvar=lambda: solve_tvl1(first, second), items=(len(first), "pairs"), rounds=3
    )


def test_flow_command_against_the_solver(compare, real_data, tmp_path):
    videos = select_videos(real_data, 48 if ON_GPU else 1)
    clips = [read_gray_frames(path) for path in videos]
    first, second = (torch.cat([clip[part] for clip in clips]).to(DEVICE) for part in (slice(-1), slice(1, None)))
    del clips

    def run_command():
        output_directory = Path(tempfile.mkdtemp(dir=tmp_path))
        copies = [
            output_directory / video.name for video in videos
        ]  # under new names, so that each run has to index them too
        for copy, video in zip(copies, videos, strict=True):
            copy.symlink_to(video)
        with pytest.raises(SystemExit, match="0"):
            cli.main(
                ["flow", *map(str, copies), "--out", str(output_directory / "flow"), "-b=20", "-nw=340", "-nh=256"]
            )
        return output_directory

    def run_solver():
        for part in zip(first.split(1024), second.split(1024), strict=True):
            solve_tvl1(*part)

    assert len(list(run_command().glob("flow/*/flow_y_*.jpg"))) == len(first)
    compare(
        f"fastvar flow, {len(first)} fields",
        fastvar=run_command,
        tuned={"the solver alone": run_solver},
        items=(len(first), "fields"),
        rounds=1,
    )
