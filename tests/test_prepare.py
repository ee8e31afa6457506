import pytest

from fastvar.config.data import DataConfig
from fastvar.data.loader import ClipLoader
from fastvar.datasets.factory import open_dataset
from fastvar.devices.distributed import ProcessGroup
from fastvar.recipes.config import load_config
from fastvar.structures.normalization import Normalization
from fastvar.training.cache_warmup import warm_cache
from fastvar.video.file_source import VideoFileSource
from tests.videos import write_class_directories

SMALL_OVERRIDES = ["data.resize=[32,32]", "data.crop=32", "data.segments=2", "data.flow_length=2"]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path / "cache"))
    return write_class_directories(tmp_path / "data", videos=3, frames=9)


def read_without_sources(samples, config, training, monkeypatch):
    monkeypatch.setattr(VideoFileSource, "_iter_rgb_frames", None)
    monkeypatch.setattr(VideoFileSource, "decode_frames", None)
    loader = ClipLoader(samples, config, Normalization((0.0,), (1.0,)), training=training, batch_size=4, device="cpu")
    assert sum(len(batch.indices) for epoch in range(3) for batch in loader.iterate_epoch(epoch)) == 3 * len(samples)


def test_prepared_streams_load_without_decoding_sources(data, run_command, monkeypatch):
    (link := data.with_name("link")).symlink_to(data)
    status, out, err = run_command("prepare", link, "--config", "htsnet", "--device", "cpu", "seed=5", *SMALL_OVERRIDES)
    assert status == 0
    assert "Training copies: 2 of 2" in out and "Optical flow: 6 of 6" in out
    assert "data.prepared=true" in err
    dataset, streams = open_dataset(data), load_config("htsnet", [*SMALL_OVERRIDES, "data.prepared=true"]).streams
    for stream in streams.values():
        read_without_sources(dataset.train, stream.data, True, monkeypatch)
    read_without_sources(dataset.val + dataset.test, streams["flow"].data, False, monkeypatch)


def test_ranks_prepare_disjoint_shards(data, monkeypatch):
    dataset = open_dataset(data, DataConfig(holdout=0))
    config = load_config("mcn", [*SMALL_OVERRIDES, "data.prepared=true"]).streams["rgb"].data
    monkeypatch.setattr(ProcessGroup, "all_gather_objects", lambda self, value: [value])
    assert [warm_cache(dataset, config, "cpu", ProcessGroup(rank, 3)).ready_count for rank in range(3)] == [2, 1, 1]
    read_without_sources(dataset.train, config, True, monkeypatch)


@pytest.mark.parametrize("config", ["mcn", "flow"])
def test_prepare_fails_on_a_full_cache(data, run_command, monkeypatch, config):
    monkeypatch.setenv("FASTVAR_CACHE_GB", "0")
    status, out, _ = run_command("prepare", data, "--config", config, "--device", "cpu", *SMALL_OVERRIDES)
    assert status == 1
    assert ": 0 of" in out


def test_prepare_makes_no_copies_for_a_linear_probe(data, run_command):
    status, out, err = run_command("prepare", data, "--device", "cpu", *SMALL_OVERRIDES)
    assert status == 0 and "Optical flow: 6 of 6" in out and "copies" not in (out + err).replace(str(data), "")
