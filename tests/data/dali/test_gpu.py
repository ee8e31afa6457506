"""Clips from NVDEC and the GPU pipeline against the CPU's, on the formats that cameras write and on real files."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fastvar.config.data import DataConfig
from fastvar.data.dali import reader
from fastvar.data.dali.nvdec import get_nvdec
from fastvar.data.dali.pipeline import get_device_error
from fastvar.data.dali.policy import TOLERANCE_LEVELS
from fastvar.data.loader import ClipLoader
from fastvar.devices.capture_lock import pause_loaders
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from tests.videos import make_moving_frames, write_video

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
CONFIG = DataConfig(segments=8)
IDENTITY_NORMALIZATION = Normalization((0.0,), (1.0,))


@pytest.fixture
def encoded_paths(monkeypatch):
    """The path of every clip that was routed to NVDEC. No stream may have been rejected by the end of the test."""
    paths, create_request = [], reader.DaliClipReader.create_request

    def record_request(self, clip):
        request = create_request(self, clip)
        paths.extend([clip.source.path] * request.inputs.is_encoded)
        return request

    monkeypatch.setattr(reader.DaliClipReader, "create_request", record_request)
    yield paths
    assert get_device_error(GPU) is None and not get_nvdec(GPU).describe_limits()["rejected"]


def write_large_video(path, size, **options):
    frames = make_moving_frames(20, (size[0] // 8, size[1] // 8)).repeat(8, axis=1).repeat(8, axis=2)
    return Sample(write_video(path, frames, g=8, **options))


def assert_matches_the_cpu(samples, config, training, tolerance=TOLERANCE_LEVELS):
    options = {"training": training, "batch_size": 8}
    actual_batches = ClipLoader(samples, config, IDENTITY_NORMALIZATION, device=GPU, **options).iterate_epoch(0)
    expected_batches = ClipLoader(
        samples, replace(config, backend="cpu"), IDENTITY_NORMALIZATION, device="cpu", **options
    ).iterate_epoch(0)
    differences = {}
    for actual, expected in zip(actual_batches, expected_batches, strict=True):
        assert actual.indices == expected.indices
        frame_differences = (actual.clips - expected.clips.to(GPU)).abs().mean((2, 3, 4))
        for index, frames in zip(actual.indices, frame_differences.chunk(max(1, len(actual.indices))), strict=False):
            differences[samples[index].path.name] = round(frames.max().item(), 2)
    assert differences and not {name: value for name, value in differences.items() if not value <= tolerance}


@pytest.mark.parametrize("size", [(640, 360), (1920, 1080)], ids=str)
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_nvdec_scores_camera_formats_like_the_cpu(tmp_path, encoded_paths, codec, size):
    variants = [{"colorspace": "bt709"}, {"prepare": lambda stream: stream.set_display_rotation(90)}]
    samples = [
        write_large_video(tmp_path / f"{index}.mp4", size, codec=codec, **options)
        for index, options in enumerate(variants)
    ]
    assert_matches_the_cpu(samples, replace(CONFIG, test_views=10), training=False)
    assert len(encoded_paths) == len(samples)


def test_balanced_training_mixes_decoders_and_sizes(tmp_path, encoded_paths):
    samples = [write_large_video(tmp_path / f"{height}.mp4", (640, height)) for height in (360, 368, 720)] * 8
    assert_matches_the_cpu(samples, CONFIG, training=True)
    assert 0 < len(encoded_paths) < len(samples)


def test_frames_below_the_drivers_limit_are_decoded_on_the_cpu(tmp_path, encoded_paths):
    samples = [Sample(write_video(tmp_path / "a.mp4", size=(64, 64), codec="libvpx-vp9"))]
    assert_matches_the_cpu(samples, replace(CONFIG, backend="dali"), training=True)
    assert not encoded_paths


@pytest.mark.parametrize(
    ("name", "step", "training", "tolerance", "min_encoded_count"),
    [
        ("ucf10", 8, True, TOLERANCE_LEVELS, 10),
        ("formats", 1, False, TOLERANCE_LEVELS, 4),
        # NVDEC then also decodes small test patterns with sharp color edges.
        ("formats", 1, True, 2 * TOLERANCE_LEVELS, 20),
    ],
)
def test_real_files_match_the_cpu(encoded_paths, name, step, training, tolerance, min_encoded_count):
    directory = Path(os.environ.get("FASTVAR_TEST_DATA", "")) / name
    if not directory.is_dir():
        pytest.skip(f"FASTVAR_TEST_DATA has no {name}/")
    paths = sorted(path for path in directory.rglob("*") if path.suffix in (".avi", ".mkv", ".mov", ".mp4", ".webm"))
    samples = [Sample(path) for path in paths[::step]]
    assert_matches_the_cpu(samples, replace(CONFIG, backend="dali"), training, tolerance)
    assert len(encoded_paths) >= min_encoded_count


def test_captures_succeed_and_scoring_repeats_while_nvdec_runs(tmp_path, encoded_paths):
    samples = [write_large_video(tmp_path / "a.mp4", (640, 360))] * 96
    loader = ClipLoader(
        samples, CONFIG, IDENTITY_NORMALIZATION, training=False, batch_size=4, device=GPU, dtype=torch.bfloat16
    )
    counter, digests = torch.zeros(1, device=GPU), []
    for batch in loader.iterate_epoch(0):
        graph = torch.cuda.CUDAGraph()
        with pause_loaders(), torch.cuda.graph(graph):
            counter += 1
        graph.replay()
        digests += batch.clips.double().sum((1, 2, 3, 4)).tolist()
    assert counter.item() == len(loader) and len(np.unique(digests)) == 1 and len(encoded_paths) == len(samples)


def test_concurrent_pipelines_do_not_corrupt_each_others_frames(tmp_path, encoded_paths):
    samples = [write_large_video(tmp_path / f"{height}.mp4", (640, height)) for height in (360, 368)] * 128
    loader = ClipLoader(samples, CONFIG, IDENTITY_NORMALIZATION, training=False, batch_size=2, device=GPU)
    matrix, expected = torch.ones(4096, 4096, device=GPU), None
    for batch in loader.iterate_epoch(0):
        matrix @ matrix  # competes with the decoder's copies
        expected = batch.clips if expected is None else expected
        assert torch.equal(batch.clips, expected)
    assert len(encoded_paths) == len(samples)
