from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastvar.config.data import DataConfig
from fastvar.data.samplers import make_plan, sample_clip_indices
from fastvar.structures.crop_box import CropBox
from fastvar.utils.errors import UserError


def compute_pixel_box(view, size=(340, 256)):
    return tuple(
        round(fraction * side)
        for fraction, side in zip((view.left, view.top, view.right, view.bottom), size * 2, strict=True)
    )


@pytest.mark.parametrize(
    ("count", "settings", "expected"),
    [
        (100, {"segments": 4}, [12, 37, 62, 87]),
        (3, {"segments": 8}, [0, 0, 0, 1, 1, 2, 2, 2]),
        (99, {"segments": 3, "modality": "flow"}, [*range(15, 20), *range(47, 52), *range(79, 84)]),
        (2, {"segments": 1, "modality": "flow"}, [0, 1, 1, 1, 1]),
        (100, {"segments": 17, "sampling": "interval"}, list(range(0, 85, 5))),
        (3, {"segments": 5, "sampling": "interval"}, [0, 1, 2, 2, 2]),
    ],
)
def test_test_plan_selects_the_expected_indices(count, settings, expected):
    assert sample_clip_indices(count, DataConfig(**settings)) == expected


@given(st.integers(1, 400), st.integers(1, 20), st.sampled_from(["segments", "interval"]), st.integers())
def test_training_indices_ascend_within_the_video(count, segments, sampling, seed):
    indices = sample_clip_indices(count, DataConfig(segments=segments, sampling=sampling), Random(seed))
    assert len(indices) == segments
    assert indices == sorted(indices)
    assert 0 <= indices[0] <= indices[-1] < count
    assert count < segments or len(set(indices)) == segments


@pytest.mark.parametrize("count", [5, 16, 31, 47, 95])
def test_training_segments_cover_every_frame(count):
    config = DataConfig(segments=16)
    indices = {index for seed in range(100) for index in sample_clip_indices(count, config, Random(seed))}
    assert indices == set(range(count))


def test_intervals_cover_their_range_and_fit():
    config = DataConfig(segments=17, sampling="interval")
    for count, expected in ((300, set(range(2, 11))), (70, {2, 3, 4})):
        clips = [sample_clip_indices(count, config, Random(seed)) for seed in range(200)]
        assert {b - a for clip in clips for a, b in zip(clip, clip[1:], strict=False)} == expected  # noqa: RUF007


def test_training_crops_are_the_multi_scale_corner_crops():
    views = [make_plan(50, 4 / 3, DataConfig(), Random(seed)).views[0] for seed in range(2000)]
    boxes = {compute_pixel_box(view.flip_horizontally() if view.is_flipped else view) for view in views}
    shapes = {(right - left, bottom - top) for left, top, right, bottom in boxes}
    assert len(shapes) == 10
    assert {width for width, _ in shapes} == {256, 224, 192, 168}
    assert sum(right - left == bottom - top == 224 for left, top, right, bottom in boxes) == 13
    assert 900 < sum(view.is_flipped for view in views) < 1100


def test_ten_views_are_five_crops_and_their_flips():
    views = make_plan(50, 1, DataConfig(test_views=10)).views
    assert [compute_pixel_box(view)[:2] for view in views[::2]] == [(0, 0), (116, 0), (0, 32), (116, 32), (58, 16)]
    assert views[1::2] == [view.flip_horizontally() for view in views[::2]]
    assert make_plan(50, 1, DataConfig()).views == [views[8]]


def test_empty_scales_select_the_full_frame():
    config = DataConfig(scales=(), flip=False)
    assert make_plan(9, 2, config).views == make_plan(9, 2, config, Random(0)).views == [CropBox()]


def test_keep_aspect_preserves_the_aspect_ratio():
    assert DataConfig().compute_resized_size(16 / 9) == (340, 256)
    assert [DataConfig(keep_aspect=True).compute_resized_size(aspect_ratio) for aspect_ratio in (16 / 9, 9 / 16)] == [
        (455, 256),
        (256, 455),
    ]


@pytest.mark.parametrize("setting", [{"crop": 300}, {"segments": 0}, {"holdout": 1.0}, {"scales": (1.5,)}], ids=str)
def test_invalid_settings_raise_an_error_with_their_key(setting):
    with pytest.raises(UserError, match=f"data.{next(iter(setting))} must be"):
        DataConfig(**setting)
