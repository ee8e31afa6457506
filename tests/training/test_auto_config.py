from collections import Counter
from pathlib import Path
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastvar.config.data import DataConfig
from fastvar.config.training import TrainConfig
from fastvar.data.samplers import make_plan
from fastvar.recipes.config import load_config
from fastvar.structures.samples import Sample
from fastvar.training.auto_config import compute_sample_budget, list_epoch_samples, resolve_auto_config
from tests.videos import write_video


def make_samples(counts):
    return [Sample(Path(f"{label}-{n}"), label) for label, count in enumerate(counts) for n in range(count)]


@pytest.mark.parametrize(
    ("sizes", "crop"),
    [
        ([(64, 48)], (256, 192)),
        ([(36, 64)], (192, 352)),
        ([(64, 36), (64, 48)], (256, 192)),
        ([(64, 36), (36, 64)], (192, 192)),
        ([(160, 32)], (384, 192)),
    ],
)
def test_auto_crop_matches_the_aspect_ratio(tmp_path, sizes, crop):
    samples = [Sample(write_video(tmp_path / f"{n}.avi", 2, size=size), 0) for n, size in enumerate(sizes)]
    assert resolve_auto_config(load_config("light"), samples, 0).streams["rgb"].data.crop == crop


@given(st.floats(0.3, 3.5), st.sampled_from([96, (128, 96), (96, 192)]), st.integers(0, 99))
def test_crop_is_inside_the_frame_and_preserves_the_aspect_ratio(aspect, crop, seed):
    config = DataConfig(resize=(112, 112), keep_aspect=True, crop=crop, flip=False)
    for random, jitter in ((None, 0.02), (Random(seed), 0.21)):
        (view,) = make_plan(9, aspect, config, random).views
        assert 0 <= view.left < view.right <= 1 and 0 <= view.top < view.bottom <= 1
        shape = aspect * (view.right - view.left) / (view.bottom - view.top)
        assert shape == pytest.approx(config.crop_size[0] / config.crop_size[1], rel=jitter)


@given(st.lists(st.integers(1, 300), min_size=2, max_size=6), st.integers(0, 2000), st.booleans())
def test_epoch_includes_every_video(counts, size, balance):
    samples = make_samples(counts)
    epoch = list_epoch_samples(samples, TrainConfig(epoch_size=size, balance=balance))
    assert set(epoch) == set(samples) and size / 2 <= len(epoch) <= 3 * max(size, len(samples))


def test_small_classes_are_repeated_only_when_asked():
    samples = make_samples([100, 5])
    assert list_epoch_samples(samples, TrainConfig()) == samples
    balanced = list_epoch_samples(samples, TrainConfig(epoch_size=1000, balance=True))
    assert Counter(sample.label for sample in balanced) == {0: 500, 1: 500}


def test_epochs_follow_the_data_and_the_device_unless_given():
    def count_clips(videos, device, *settings):
        samples, config = make_samples([videos // 2] * 2), load_config("default", ["data.crop=64", *settings])
        train = (
            resolve_auto_config(config, samples, compute_sample_budget(torch.device(device), torch.bfloat16, 1))
            .streams["flow"]
            .train
        )
        assert config.streams["flow"].train.epochs == (2 if settings else "auto")
        return train.epochs * len(list_epoch_samples(samples, train))

    assert count_clips(6, "cpu") < count_clips(100, "cpu") < count_clips(9000, "cpu") < count_clips(9000, "cuda")
    assert count_clips(9000, "cuda", "train.epochs=2") == 18_000


def test_long_videos_get_fewer_clips_since_their_flow_costs_more(tmp_path):
    def resolve_epoch_count(seconds):
        video = write_video(tmp_path / f"{seconds}.mp4", seconds + 1, rate=1, size=(16, 16))
        return (
            resolve_auto_config(
                load_config("default"), [Sample(video, 0), Sample(video, 1)] * 80, 112_000, device_type="cuda"
            )
            .streams["flow"]
            .train.epochs
        )

    assert (resolve_epoch_count(4), resolve_epoch_count(300)) == (38, 5)


def test_motion_crop_is_larger_on_a_gpu_and_kept_on_resume():
    config, samples = load_config("default", ["data.crop=64", "train.epochs=1"]), make_samples([2, 2])
    cpu_config, gpu_config = (resolve_auto_config(config, samples, 0, device_type=name) for name in ("cpu", "cuda"))
    resumed_config = resolve_auto_config(config, samples, 0, gpu_config, "cpu")
    sides = [each.streams["motion"].model.motion_crop for each in (config, cpu_config, gpu_config, resumed_config)]
    assert sides == ["auto", 128, 192, 192]


def test_auto_is_written_as_auto_until_it_is_chosen():
    config = load_config("mcn", ["train.epochs=auto"])
    assert config.to_plain()["train"]["epochs"] == "auto"
    with pytest.raises(ValueError, match="has not been resolved"):
        _ = config.streams["rgb"].train.epoch_count
    assert resolve_auto_config(config, make_samples([2, 2]), 0).to_plain()["train"]["epochs"] == 62
