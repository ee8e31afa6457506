import gc
import threading
from dataclasses import replace

import pytest
import torch

from fastvar.config.data import DataConfig
from fastvar.data.flow import reader
from fastvar.data.loader import ClipLoader, read_test_clips
from fastvar.data.worker_pools import WorkerPools
from fastvar.devices.capture_lock import pause_loaders
from fastvar.ops.dispatch import Operation
from fastvar.optical_flow import memory, store
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Dataset, Sample
from fastvar.training.cache_warmup import warm_cache
from fastvar.utils import thread_pool
from fastvar.utils.disk_cache import DiskCache
from fastvar.utils.errors import UserError
from fastvar.video.factory import open_video
from tests.optical_flow.helpers import count_solved_pairs, devices, write_flow
from tests.videos import write_video

CONFIG = DataConfig(
    modality="flow", flow_lossless=True, focus=True, keep_aspect=True, resize=(32, 32), crop=24, segments=2,
    flow_length=3, tempo_jitter=0.5, speed_jitter=0.3, workers=2,
)  # fmt: skip
NORMALIZATION = Normalization((127.5,), (10.0,))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Videos of several lengths and shapes."""
    directory, sizes = tmp_path_factory.mktemp("videos"), [(64, 48), (32, 56), (80, 32)]
    paths = [write_video(directory / f"{n}.avi", 2 + 2 * n, size=sizes[n % 3], seed=n) for n in range(7)]
    return [Sample(path, label=index % 3) for index, path in enumerate(paths)]


@pytest.fixture(autouse=True)
def empty_stores(monkeypatch):
    monkeypatch.setattr(store, "_stores", {})


def make_loader(samples, config=CONFIG, **options):
    options = {"training": True, "batch_size": 3, "device": "cpu"} | options
    return ClipLoader(samples, config, NORMALIZATION, **options)


def make_resident(samples, device="cpu"):
    warm_cache(Dataset([], samples, [], []), CONFIG, torch.device(device), retain=True)


def index_clips(batches):
    return {index: clip.cpu() for batch in batches for index, clip in zip(batch.indices, batch.clips, strict=True)}


def assert_equal_clips(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def forbid_loading(monkeypatch):
    monkeypatch.setattr(WorkerPools, "submit_batch_job", None)


@devices
def test_loader_yields_each_sample_once_per_epoch(samples, device):
    loader = make_loader(samples * 2, batch_size=6, dtype=torch.bfloat16, device=device)
    for epoch in range(3):
        batches = list(loader.iterate_epoch(epoch))
        assert [len(batch.labels) for batch in batches] == [6, 6, 2] and len(loader) == 3
        order = [index for batch in batches for index in batch.indices]
        assert sorted(order) == list(range(14))
        assert torch.cat([batch.labels for batch in batches]).tolist() == [index % 7 % 3 for index in order]
    clips = batches[0].clips
    assert (clips.shape, clips.dtype, clips.device.type) == ((6, 2, 6, 24, 24), torch.bfloat16, device)
    assert clips.flatten(0, 1).is_contiguous(memory_format=torch.channels_last)


def test_clips_depend_only_on_seed_epoch_and_sample(samples):
    expected = list(make_loader(samples).iterate_epoch(3))
    assert_equal_clips(index_clips(make_loader(samples, batch_size=5).iterate_epoch(3)), index_clips(expected))
    assert_equal_clips(index_clips(make_loader(samples).iterate_epoch(3, start=1)), index_clips(expected[1:]))
    for other in (make_loader(samples).iterate_epoch(4), make_loader(samples, seed=1).iterate_epoch(3)):
        assert not torch.equal(index_clips(other)[6], index_clips(expected)[6])


@pytest.mark.parametrize("world_size", [2, 5])
def test_ranks_shard_each_batch(samples, world_size):
    make_resident(samples)
    loaders = [make_loader(samples, rank=rank, world_size=world_size) for rank in range(world_size)]
    for epoch in range(2):
        for full_batch, *shards in zip(
            make_loader(samples).iterate_epoch(epoch), *(x.iterate_epoch(epoch) for x in loaders), strict=True
        ):
            assert [index for shard in shards for index in shard.indices] == full_batch.indices
            assert_equal_clips(torch.cat([shard.clips for shard in shards]), full_batch.clips)
            assert_equal_clips(torch.cat([shard.labels for shard in shards]), full_batch.labels)


@devices
@pytest.mark.parametrize("is_lossless", [False, True])
def test_evaluation_and_prediction_give_the_same_clips(samples, device, is_lossless, monkeypatch):
    config = replace(CONFIG, test_views=10, flow_lossless=is_lossless)
    expected = torch.cat([read_test_clips(open_video(sample), config, NORMALIZATION, device) for sample in samples])
    loader = make_loader(samples, config, training=False, device=device)
    for pass_index in range(3):
        if pass_index == 2:
            forbid_loading(monkeypatch)
        assert_equal_clips(torch.cat([batch.clips for batch in loader.iterate_epoch(0)]), expected)


@devices
def test_prepared_flow_needs_no_solver_disk_or_thread(samples, device, monkeypatch):
    expected = index_clips(make_loader(samples, device=device).iterate_epoch(1))
    make_resident(samples, device)
    solved = count_solved_pairs(monkeypatch)
    monkeypatch.setattr(DiskCache, "get_many", None)
    monkeypatch.setattr(reader, "MAX_PLANNED_STACKS", 12)
    loader = make_loader(samples, device=device)
    list(loader.iterate_epoch(0))
    forbid_loading(monkeypatch)
    batches = list(loader.iterate_epoch(1))
    assert len({batch.source.render for batch in batches}) == 1 and not solved
    assert_equal_clips(index_clips(batches), expected)


@devices
@pytest.mark.parametrize("capacity_bytes", [0, 40_000, 1 << 30])
@pytest.mark.parametrize("disk_gigabytes", ["0", "1"])
def test_clips_do_not_depend_on_what_is_cached(samples, device, capacity_bytes, disk_gigabytes, tmp_path, monkeypatch):
    expected = [index_clips(make_loader(samples, device=device).iterate_epoch(epoch)) for epoch in range(3)]
    monkeypatch.setenv("FASTVAR_CACHE_GB", disk_gigabytes)
    monkeypatch.setattr("fastvar.utils.disk_cache.get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(store, "_stores", {})
    monkeypatch.setattr(memory, "get_host_capacity", lambda: capacity_bytes)
    monkeypatch.setattr(memory, "has_gpu_capacity", lambda *_: False)
    loader, record_memory = make_loader(samples, device=device), store.get_flow_store(device)._memory
    assert_equal_clips([index_clips(loader.iterate_epoch(epoch)) for epoch in range(3)], expected)
    assert min(capacity_bytes, 20_000) <= record_memory.host_bytes <= capacity_bytes


def test_records_are_freed_with_their_last_user(samples):
    make_resident(samples)
    record_memory, batch = store.get_flow_store("cpu")._memory, next(make_loader(samples).iterate_epoch(0))
    expected, all_bytes = batch.source.render(batch.source.plans), record_memory.host_bytes
    store.release_prepared_flow()
    gc.collect()
    assert 0 < record_memory.host_bytes < all_bytes
    assert_equal_clips(batch.clips, expected)
    gc.collect()
    assert record_memory.host_bytes == 0


def test_single_evaluation_pass_retains_nothing(samples):
    loader = make_loader(samples, training=False)
    assert len(index_clips(loader.iterate_epoch(0))) == 7 and store.get_flow_store("cpu")._memory.host_bytes == 0


def test_long_recording_is_solved_only_where_it_is_sampled(tmp_path, monkeypatch):
    solved = count_solved_pairs(monkeypatch)
    list(make_loader([Sample(write_video(tmp_path / "long.avi", 200, size=(32, 32)), 0)]).iterate_epoch(0))
    assert 0 < sum(solved) <= 6


@devices
def test_reference_renderer_gives_the_same_clips(samples, device, monkeypatch):
    expected = [index_clips(make_loader(samples, device=device).iterate_epoch(epoch)) for epoch in range(2)]
    accepts = Operation.can_use_kernel
    monkeypatch.setattr(Operation, "can_use_kernel", lambda self, *x: self.name != "flow_render" and accepts(self, *x))
    loader = make_loader(samples, device=device)
    assert isinstance(next(loader.iterate_epoch(0)).source, torch.Tensor)
    torch.testing.assert_close(
        [index_clips(loader.iterate_epoch(epoch)) for epoch in range(2)], expected, atol=2e-3, rtol=0
    )


def test_speed_jitter_scales_the_vectors(tmp_path):
    config = DataConfig(
        modality="flow", segments=1, flow_length=1, resize=(64, 48), crop=32, speed_jitter=1, flip=False
    )
    (batch,) = make_loader([Sample(write_flow(tmp_path / "v", 1), 0)] * 50, config, batch_size=50).iterate_epoch(0)
    gains = batch.clips.mean((1, 3, 4)) / torch.tensor([1.25, -2.75])
    torch.testing.assert_close(gains[:, 0], gains[:, 1])
    assert 0.5 <= gains.min() < 0.6 and 1.7 < gains.max() <= 2


def test_unreadable_videos_are_skipped_and_retried(samples, tmp_path):
    unreadable = [
        Sample(write_video(tmp_path / name, count)) for name, count in (("single.avi", 1), ("deleted.avi", 5))
    ]
    loader = make_loader([*unreadable, samples[5], *unreadable], training=False)
    assert [len(batch.skipped) for batch in loader.iterate_epoch(0)] == [1, 1]
    unreadable[1].path.unlink()
    first, second = loader.iterate_epoch(0)
    assert (first.indices, second.indices, second.clips.shape) == ([2], [], (0, 2, 6, 24, 24))
    assert_equal_clips(first.clips, read_test_clips(open_video(samples[5]), CONFIG, NORMALIZATION))
    assert [problem.path for problem in first.skipped] == [str(sample.path) for sample in unreadable]
    assert "single frame" in first.skipped[0].reason
    write_video(unreadable[1].path, 7)
    assert [batch.indices for batch in loader.iterate_epoch(0)] == [[1, 2], [4]]


def test_read_timeout_names_the_file(samples, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(reader, "open_video", lambda sample: release.wait())
    monkeypatch.setattr("fastvar.data.reader.READ_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(thread_pool, "CLOSE_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(UserError, match=r"0\.avi.*reading timed out"):
        next(make_loader(samples, training=False).iterate_epoch(0))
    release.set()


def test_abandoned_epoch_leaves_no_threads(samples):
    threads_before = set(threading.enumerate())
    next(make_loader(samples * 9).iterate_epoch(0))
    names = {thread.name for thread in set(threading.enumerate()) - threads_before}
    assert not names & {"fastvar-batch", "fastvar-decode"}


@pytest.mark.gpu
def test_captured_render_reads_records_that_were_loaded_later(samples):
    batches = make_loader(samples[:6], replace(CONFIG, flow_bound=7), batch_size=1, device="cuda").iterate_epoch(0)
    first = next(batches).source
    plans, graph = first.plans.clone(), torch.cuda.CUDAGraph()
    first.render(plans)
    with pause_loaders(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = first.render(plans)
    for batch in batches:
        plans.copy_(batch.source.plans)
        graph.replay()
        assert_equal_clips(output, batch.clips)
