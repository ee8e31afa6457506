import numpy as np
import pytest
import torch

from fastvar.config.data import DataConfig
from fastvar.data.loader import ClipLoader
from fastvar.data.transcode_cache import open_transcoded_video
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from fastvar.video import native_decoder
from fastvar.video.file_source import VideoFileSource
from tests.videos import make_moving_frames, write_video

SMALL = {"resize": (85, 64), "crop": 56, "segments": 4}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def path(tmp_path):
    return write_video(tmp_path / "a.mp4", make_moving_frames(15, (160, 120), step=(5, 3)))


def read_clip(sample, epoch=0, training=True, prepared=True, **settings):
    config = DataConfig(prepared=prepared, **SMALL | settings)
    normalization = Normalization((0.0,), (1.0,))
    (batch,) = ClipLoader([sample], config, normalization, training=training, batch_size=1, device="cpu").iterate_epoch(
        epoch
    )
    return batch.clips


@pytest.mark.parametrize("settings", [{}, {"keep_aspect": True}, {"scales": ()}, {"resize": (340, 256)}])
@pytest.mark.parametrize("frames", [None, (3, 12), (14, 15)])
def test_transcoded_clip_matches_the_original(path, frames, settings):
    sample = Sample(path, 0, frames=frames)
    error = read_clip(sample, **settings) - read_clip(sample, prepared=False, **settings)
    # Chroma subsampling changes these saturated frames, so luma is compared. It shows any temporal or spatial shift.
    assert 0 < (error.movedim(2, -1) @ torch.tensor([0.299, 0.587, 0.114])).abs().mean() < 2
    assert error.mean((0, 1, 3, 4)).abs().max() < 1.5


def test_clips_do_not_depend_on_the_cache(path, monkeypatch):
    sample = Sample(path, 0)
    with monkeypatch.context() as patch:
        patch.setenv("FASTVAR_CACHE_GB", "0")
        assert not open_transcoded_video(sample, DataConfig(**SMALL)).fill_cache()
        uncached = [read_clip(sample, epoch) for epoch in range(3)]
    assert torch.equal(read_clip(sample, 0), uncached[0])
    monkeypatch.setattr(VideoFileSource, "_iter_rgb_frames", None)  # from here on, the source cannot be decoded
    assert all(torch.equal(read_clip(sample, epoch), uncached[epoch]) for epoch in range(3))


def test_native_decoder_matches_pyav(path, monkeypatch):
    video = open_transcoded_video(Sample(path), DataConfig(**SMALL))
    indices = [1, 2, 3, 8, 14]
    expected = video.decode_frames(indices).planes
    monkeypatch.setattr(native_decoder, "_load_function_addresses", lambda: None)
    assert all(map(np.array_equal, video.decode_frames(indices).planes, expected))


def test_changed_source_invalidates_the_cache(path):
    sample = Sample(path, 0)
    before = read_clip(sample)
    write_video(path, 15, size=(160, 120), seed=1)
    assert (
        (read_clip(sample) - read_clip(sample, prepared=False)).abs().mean()
        < 5
        < (read_clip(sample) - before).abs().mean()
    )


def test_evaluation_reads_the_original(path):
    assert torch.equal(
        read_clip(Sample(path, 0), training=False), read_clip(Sample(path, 0), training=False, prepared=False)
    )
