"""Clips of 16 frames, decoded and augmented to 224²."""

from functools import partial

import av
import numpy as np
import pytest
import torch

from benchmarks import loaders
from benchmarks.timing import DEVICE, ON_GPU
from benchmarks.videos import select_evenly, write_panning_video
from fastvar.structures.samples import Sample
from fastvar.utils.thread_pool import get_cpu_count
from fastvar.video.factory import open_video


def compare_video_loaders(compare, name, paths, large=False, vanilla=True):
    loader, plans = loaders.create_fastvar_loader(paths, workers=1), loaders.create_plans(paths)
    epoch = partial(loaders.create_checked_epoch, sources=paths, plans=plans, loader=loader)
    compare(
        f"loader, {name}, one core",
        fastvar=partial(loaders.run_epoch, loader),
        vanilla=epoch(loaders.load_with_pyav) if vanilla else None,
        tuned={name: epoch(baseline) for name, baseline in loaders.list_video_baselines(paths[0], large).items()},
        items=(len(paths), "clips"),
        per_core=True,
        rounds=3,
    )


@pytest.mark.parametrize("count", [24, pytest.param(240, marks=pytest.mark.slow)])
def test_small_videos(compare, small_videos, one_thread, count):
    name, paths = small_videos
    compare_video_loaders(compare, f"{count} {name} clips", select_evenly(paths, count))


@pytest.mark.parametrize("size", [(1280, 720), pytest.param((1920, 1080), marks=pytest.mark.slow)], ids=str)
def test_high_definition(compare, tmp_path, one_thread, size):
    path = write_panning_video(tmp_path / "video.mp4", size, 150)
    compare_video_loaders(compare, f"generated H.264 {size[1]}p", [path], large=True)


@pytest.mark.filterwarnings("ignore:The image decoding and encoding capabilities")
@pytest.mark.parametrize("source", ["videos", "the same JPEG frames"])
def test_against_extracted_frames(compare, small_videos, tmp_path, one_thread, source):
    name, paths = small_videos[0], select_evenly(small_videos[1], 8)
    directories = [loaders.write_jpegs(path, tmp_path / str(index)) for index, path in enumerate(paths)]
    loader = loaders.create_fastvar_loader(paths if source == "videos" else directories, workers=1)
    compare(
        f"loader, {name} from {source}, one core",
        fastvar=partial(loaders.run_epoch, loader),
        tuned={
            "JPEG frames": loaders.create_checked_epoch(
                loaders.load_with_jpeg, directories, loaders.create_plans(paths), loader
            )
        },
        items=(len(paths), "clips"),
        per_core=True,
        rounds=3,
    )


def test_all_cores(compare, small_videos):
    name, paths = small_videos[0], select_evenly(small_videos[1], 32 * get_cpu_count())
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    loader = loaders.create_fastvar_loader(paths, DEVICE, dtype, batch_size=16)
    baseline_name, batches = loaders.create_data_loader(paths, loader, 16, dtype, get_cpu_count())

    def run_baseline_epoch():
        for _ in batches:
            pass

    compare(
        f"loader, {name}, {get_cpu_count()} cores",
        fastvar=partial(loaders.run_epoch, loader),
        tuned={f"DataLoader, {baseline_name}": run_baseline_epoch},
        items=(len(paths), "clips"),
        rounds=3,
    )


def write_looped_video(source, path, repetition_count):
    with av.open(str(path), "w") as target:
        for repetition in range(repetition_count):
            with av.open(str(source)) as container:
                stream = target.streams[0] if repetition else target.add_stream_from_template(container.streams[0])
                shift = repetition * container.streams[0].duration
                for packet in filter(lambda packet: packet.size, container.demux()):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    target.mux(packet)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("minutes", [2, 60])
def test_long_video(compare, tmp_path, one_thread, minutes):
    short_path = write_panning_video(tmp_path / "piece.mp4", (160, 128), 60)
    path = write_looped_video(short_path, tmp_path / "long.mp4", 30 * minutes)
    video = open_video(Sample(path))
    assert len(video) == 1800 * minutes
    assert np.array_equal(video.read_frames([len(video) - 7]), open_video(Sample(short_path)).read_frames([53]))
    compare_video_loaders(compare, f"a {minutes}-minute video", [path] * 4, vanilla=False)  # that would decode it all
