from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fastvar.config.data import DataConfig
from fastvar.data.loader import read_test_clips
from fastvar.data.samplers import make_plan
from fastvar.ops.tvl1.frames import quantize_flow
from fastvar.ops.tvl1.solver import TVL1, tvl1
from fastvar.optical_flow import batch_solver, gray_frames
from fastvar.optical_flow.fields import FieldFormat, fill_disk_cache
from fastvar.optical_flow.jpeg_codec import decode_field, encode_field, write_image
from fastvar.optical_flow.resampling import count_fields
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from fastvar.utils.disk_cache import DiskCache
from fastvar.utils.errors import UserError, VideoError
from fastvar.video.factory import open_video
from fastvar.video.source import ArraySource
from tests.flows import expand_to_rgb, make_translating_frames
from tests.optical_flow.helpers import SIZE, count_solved_pairs, devices, read_fields, write_flow
from tests.videos import make_moving_frames, write_video

codecs = pytest.mark.parametrize("is_lossless", [False, True])
CPU = torch.device("cpu")


@pytest.fixture
def solved_counts(monkeypatch):
    return count_solved_pairs(monkeypatch)


def read_path_fields(path, indices, size=SIZE, bound=20, is_lossless=False, **interval):
    return read_fields(open_video(Sample(path, **interval)), indices, size, bound, "cpu", is_lossless=is_lossless)


def compute_medians(fields):
    return fields.flatten(1, 2).median(1).values.tolist()


@devices
def test_field_holds_the_motion_to_the_next_frame(device):
    texture = make_translating_frames(8, 48, 64, (1, 0))
    frames = texture[[0, 1, 3, 6, 6]]
    video = ArraySource(expand_to_rgb(frames))
    fields = read_fields(video, [2, 0, 3, 2], SIZE, 20, device)
    assert compute_medians(fields) == [
        [147, pytest.approx(127.5, abs=0.5)],
        [134, pytest.approx(127.5, abs=0.5)],
        [128, 128],
        compute_medians(fields)[0],
    ]
    expected = quantize_flow(tvl1(frames), 20)[[2, 0, 3, 2]].permute(0, 2, 3, 1)
    assert (fields.float() - expected).abs().mean() < 0.5
    assert count_fields(video) == 4
    with pytest.raises(VideoError, match="field index 4 is out of range"):
        read_fields(video, [4], SIZE, 20, device)


@devices
def test_lossless_fields_are_the_solver_output(device):
    frames = make_translating_frames(4, 48, 64, (1, -1))
    fields = read_fields(ArraySource(expand_to_rgb(frames)), range(3), SIZE, 20, device, is_lossless=True)
    assert torch.equal(fields, quantize_flow(tvl1(frames.to(device)), 20).movedim(1, -1).cpu())


@codecs
def test_cache_solves_only_missing_fields_and_returns_identical_ones(tmp_path, solved_counts, is_lossless):
    path = write_video(tmp_path / "a.avi", 12)
    computed = read_path_fields(path, [1, 7, 8], is_lossless=is_lossless)
    assert sum(solved_counts) == 3
    assert torch.equal(read_path_fields(path, [1, 2, 7, 8], is_lossless=is_lossless)[[0, 2, 3]], computed)
    assert torch.equal(read_path_fields(path, [1, 2], is_lossless=is_lossless, frames=(6, 10)), computed[1:])
    assert sum(solved_counts) == 4
    assert not torch.equal(read_path_fields(path, [1, 7, 8], is_lossless=not is_lossless), computed)


@codecs
def test_full_cache_does_not_change_fields(tmp_path, solved_counts, monkeypatch, is_lossless):
    path, field_format = write_video(tmp_path / "a.avi", 3), FieldFormat(SIZE, 20, is_lossless=is_lossless)
    with monkeypatch.context() as patch:
        patch.setenv("FASTVAR_CACHE_GB", "0")
        uncached = read_path_fields(path, [0, 1], is_lossless=is_lossless)
        assert not fill_disk_cache(open_video(Sample(path)), [(0, 1)], field_format, CPU)
    assert fill_disk_cache(open_video(Sample(path)), [(0, 1), (1, 2)], field_format, CPU)
    assert torch.equal(read_path_fields(path, [0, 1], is_lossless=is_lossless), uncached)
    assert sum(solved_counts) == 5


@pytest.mark.parametrize(("fps", "key_suffix"), [(0, "2"), (12.5, "4+2@12.5")])
def test_cache_entries_of_version_0_3_0_are_read(tmp_path, solved_counts, fps, key_suffix):
    video = open_video(Sample(write_video(tmp_path / "a.avi", 8)))
    entry = encode_field(np.random.default_rng(0).integers(256, size=(2, 48, 64), dtype=np.uint8))
    assert DiskCache("flow").put_many({f"1|{video.cache_key}|64x48|20.0|{TVL1.get_code_path(CPU)}|{key_suffix}": entry})
    assert np.array_equal(read_fields(video, [2], SIZE, 20, "cpu", fps)[0].movedim(-1, 0), decode_field(entry, SIZE))
    assert not solved_counts


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "yuv420p10le"])
@pytest.mark.parametrize("rotation", [0, 90])
def test_luma_frames_match_gray_frames_in_any_chunks(tmp_path, monkeypatch, pixel_format, rotation):
    def set_rotation(stream):
        stream.set_display_rotation(rotation)

    path = write_video(
        tmp_path / "a.mp4", make_moving_frames(9, (96, 64)), pix_fmt=pixel_format, prepare=set_rotation, g=4
    )
    video, indices = open_video(Sample(path, frames=(1, 9))), [0, 2, 3, 7]
    assert (video.width > video.height) == (rotation == 0)
    luma = gray_frames.read_gray_frames(video, indices, (40, 30), "luma")
    assert np.abs(luma.astype(int) - gray_frames.read_gray_frames(video, indices, (40, 30), "pillow")).mean() < 1.5
    monkeypatch.setattr(gray_frames, "MAX_DECODED_BYTES", 3 * 3 * 96 * 64)
    assert np.array_equal(gray_frames.read_gray_frames(video, indices, (40, 30), "luma"), luma)


def test_cache_misses_for_another_size_bound_or_file(tmp_path, solved_counts):
    path = write_video(tmp_path / "a.avi", 3)
    before = read_path_fields(path, [0])
    assert read_path_fields(path, [0], size=(33, 21)).shape == (1, 21, 33, 2)
    assert not torch.equal(read_path_fields(path, [0], bound=5), before)
    write_video(path, expand_to_rgb(make_translating_frames(3, 48, 64, (-2, 0))))
    assert not torch.equal(read_path_fields(path, [0]), before)
    assert sum(solved_counts) == 4


@devices
def test_shared_batches_return_each_thread_its_fields(device):
    video = ArraySource(expand_to_rgb(make_translating_frames(9, 48, 64, (1, 1))[[0, 1, 3, 2, 6, 8]]))
    requests = [([i % 5, 4], (40 + i % 2, 30), 10 + i % 3, device) for i in range(24)]
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda request: read_fields(video, *request), requests))
    assert all(
        torch.equal(read_fields(video, *request), result) for request, result in zip(requests, results, strict=True)
    )


def test_solver_error_propagates_to_the_caller(monkeypatch):
    monkeypatch.setattr(batch_solver, "solve_tvl1", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        read_fields(ArraySource(expand_to_rgb(make_translating_frames(2, 8, 8))), [0], SIZE, 20, "cpu")


def test_unavailable_gpu_raises_instead_of_hanging(monkeypatch):
    def raise_busy_error(*_, **__):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nmore")

    monkeypatch.setattr(batch_solver, "_solvers", {})
    monkeypatch.setattr("fastvar.devices.cuda_runtime.CudaStream", raise_busy_error)
    for _ in range(3):
        with pytest.raises(UserError, match=r"cuda:0 could not be opened \(.*busy or unavailable\)"):
            batch_solver.submit_pairs(
                [tuple(make_translating_frames(2, 8, 8).numpy())], 20, torch.device("cuda", 0)
            ).result(10)


def limit_solver_memory(monkeypatch, max_pair_count):
    def solve_with_limit(first, second, solver=batch_solver.solve_tvl1):
        if len(first) > max_pair_count:
            raise torch.OutOfMemoryError
        return solver(first, second)

    monkeypatch.setattr(batch_solver, "_solvers", {})
    monkeypatch.setattr(batch_solver, "solve_tvl1", solve_with_limit)


@devices
def test_out_of_memory_shrinks_the_batch(monkeypatch, device):
    arguments = ArraySource(expand_to_rgb(make_translating_frames(12, 24, 32))), range(11), (32, 24), 20, device
    expected = read_fields(*arguments)
    limit_solver_memory(monkeypatch, 2)
    assert torch.equal(read_fields(*arguments), expected)


@devices
def test_out_of_memory_for_one_pair_is_a_clear_error(monkeypatch, device):
    limit_solver_memory(monkeypatch, 0)
    with pytest.raises(UserError, match="too little free memory to solve optical flow at 32x24"):
        read_fields(ArraySource(expand_to_rgb(make_translating_frames(4, 24, 32))), range(3), (32, 24), 20, device)


@pytest.mark.parametrize("name", ["flow_{}_{:05d}.jpg", "{}_{:05d}.jpg"])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("frames", [0, 4])
def test_flow_directory_loads_with_any_prefix_and_start_index(tmp_path, solved_counts, name, first, frames):
    directory = write_flow(tmp_path / "v", 3, name, first, frames)
    assert count_fields(open_video(Sample(directory))) == 3
    assert compute_medians(read_path_fields(directory, [2, 0])) == [[142, 98], [140, 100]]
    assert not solved_counts


def test_flow_images_are_rescaled_by_size_and_stored_bound(tmp_path):
    assert compute_medians(read_path_fields(write_flow(tmp_path / "v", 1), [0], size=(128, 24))) == [[152, 114]]
    for axis in "xy":
        write_image(tmp_path / f"v/flow_{axis}_00000.jpg", np.full((48, 64), 138, np.uint8), bound=32)
    assert compute_medians(read_path_fields(tmp_path / "v", [0], bound=20)) == [[144, 144]]


def test_flow_is_solved_if_the_directory_has_too_few_fields(tmp_path, capsys):
    assert compute_medians(read_path_fields(write_flow(tmp_path / "v", 2, frames=5), [0, 3])) == [[128, 128]] * 2
    assert "do not match its 5 frames" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("missing_name", "message"),
    [("flow_y_00001.jpg", "not flow_y_00001"), ("flow_x_00001.jpg", "not numbered consecutively")],
)
def test_missing_flow_image_raises_video_error(tmp_path, missing_name, message):
    (write_flow(tmp_path / "v", 4) / missing_name).unlink()
    with pytest.raises(VideoError, match=message):
        read_path_fields(tmp_path / "v", [1])


def test_flipped_test_crops_negate_only_x(tmp_path):
    video = open_video(Sample(write_flow(tmp_path / "v", 5)))
    config = DataConfig(modality="flow", segments=1, resize=SIZE, crop=32, test_views=10)
    plan = make_plan(5, video.aspect_ratio, config)
    out = read_test_clips(video, config, Normalization((127.5, 127.5), (1.0, 1.0))).movedim(2, -1)
    assert sum(view.is_flipped for view in plan.views) == 5
    for view, clip in zip(plan.views, out, strict=True):
        sign = -1 if view.is_flipped else 1
        expected = [value for i in range(5) for value in (sign * (12.5 + i), -27.5 - i)]
        assert clip.mean((0, 1, 2)).tolist() == pytest.approx(expected, abs=0.01)
