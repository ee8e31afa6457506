import resource
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fastvar.config.data import DataConfig
from fastvar.data import cpu_reader, reader
from fastvar.data.loader import ClipLoader, read_test_clips
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from fastvar.utils import thread_pool
from fastvar.utils.errors import UserError
from fastvar.video.factory import open_video
from fastvar.video.source import ArraySource
from tests.videos import make_moving_frames, write_video

CONFIG = DataConfig(segments=4, resize=(40, 32), crop=24, workers=2)
IDENTITY_NORMALIZATION = Normalization((0.0,), (1.0,))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    return [Sample(write_video(directory / f"{n}.avi", 1 + 3 * n, seed=n), label=n % 3) for n in range(11)]


def make_loader(samples, config=CONFIG, normalization=IDENTITY_NORMALIZATION, **settings):
    return ClipLoader(samples, config, normalization, **{"training": True, "batch_size": 4, "device": "cpu"} | settings)


def count_open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def index_clips(batches):
    return {index: clip for batch in batches for index, clip in zip(batch.indices, batch.clips, strict=True)}


def assert_equal_clips(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[index], expected[index]) for index in expected)


def test_loader_yields_each_video_once_per_epoch(samples):
    loader, orders = make_loader(samples, dtype=torch.bfloat16), []
    for epoch in range(2):
        batches = list(loader.iterate_epoch(epoch))
        assert [len(batch.labels) for batch in batches] == [4, 4, 3] and len(loader) == 3
        orders.append([index for batch in batches for index in batch.indices])
        assert sorted(orders[-1]) == list(range(11))
        assert torch.cat([batch.labels for batch in batches]).tolist() == [index % 3 for index in orders[-1]]
    assert orders[0] != orders[1]
    clips = batches[0].clips
    assert (clips.shape, clips.dtype) == ((4, 4, 3, 24, 24), torch.bfloat16)
    assert clips.flatten(0, 1).is_contiguous(memory_format=torch.channels_last)


def test_clips_depend_only_on_seed_epoch_and_sample(samples):
    expected = list(make_loader(samples).iterate_epoch(3))
    assert_equal_clips(
        index_clips(make_loader(samples, replace(CONFIG, workers=1), batch_size=7).iterate_epoch(3)),
        index_clips(expected),
    )
    assert_equal_clips(index_clips(make_loader(samples).iterate_epoch(3, start=1)), index_clips(expected[1:]))
    for other in (make_loader(samples).iterate_epoch(4), make_loader(samples, seed=1).iterate_epoch(3)):
        assert not torch.equal(index_clips(other)[10], index_clips(expected)[10])


@pytest.mark.parametrize("world_size", [2, 5])
def test_ranks_shard_each_batch(samples, world_size):
    ranks = [
        list(make_loader(samples, rank=rank, world_size=world_size).iterate_epoch(0)) for rank in range(world_size)
    ]
    for full_batch, *shards in zip(make_loader(samples).iterate_epoch(0), *ranks, strict=True):
        assert [index for shard in shards for index in shard.indices] == full_batch.indices
        assert torch.equal(torch.cat([shard.clips for shard in shards]), full_batch.clips)


@pytest.mark.parametrize("backend", ["auto", "dali"])
def test_evaluation_and_prediction_read_equal_clips(samples, backend):
    config = replace(CONFIG, test_views=10, backend=backend)
    expected = torch.cat([read_test_clips(open_video(sample), config, IDENTITY_NORMALIZATION) for sample in samples])
    for epoch in range(2):
        batches = make_loader(samples, config, training=False).iterate_epoch(epoch)
        assert torch.equal(torch.cat([batch.clips for batch in batches]), expected)


def test_channels_are_reversed_before_normalization():
    frames, config = make_moving_frames(4, (40, 32)), replace(CONFIG, test_views=10)
    clips = read_test_clips(ArraySource(frames), config, Normalization((1.0, 2.0, 3.0), (2.0,), bgr=True))
    expected = (torch.from_numpy(frames)[:, :24, :24].flip(3) - torch.tensor([1.0, 2.0, 3.0])) / 2
    torch.testing.assert_close(clips[0], expected.permute(0, 3, 1, 2))
    torch.testing.assert_close(clips[1], clips[0].flip(3))


def test_flipped_flow_negates_only_x():
    config = replace(CONFIG, modality="flow", segments=2, flow_length=3, resize=(64, 48), crop=32, test_views=10)
    clips = read_test_clips(
        ArraySource(make_moving_frames(8, step=(2, 1))), config, Normalization((127.5,), (255 / 40,))
    )
    assert clips.shape == (10, 2, 6, 32, 32)
    assert (clips[8].flatten(2).median(2).values - torch.tensor([2.0, 1.0] * 3)).abs().max() < 0.3
    torch.testing.assert_close(clips[1::2], clips[::2].flip(4) * torch.tensor([-1.0, 1.0] * 3).view(6, 1, 1))


def test_loader_skips_and_lists_videos_that_become_unreadable(samples, tmp_path):
    unreadable = [Sample(write_video(tmp_path / name)) for name in ("emptied.avi", "deleted.avi")]
    loader = make_loader([*unreadable, samples[5], *unreadable], training=False, batch_size=3)
    assert not any(batch.skipped for batch in loader.iterate_epoch(0))
    unreadable[0].path.write_bytes(b"")
    unreadable[1].path.unlink()
    first, second = loader.iterate_epoch(0)
    assert (first.indices, second.indices, len(second.clips)) == ([2], [], 0)
    assert torch.equal(first.clips, read_test_clips(open_video(samples[5]), CONFIG, IDENTITY_NORMALIZATION))
    assert [problem.path for problem in first.skipped] == [str(sample.path) for sample in unreadable]


def test_read_timeout_names_the_file(samples, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(cpu_reader, "open_video", lambda sample: release.wait())
    monkeypatch.setattr(reader, "READ_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(thread_pool, "CLOSE_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(UserError, match=r"0\.avi: reading timed out"):
        next(make_loader(samples, training=False).iterate_epoch(0))
    release.set()


def test_loader_reads_more_videos_than_the_open_file_limit(samples, tmp_path):
    copies = [Sample(shutil.copy(samples[1].path, tmp_path / f"{index}.avi")) for index in range(100)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count_open_files() + 20, limits[1]))
    try:
        assert len(index_clips(make_loader(copies).iterate_epoch(0))) == 100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_referenced_batch_is_not_overwritten(samples):
    loader = make_loader(samples * 4)
    retained = next(loader.iterate_epoch(0)).clips[1, 2].numpy()
    before = retained.copy()
    for _ in loader.iterate_epoch(1):
        pass
    assert (retained == before).all()
    assert loader.reader.buffers.free_buffers  # while the others were reused


def test_epochs_leak_no_files_threads_or_memory(samples):
    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    loader, usage = make_loader(samples * 40, batch_size=16), []
    for epoch in range(3):
        assert sum(len(batch.labels) for batch in loader.iterate_epoch(epoch)) == 440
        next(loader.iterate_epoch(epoch))  # an abandoned epoch
        usage.append((count_open_files(), threading.active_count(), get_resident_bytes()))
    assert usage[2][0] <= usage[0][0] and usage[2][1] <= usage[0][1]
    assert usage[2][2] - usage[0][2] < 8 << 20


@pytest.mark.gpu
def test_cpu_backend_yields_equal_batches_on_a_gpu(samples):
    config = replace(CONFIG, backend="cpu")
    gpu_clips = index_clips(make_loader(samples, config, device="cuda").iterate_epoch(0))
    assert_equal_clips(
        {index: clip.cpu() for index, clip in gpu_clips.items()}, index_clips(make_loader(samples).iterate_epoch(0))
    )
