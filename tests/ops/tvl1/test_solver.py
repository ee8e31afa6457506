import pytest
import torch
from torch._subclasses import FakeTensorMode

import fastvar
from fastvar.ops.tvl1.reference import solve_tvl1_reference
from fastvar.ops.tvl1.solver import solve_tvl1
from tests.flows import compute_endpoint_errors, make_translating_frames, read_middlebury_pair

DEFAULTS = (5, 5, 300, 0.01)


def compute_reference_errors(frames, device, *settings):
    flow = solve_tvl1(frames[:-1].to(device), frames[1:].to(device), *settings)
    return compute_endpoint_errors(flow, solve_tvl1_reference(frames[:-1], frames[1:], *settings))


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (7, 1), (2, 2), (15, 17), (48, 64), (49, 65), (93, 123), (3, 1500)])
def test_one_warp_matches_the_reference_at_every_pixel(target, size):
    assert compute_reference_errors(make_translating_frames(2, *size, (1, -1)), target, 1, 1, 11, 0.0).max() < 2e-3


def test_pyramid_and_warps_match_the_reference_where_motion_leaves_the_frame(target):
    assert compute_reference_errors(make_translating_frames(2, 41, 70, (4, -3)), target, 5, 2, 6, 0.0).mean() < 1e-3


@pytest.mark.parametrize("epsilon", [0.003, 0.01, 0.03, 0.1])
def test_warp_converges_at_same_iteration_as_reference(target, epsilon):
    assert (
        compute_reference_errors(make_translating_frames(2, 50, 67), target, 1, 1, 300, epsilon).mean() < epsilon / 10
    )


def test_defaults_recover_known_translation(target):
    frames = make_translating_frames(2, 30, 37, (2, -1))
    flow = fastvar.tvl1(frames.to(target))
    assert (flow.shape, flow.dtype, flow.device) == ((1, 2, 30, 37), torch.float32, target)
    assert compute_endpoint_errors(flow, torch.tensor([2.0, -1.0]).view(2, 1, 1)).median() < 0.05
    assert compute_endpoint_errors(flow, solve_tvl1_reference(frames[:1], frames[1:], *DEFAULTS)).median() < 0.01


def test_identical_frames_produce_zero_flow(target):
    frames = torch.cat([make_translating_frames(1, 21, 23), torch.zeros(1, 21, 23, dtype=torch.uint8)]).to(target)
    assert not solve_tvl1(frames, frames).any()


def test_flow_does_not_depend_on_batch_or_thread_count(target):
    frames = torch.cat([make_translating_frames(2, 20, 70, (shift, 0), seed=shift) for shift in range(3)]).to(target)
    unbatched = torch.cat([solve_tvl1(frames[i : i + 1], frames[i + 1 : i + 2], 2, 1, 20, 0.05) for i in range(5)])
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert torch.equal(solve_tvl1(frames[:-1], frames[1:], 2, 1, 20, 0.05), unbatched)
    finally:
        torch.set_num_threads(thread_count)


def test_solver_accepts_more_pairs_than_gpu_slots(target):
    assert compute_reference_errors(make_translating_frames(140, 5, 6), target, 1, 1, 1, 0.0).max() < 1e-3


def test_solver_accepts_any_strides(target):
    frames = make_translating_frames(3, 18, 40).to(target).transpose(1, 2)[:, ::2]
    assert torch.equal(
        solve_tvl1(frames[:2], frames[1:], 1, 1, 3), solve_tvl1(*frames.unfold(0, 2, 1).unbind(3), 1, 1, 3)
    )
    assert compute_reference_errors(frames.cpu(), target, 1, 1, 3, 0.0).max() < 1e-3


@pytest.mark.parametrize(("shape", "expected"), [((0, 4, 5), 0), ((1, 4, 5), 0), ((3, 0, 5), 2)])
def test_empty_input_produces_empty_flow(shape, expected):
    assert fastvar.tvl1(torch.zeros(shape, dtype=torch.uint8)).shape == (expected, 2, *shape[1:])


@pytest.mark.parametrize("frames", [torch.rand(2, 8, 8), torch.zeros(2, 8, 8, 3, dtype=torch.uint8), [1, 2]])
def test_tvl1_rejects_invalid_input(frames):
    with pytest.raises(fastvar.UserError, match="grayscale frames"):
        fastvar.tvl1(frames)


def test_operator_passes_opcheck_and_traces_on_fake_gpu():
    frames = make_translating_frames(3, 17, 19)
    torch.library.opcheck(
        torch.ops.fastvar.tvl1, (frames[:-1], frames[1:], 1, 1, 3, 0.0), test_utils=("test_schema", "test_faketensor")
    )
    with FakeTensorMode():
        first = torch.empty(2, 17, 19, dtype=torch.uint8, device="cuda")
        flow = solve_tvl1(first, first)
    assert (flow.shape, flow.device.type) == ((2, 2, 17, 19), "cuda")


# The mean endpoint errors of the same equations in plain PyTorch.
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "error"), [("RubberWhale", 0.156), ("Grove2", 0.205), ("Venus", 0.337), ("Urban2", 3.72)]
)
def test_middlebury_error_matches_reference(real_data, device, name, error):
    frames, ground_truth = read_middlebury_pair(real_data / "flow" / name)
    assert compute_endpoint_errors(fastvar.tvl1(frames.to(device)), ground_truth).nanmean() == pytest.approx(
        error, rel=0.03
    )
