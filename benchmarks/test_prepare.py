"""Clips of 16 frames from the copies that `fastvar prepare` makes, against the originals and JPEG frames."""

from functools import partial

import pytest
import torch

from benchmarks import loaders
from benchmarks.videos import write_panning_video
from fastvar.config.data import DataConfig
from fastvar.data.transcode_cache import open_transcoded_video
from fastvar.structures.samples import Sample
from fastvar.utils.disk_cache import DiskCache

SIZES = {"720p": (1280, 720), "1080p": (1920, 1080)}


@pytest.fixture(scope="module", params=["UCF101", *(pytest.param(name, marks=pytest.mark.slow) for name in SIZES)])
def prepared(request, tmp_path_factory):
    """A name and its videos, whose copies are alone in the cache."""
    directory, threads = tmp_path_factory.mktemp("prepared"), torch.get_num_threads()
    if request.param in SIZES:
        name = f"generated H.264 {request.param}"
        paths = [write_panning_video(directory / "video.mp4", SIZES[request.param], 150)]
    else:
        name, paths = request.param, sorted(request.getfixturevalue("real_data").glob("ucf*/videos/*/*.avi"))
        paths = paths[:: max(1, len(paths) // 12)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTVAR_CACHE", str(directory))
        torch.set_num_threads(1)
        assert all(open_transcoded_video(Sample(path), DataConfig()).fill_cache() for path in paths)
        yield name, paths
    torch.set_num_threads(threads)


def compare_prepared_loader(compare, title, paths, sources, baselines):
    loader, plans = loaders.create_fastvar_loader(paths, workers=1, prepared=True), loaders.create_plans(paths)
    compare(
        title,
        fastvar=partial(loaders.run_epoch, loader),
        tuned={
            name: loaders.create_checked_epoch(baseline, sources, plans, loader) for name, baseline in baselines.items()
        },
        items=(len(paths), "clips"),
        per_core=True,
        rounds=3,
    )


def test_prepared_copies_against_source_videos(compare, prepared):
    name, paths = prepared
    baselines = {"PyAV": loaders.load_with_pyav} | loaders.list_video_baselines(paths[0], large=name != "UCF101")
    compare_prepared_loader(compare, f"prepared {name}, one core", paths, paths, baselines)


@pytest.mark.filterwarnings("ignore:The image decoding and encoding capabilities")
def test_prepared_copies_against_jpeg_frames(compare, prepared, tmp_path):
    name, paths = prepared
    directories = [loaders.write_jpegs(path, tmp_path / str(index)) for index, path in enumerate(paths)]
    disk_fraction = DiskCache("frames").path.stat().st_size / sum(
        image.stat().st_size for image in tmp_path.glob("*/*.jpg")
    )
    assert disk_fraction < 1
    compare_prepared_loader(
        compare,
        f"prepared {name}, in {disk_fraction:.0%} of JPEG's disk",
        paths,
        directories,
        {"JPEG frames": loaders.load_with_jpeg},
    )
