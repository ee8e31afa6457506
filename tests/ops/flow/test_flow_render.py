"""Flow records, their codec, and the rendering kernels: on the CPU, interpreted, compiled and, given a GPU, run."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastvar.ops.augment import augment_frames, build_color_table
from fastvar.ops.flow import flow_render_triton
from fastvar.ops.flow.flow_codec import compress_fields, decompress_fields
from fastvar.ops.flow.flow_records import build_records, build_records_reference, get_speed_map_bytes
from fastvar.ops.flow.flow_render import RENDER_FLOW, RenderSettings, pack_plans, render_reference
from tests.ops.triton_compiler import compile_without_spills

MEAN, STD = (127.5, 100.0), (57.0, 30.0)
# Field sizes, output size, fields in a stack and focus scale. The last has more cells than the GPU keeps in registers.
CASES = [
    ([(1, 1), (3, 2)], (4, 3), 1, 1.0),
    ([(45, 33), (20, 61)], (16, 12), 3, 4 / 3),
    ([(70, 9), (31, 40)], (7, 20), 10, 0.0),
    ([(150, 67)], (9, 9), 2, 1.0),
]


def make_fields(random, count, size):
    """Return uint8 [count, 2, H, W]: noise around a camera motion, and a patch with stronger motion."""
    fields = random.integers(110, 118, (count, 2, size[1], size[0]), np.uint8)
    patch = fields[..., random.integers(size[1]) :, random.integers(size[0]) :][..., :17, :22]
    patch[...] = random.integers(256, size=patch.shape)
    return torch.from_numpy(fields)


def make_arguments(sizes, output_size, field_count, focus_scale, dtype=torch.float32, seed=0):
    """Return `memory`, `plans` and `settings`: two stacks of each size, one flipped, then a row of zeros."""
    random, blocks, plans, offset = np.random.default_rng(seed), [], [], 0
    for size in sizes:
        blocks.append(build_records_reference(make_fields(random, 4, size), bool(focus_scale)))
        offsets = offset + blocks[-1].shape[1] * random.integers(4, size=(2, field_count))
        boxes = np.concatenate([random.uniform(0, 0.4, (2, 2)), random.uniform(0.6, 1, (2, 2))], 1)
        boxes[1] = 1, 0, 0, 1
        plans.append(pack_plans(offsets, np.array(size), boxes, random.uniform(0.7, 1.4, 2)))
        offset += blocks[-1].numel()
    plans = torch.from_numpy(np.concatenate([*plans, np.zeros_like(plans[0][:1])]))
    settings = RenderSettings(output_size, focus_scale, MEAN, STD, dtype)
    return torch.cat([block.flatten() for block in blocks]), plans, settings


def assert_matches_reference(output, arguments):
    relative_tolerance = {torch.float32: 0, torch.float16: 1e-3, torch.bfloat16: 8e-3}[output.dtype]
    torch.testing.assert_close(output.cpu(), render_reference(*arguments), atol=1e-3, rtol=relative_tolerance)


def test_reference_matches_the_rgb_resampler():
    fields, box = make_fields(np.random.default_rng(0), 2, (50, 40)), np.array([0.9, 0.1, 0.2, 0.8])
    records = build_records_reference(fields, False)
    plans = pack_plans(np.array([[records.shape[1], 0]]), np.array([50, 40]), box, np.array(1.5))
    output = render_reference(records.flatten(), torch.from_numpy(plans), RenderSettings((16, 33), 0, MEAN, STD))
    expected, negate_x = torch.empty(2, 33, 16, 2), np.array([[-1, 0, 0, 255], [0, 1, 0, 0]])
    augment_frames(
        [fields.movedim(1, -1).numpy()],
        [1, 0],
        box * [50, 40, 50, 40],
        build_color_table(negate_x, MEAN, STD),
        expected,
    )
    torch.testing.assert_close(output[0], 1.5 * expected.movedim(0, 2).flatten(2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_kernel_matches_reference(target, dtype):
    for case in CASES:
        memory, plans, settings = arguments = make_arguments(*case, dtype)
        assert_matches_reference(RENDER_FLOW.kernel(memory.to(target), plans.to(target), settings), arguments)


SIDES = st.tuples(st.integers(1, 70), st.integers(1, 70))


@given(SIDES, SIDES, st.integers(1, 11), st.sampled_from([0.0, 1.0, 1.5]), st.integers(0, 999))
def test_cpu_kernel_matches_reference_at_any_shape(size, output_size, field_count, focus_scale, seed):
    arguments = make_arguments([size], output_size, field_count, focus_scale, seed=seed)
    assert_matches_reference(RENDER_FLOW.kernel(*arguments), arguments)


def test_kernel_rejects_malformed_plans():
    memory, plans, settings = make_arguments(*CASES[0])
    with pytest.raises(ValueError, match="plans must be int64"):
        RENDER_FLOW.kernel(memory, plans.int(), settings)


def test_records_match_reference(target):
    for size in [(1, 1), (9, 8), (45, 33), (171, 128)]:
        fields = make_fields(np.random.default_rng(0), 3, size)
        actual, expected = build_records(fields.to(target), True).cpu(), build_records_reference(fields, True)
        assert torch.equal(actual[:, : fields[0].numel()], fields.movedim(1, -1).flatten(1))
        assert torch.equal(actual[:, get_speed_map_bytes(size)], expected[:, get_speed_map_bytes(size)])


@given(SIDES, st.integers(0, 3), st.sampled_from([1, 3, 256]), st.integers(0, 999))
def test_codec_round_trips(size, count, value_count, seed):
    fields = np.random.default_rng(seed).integers(value_count, size=(count, 2, size[1], size[0]), dtype=np.uint8)
    assert np.array_equal(decompress_fields(compress_fields(fields), size), fields)


def test_codec_shrinks_smooth_fields_and_rejects_malformed_input():
    fields = np.random.default_rng(0).integers(127, 129, (1, 2, 48, 64), np.uint8)
    (compressed,) = compress_fields(fields)
    assert len(compressed) < 0.3 * fields.size
    for malformed in (b"", compressed[:-1], compressed + b"\0", b"\x09" + compressed[1:]):
        with pytest.raises(ValueError, match="expected 1 compressed"):
            decompress_fields([malformed], (64, 48))


@pytest.mark.gpu
def test_gpu_uses_the_kernels_without_tuning():
    assert RENDER_FLOW.can_use_kernel(torch.empty(16, dtype=torch.uint8, device="cuda"))


def interpret_kernels():
    for case in CASES:
        memory, plans, settings = arguments = make_arguments(*case)
        output = torch.full_like(render_reference(*arguments), torch.nan)
        flow_render_triton.render_stacks(memory, plans, settings, output)
        assert_matches_reference(output, arguments)


def test_gpu_kernels_match_reference_in_interpreter():
    """Runs in a subprocess, since Triton selects the interpreter on import."""
    command = [sys.executable, "-c", "import tests.ops.flow.test_flow_render as m; m.interpret_kernels()"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=Path(__file__).parents[3], check=True)


@pytest.mark.parametrize("architecture", [90, *(pytest.param(number, marks=pytest.mark.slow) for number in (80, 120))])
@pytest.mark.parametrize("name", ["motion_crop_kernel", "resample_kernel"])
def test_gpu_kernels_compile_without_spills(name, architecture, tmp_path):
    kernel, constants = getattr(flow_render_triton, name), {"FIELD_COUNT": 10, "WIDTH": 96, "HEIGHT": 96}
    types = {"memory": "*fp32", "plans": "*i64", "boxes": "*fp32", "output": "*bf16"}
    if name == "resample_kernel":
        constants |= {"HAS_BOXES": True, "BLOCK_SIZE": flow_render_triton.RESAMPLE_BLOCK_SIZE}
        types["memory"], warp_count = "*i16", flow_render_triton.RESAMPLE_WARP_COUNT
    else:
        constants["BLOCK_SIZE"] = flow_render_triton.get_cell_block_size(RenderSettings((96, 96), 4 / 3, MEAN, STD))
        warp_count = flow_render_triton.CROP_WARP_COUNT
    compile_without_spills(
        kernel, dict.fromkeys(kernel.arg_names, "fp32") | types, constants, architecture, tmp_path, warp_count
    )
