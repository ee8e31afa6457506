"""The DALI pipeline against the native CPU kernel. Without a GPU, VP9 files take its decoder branch."""

import gc
import json
import multiprocessing
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastvar.config.data import DataConfig
from fastvar.data import reader_factory
from fastvar.data.dali import agreement, driver, inputs, nvdec, pipeline, policy, reader
from fastvar.data.dali.balance import DecoderBalancer
from fastvar.data.dali.description import describe_scoring_rule
from fastvar.data.dali.graph import PipelineSettings, define_pipeline
from fastvar.data.dali.policy import TOLERANCE_LEVELS
from fastvar.data.loader import ClipLoader, read_test_clips
from fastvar.devices.capture_lock import pause_loaders
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from fastvar.utils.console import print_notice_once
from fastvar.utils.errors import UserError
from fastvar.video.factory import open_video
from fastvar.video.source import ArraySource
from tests.videos import make_moving_frames, write_video

CONFIG = DataConfig(segments=6, resize=(85, 64), crop=(48, 40), workers=2, backend="dali")
AUTO = replace(CONFIG, backend="auto")
BGR = Normalization((104.0, 117.0, 128.0), (1.0, 1.1, 1.2), bgr=True)
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
SIZE = (160, 128)


@pytest.fixture(params=[CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def reset_state(monkeypatch):
    """Use DALI on the CPU wherever a GPU would, and forget rejections and errors."""
    monkeypatch.setattr(reader_factory, "uses_dali", lambda config, *_: policy.uses_dali(config, GPU, True))
    monkeypatch.setattr(reader.DaliClipReader, "start_warm_up", lambda self: None)
    monkeypatch.setattr(pipeline, "_device_errors", {})
    print_notice_once.cache_clear()
    yield
    nvdec._create_nvdec.cache_clear()


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    vp9 = [write_video(directory / f"{n}.mp4", n, size=SIZE, codec="libvpx-vp9", seed=n, g=6) for n in (4, 20)]
    others = [write_video(directory / name, 14, size=SIZE) for name in ("a.avi", "a.mp4", "a.ts")]
    return [*map(Sample, vp9 + others), Sample(vp9[1], frames=(9, 18)), Sample(directory / "missing.avi")]


@pytest.fixture
def runs(monkeypatch):
    """For each successful run of a pipeline, whether each of its samples took the decoder branch."""
    flags, run_pipeline = [], reader.run_pipeline

    def record_run(settings, samples, out):
        seconds = run_pipeline(settings, samples, out)
        flags.append([sample.is_encoded for sample in samples])
        return seconds

    monkeypatch.setattr(reader, "run_pipeline", record_run)
    return flags


def count_branches(runs):
    """Return the numbers of samples that DALI decoded and that the CPU decoded for it."""
    flags = [flag for run in runs for flag in run]
    return flags.count(True), flags.count(False)


def load_epoch(samples, config, device, **options):
    options = {"training": True, "batch_size": 3} | options
    return list(ClipLoader(samples, config, BGR, device=device, **options).iterate_epoch(0))


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype, actual.stride()) == (expected.shape, expected.dtype, expected.stride())
    assert ((actual.cpu().float() - expected.float()).abs().mean((3, 4)) < TOLERANCE_LEVELS * 2 / 3).all()


def assert_matches_the_cpu(samples, config, device, **options):
    expected_batches = load_epoch(samples, replace(config, backend="cpu"), CPU, **options)
    for actual, expected in zip(load_epoch(samples, config, device, **options), expected_batches, strict=True):
        assert (actual.indices, actual.skipped, actual.clips.device) == (expected.indices, expected.skipped, device)
        if expected.indices:
            assert_close(actual.clips, expected.clips)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_branches_match_the_cpu(samples, runs, device, dtype):
    assert_matches_the_cpu(samples, CONFIG, device, dtype=dtype)
    assert count_branches(runs) == ((3, 3) if device == CPU else (5, 1))


@pytest.mark.parametrize("settings", [{"test_views": 10}, {"test_views": 10, "flip": False}, {"scales": ()}], ids=str)
def test_scoring_views_match_the_cpu_and_do_not_depend_on_the_batch(samples, runs, device, settings, monkeypatch):
    monkeypatch.setattr(reader, "MIN_NVDEC_SIDE", 128)
    config = replace(AUTO, test_segments=5, **settings)
    assert_matches_the_cpu(samples, config, device, training=False)
    assert min(count_branches(runs)) > 0
    batched = torch.cat([batch.clips for batch in load_epoch(samples, config, device, training=False, batch_size=4)])
    assert torch.equal(
        batched, torch.cat([read_test_clips(open_video(sample), config, BGR, device) for sample in samples[:-1]])
    )


@pytest.mark.parametrize("is_shrunk", [False, True])
def test_rotated_and_mirrored_files_are_rendered_upright(tmp_path, runs, device, is_shrunk, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_UPLOADED_PIXELS", 0 if is_shrunk else 1 << 20)
    samples = [
        Sample(
            write_video(
                tmp_path / f"{degrees}{codec}.mp4",
                6,
                size=SIZE,
                codec=codec,
                prepare=lambda stream, degrees=degrees: stream.set_display_rotation(degrees, hflip=degrees == 0),
            )
        )
        for degrees in (0, 90, 180, 270)
        for codec in ("libvpx-vp9", "mpeg2video")
    ]
    assert_matches_the_cpu(samples, CONFIG, device)
    assert count_branches(runs) == (4, 4)
    assert_matches_the_cpu(samples, replace(AUTO, test_views=10, keep_aspect=True), device, training=False)


def test_other_pixel_formats_and_arrays_match_the_cpu(tmp_path, runs, device):
    options = [
        {"pix_fmt": "yuv444p", "size": (61, 47)},
        {"pix_fmt": "yuv422p", "colorspace": "bt709"},
        {"pix_fmt": "yuv420p10le"},
        {"codec": "libvpx-vp9", "size": (61, 47)},
    ]
    videos = [open_video(Sample(write_video(tmp_path / f"{n}.mp4", **option))) for n, option in enumerate(options)]
    for video in [*videos, ArraySource(make_moving_frames(3))]:
        assert_close(
            read_test_clips(video, AUTO, BGR, device), read_test_clips(video, replace(AUTO, backend="cpu"), BGR)
        )
    assert count_branches(runs) == (0, 5)


@pytest.mark.parametrize(("version", "expected"), [("2.4.0", 9), ("2.5.0", 0), ("2.10.0dev", 0)])
def test_only_dali_before_2_5_needs_padding_frames(version, expected, monkeypatch):
    monkeypatch.setattr(pipeline.import_dali(), "__version__", version)
    assert (pipeline.count_padding_frames(GPU), pipeline.count_padding_frames(CPU)) == (expected, 0)


def test_padding_frames_do_not_change_the_clips(samples, runs, monkeypatch):
    expected = load_epoch(samples[:2], CONFIG, CPU)[0].clips
    monkeypatch.setattr(nvdec, "count_padding_frames", lambda device: 9)
    assert torch.equal(load_epoch(samples[:2], CONFIG, CPU)[0].clips, expected) and count_branches(runs) == (4, 0)


def test_numeric_nvdec_share_is_seeded(samples, runs, device):
    for _ in range(2):
        assert_matches_the_cpu(samples[1:2] * 12, replace(AUTO, nvdec_share=0.5), device, batch_size=12)
    assert runs[0] == runs[1] and min(count_branches(runs)) > 0


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("min_side", "nvdec_share", "is_used"), [(128, "auto", True), (129, "auto", False), (128, 0, False)]
)
def test_nvdec_gets_only_large_frames_by_default(samples, runs, training, min_side, nvdec_share, is_used, monkeypatch):
    monkeypatch.setattr(reader, "MIN_NVDEC_SIDE", min_side)
    load_epoch(samples[1:2] * 6, replace(AUTO, nvdec_share=nvdec_share), CPU, training=training)
    encoded_count, decoded_count = count_branches(runs)
    assert (encoded_count > 0, decoded_count > 0) == (is_used, training or not is_used)


@pytest.mark.parametrize("nvdec_speed", [0.1, 1, 4])
def test_balancer_converges_to_equal_decoding_times(nvdec_speed):
    balancer, random = DecoderBalancer(worker_count=8, pipeline_count=2), np.random.default_rng(0)
    totals = {True: 0.0, False: 0.0}
    for pixel_count in random.uniform(1, 5, 2000):
        is_nvdec = balancer.assign_clip(pixel_count, is_eligible=random.random() < 0.95)
        totals[is_nvdec] += pixel_count
        if is_nvdec:
            balancer.record_nvdec_run(pixel_count, 2 * pixel_count / nvdec_speed)
        else:
            balancer.record_cpu_clip(pixel_count, 8 * pixel_count)
    assert totals[True] / totals[False] == pytest.approx(nvdec_speed, rel=0.05)


def test_runs_are_limited_in_clips_and_in_decoded_bytes(samples, runs):
    assert_matches_the_cpu(samples[2:3] * 33, CONFIG, CPU, batch_size=33)
    decoder, clip_bytes = nvdec.get_nvdec(CPU), nvdec.count_decoded_bytes(open_video(samples[1]), 6)
    decoder.max_run_bytes = 2 * clip_bytes
    assert_matches_the_cpu(samples[1:2] * 3, CONFIG, CPU)
    decoder.max_clip_bytes = clip_bytes - 1
    assert_matches_the_cpu(samples[1:2], CONFIG, CPU)
    assert runs == [[False] * 32, [False], [True, True], [True], [False]]


def corrupt_clips(monkeypatch, path, action=lambda: None):
    remux_clip = nvdec.remux_clip

    def remux_corrupted(video, *arguments):
        clip = remux_clip(video, *arguments)
        if video.path != path:
            return clip
        action()
        return clip._replace(data=np.zeros(99, np.uint8))

    monkeypatch.setattr(nvdec, "remux_clip", remux_corrupted)


def test_rejection_is_cached_by_codec_and_size(samples, tmp_path, runs, device, monkeypatch, capsys):
    corrupt_clips(monkeypatch, samples[0].path)
    assert_matches_the_cpu(samples[:1] * 6, CONFIG, device)
    other_size = Sample(write_video(tmp_path / "a.mp4", size=(176, 128), codec="libvpx-vp9"))
    assert_matches_the_cpu([samples[1], other_size], CONFIG, device)
    assert count_branches(runs) == (1, 7)
    assert capsys.readouterr().err.count("The CPU decodes 160x128 vp9 videos") == 1


def test_loader_skips_a_file_that_neither_decoder_reads(samples, tmp_path, monkeypatch):
    unreadable = Sample(write_video(tmp_path / "a.mp4", size=(176, 128), codec="libvpx-vp9"))
    corrupt_clips(monkeypatch, unreadable.path, unreadable.path.unlink)
    monkeypatch.setattr(reader, "MIN_NVDEC_SIDE", 128)
    (batch,) = load_epoch([samples[-1], unreadable, samples[1]], AUTO, CPU, training=False)
    assert (batch.indices, [problem.path for problem in batch.skipped]) == (
        [2],
        [str(samples[-1].path), str(unreadable.path)],
    )
    assert torch.equal(batch.clips, read_test_clips(open_video(samples[1]), AUTO, BGR))


def fail_to_define(*_):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("is_installed", [False, True])
def test_reader_falls_back_to_the_cpu_without_dali(samples, is_installed, monkeypatch, capsys):
    monkeypatch.setattr(policy, "_is_dali_installed", lambda: is_installed)
    monkeypatch.setattr(pipeline, "_idle_pipelines", [])
    monkeypatch.setattr(pipeline, "define_pipeline", fail_to_define)
    for _ in range(2):
        assert_matches_the_cpu(samples, AUTO, CPU)
    assert capsys.readouterr().err.count("DALI cannot be used") == 1
    with pytest.raises(UserError, match=r"data\.backend=dali, but DALI cannot be used"):
        load_epoch(samples, CONFIG, CPU)


@pytest.fixture
def gpu_decoder(monkeypatch):
    """The decoder of a GPU whose driver reports VP9's minimum size as 128×128 and does not decode MPEG-4."""

    def query_limits(device_index, codec, bit_depth):
        if codec == "mpeg4":
            raise driver.DriverError("this GPU does not decode it")
        return driver.DecoderLimits(128, 128, 4096, 4096, 65536)

    monkeypatch.setattr(nvdec, "query_limits", query_limits)
    monkeypatch.setattr(nvdec, "find_library_error", lambda: None)
    decoder = nvdec.Nvdec(CPU)
    decoder.device = GPU
    return decoder


def test_nvdec_accepts_only_supported_and_verified_formats(samples, tmp_path, gpu_decoder, monkeypatch, capsys):
    verified_formats = []

    def find_error(stream_format, device):
        verified_formats.append(stream_format.name)
        return "its frames differ" if stream_format.codec == "h264" else None

    monkeypatch.setattr(nvdec, "find_decoder_error", find_error)
    small = Sample(write_video(tmp_path / "a.mp4", size=(64, 64), codec="libvpx-vp9"))
    clips = [gpu_decoder.encode_clip(open_video(sample), np.arange(2)) for sample in [small, *samples[1:5]] * 2]
    assert [clip is not None for clip in clips] == [False, True, False, False, False] * 2
    assert verified_formats == ["vp9", "h264"] and capsys.readouterr().err.count("NVDEC is not usable") == 2
    formats = json.loads(json.dumps(gpu_decoder.describe_limits()))["formats"]
    assert (formats["h264"], formats["vp9"]["min_width"]) == ("its frames differ", 128)


def test_nvdec_accepts_nothing_without_its_library(samples, gpu_decoder, monkeypatch, capsys):
    monkeypatch.setattr(nvdec, "find_library_error", lambda: "libnvcuvid.so.1: no such file")
    assert not any(gpu_decoder.encode_clip(open_video(sample), np.arange(2)) for sample in samples[:4])
    assert capsys.readouterr().err.count("libnvcuvid.so.1") == 1


def test_scoring_rule_serializes_to_json(device):
    rule = json.loads(json.dumps(describe_scoring_rule(AUTO, device)))
    assert rule["pipeline"] == ("cpu" if device == CPU else "dali")
    assert describe_scoring_rule(replace(AUTO, backend="cpu"), device) == {"pipeline": "cpu"}
    if device == GPU:
        assert rule["nvdec"]["formats"]["h264"]["max_width"] >= 4096


def test_decoder_passes_verification(device):
    errors = agreement.find_decoder_errors(device)
    assert errors and not {name: error for name, error in errors.items() if error and "unaligned" not in name}


def test_verification_detects_an_off_by_one_frame(monkeypatch):
    remux_clip = agreement.remux_clip
    monkeypatch.setattr(agreement, "remux_clip", lambda video, indices, _: remux_clip(video, indices - (indices == 21)))
    assert "differ from the CPU's" in agreement.find_decoder_error(agreement.StreamFormat("vp9"), CPU)


@pytest.mark.parametrize("stream_format", agreement.FORMATS, ids=lambda stream_format: stream_format.name)
def test_generated_clips_have_their_formats(tmp_path, stream_format, gpu_decoder, monkeypatch):
    verified_formats = []
    monkeypatch.setattr(nvdec, "query_limits", lambda *_: driver.DecoderLimits(144, 144, 4096, 4096, 65536))
    monkeypatch.setattr(
        nvdec, "find_decoder_error", lambda checked_format, device: verified_formats.append(checked_format)
    )
    assert gpu_decoder.encode_clip(
        agreement.generate_video(tmp_path, stream_format), np.unique(agreement._PLAN.indices)
    )
    assert verified_formats == [stream_format]


@pytest.mark.parametrize("view_count", [1, 10])
def test_gpu_pipeline_can_be_defined(view_count):
    settings = PipelineSettings(GPU, (224, 224), view_count, BGR, torch.float16, has_decoder=True)
    assert define_pipeline(pipeline.import_dali(), settings).device_id == 0


def test_pipeline_that_fails_verification_is_not_used(samples, runs, monkeypatch, capsys):
    create_inputs = agreement.create_decoded_inputs
    monkeypatch.setattr(reader, "_verified", set())
    monkeypatch.setattr(
        agreement, "create_decoded_inputs", lambda *args: create_inputs(*args)._replace(mirror_flags=[0])
    )
    assert_matches_the_cpu(samples, AUTO, CPU)
    assert not runs and capsys.readouterr().err.count("differ from the CPU's") == 1


def test_prefetching_across_epochs_does_not_change_batches(samples, device):
    def create_loader():
        return ClipLoader(samples[2:5] * 3, AUTO, BGR, training=True, batch_size=2, device=device)

    loader, was_prefetched = create_loader(), []
    for epoch, start in [(0, 0), (1, 0), (2, 0), (3, 2), (4, 0), (9, 0), (10, 0)]:
        was_prefetched.append(bool(loader._prefetched))
        for actual, expected in zip(
            loader.iterate_epoch(epoch, start), create_loader().iterate_epoch(epoch, start), strict=True
        ):
            assert actual.indices == expected.indices and torch.equal(actual.clips, expected.clips)
    assert was_prefetched == [False, False, True, True, True, True, False]


def test_loaders_of_one_shape_share_pipelines_across_epochs(samples, monkeypatch):
    load_epoch(samples[2:3], CONFIG, CPU)
    monkeypatch.setattr(pipeline, "define_pipeline", fail_to_define)
    assert_matches_the_cpu(samples[2:5], replace(AUTO, test_segments=3), CPU, training=False)
    assert pipeline.get_device_error(CPU) is None


def test_no_pipeline_runs_during_a_capture(samples, runs):
    thread = threading.Thread(target=load_epoch, args=(samples[2:3], CONFIG, CPU))
    with pause_loaders():
        thread.start()
        thread.join(0.5)
        assert not runs
    thread.join(60)
    assert runs


def test_decoded_frames_are_freed_without_the_garbage_collector(samples, monkeypatch):
    planes, create_inputs = [], reader.create_decoded_inputs

    def record_plane(frames, *arguments):
        planes.append(weakref.ref(frames.planes[0]))
        return create_inputs(frames, *arguments)

    monkeypatch.setattr(reader, "create_decoded_inputs", record_plane)
    gc.disable()
    try:
        load_epoch(samples[2:3] * 30, AUTO, CPU, training=False)
        assert len(planes) == 30 and sum(plane() is not None for plane in planes) <= 6
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_does_not_deadlock_with_a_live_pipeline(samples):
    load_epoch(samples[:2], CONFIG, CPU)
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and len(load_epoch(samples[:2], CONFIG, CPU)) == 1
