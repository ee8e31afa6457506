from dataclasses import astuple, replace
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastvar.config.data import DataConfig
from fastvar.data.loader import read_test_clips
from fastvar.data.samplers import make_plan
from fastvar.ops.flow.flow_records import build_records, get_speed_map_bytes, get_speed_map_size
from fastvar.ops.flow.flow_render import RenderSettings, compute_motion_crops
from fastvar.structures.normalization import Normalization
from fastvar.video.source import ArraySource
from tests.flows import expand_to_rgb, make_translating_frames

CONFIG = DataConfig(
    modality="flow", focus=True, keep_aspect=True, resize=(64, 64), crop=48, flow_length=2, flow_bound=4, segments=1
)
PIXEL_NORMALIZATION = Normalization((127.5,), (127.5 / 4,))


def make_actor_frames(left, top, pan=0):
    """A 20×20 patch whose texture moves 2 pixels right a frame, in a 160×64 scene."""
    frames = make_translating_frames(3, 64, 160, (0, pan), seed=1).clone()
    frames[:, top : top + 20, left : left + 20] = make_translating_frames(3, 20, 20, (2, 0))
    return expand_to_rgb(frames)


@pytest.mark.parametrize(("left", "top", "pan"), [(4, 30, 0), (130, 8, 0), (20, 20, 1)])
def test_motion_crop_follows_a_small_actor_and_preserves_its_speed(left, top, pan):
    video = ArraySource(make_actor_frames(left, top, pan))
    across = read_test_clips(video, CONFIG, PIXEL_NORMALIZATION)[0, 0, 0]
    assert (across > 1).float().mean() > 0.3 and across[across > 1].median() == pytest.approx(2, abs=0.2)
    assert read_test_clips(video, replace(CONFIG, focus=False), PIXEL_NORMALIZATION)[0, 0, 0].max() < 1


def compute_crop(view, fields):
    """Return the motion crop of `fields`, uint8 [L, 2, H, W], as left, top, right and bottom in pixels."""
    size = fields.shape[3], fields.shape[2]
    speed_maps = build_records(fields, True)[:, get_speed_map_bytes(size)].view(torch.float32)
    speeds = speed_maps.mean(0).view(1, *get_speed_map_size(size)[::-1])
    boxes = torch.tensor(astuple(view), dtype=torch.float64).view(1, 2, 2)
    return compute_motion_crops(speeds, boxes, size, RenderSettings((48, 48), 4 / 3, (0, 0), (1, 1))).flatten().tolist()


def test_motion_crop_is_centered_without_motion():
    crop = compute_crop(make_plan(9, 2, CONFIG).views[0], torch.full((2, 2, 64, 128), 128, dtype=torch.uint8))
    assert crop == pytest.approx((32, 0, 96, 64), abs=2)


@given(st.integers(1, 90), st.integers(1, 90), st.integers(0, 999))
def test_motion_crop_stays_in_the_frame_and_preserves_shape_and_flip(width, height, seed):
    random = np.random.default_rng(seed)
    fields = torch.full((2, 2, height, width), 128, dtype=torch.uint8)
    fields[..., random.integers(height) :, : random.integers(width)][..., :9, -9:] = int(random.integers(256))
    (view,) = make_plan(9, width / height, CONFIG, Random(seed)).views
    left, top, right, bottom = compute_crop(view, fields)
    assert min(left, right, top) >= 0 and max(left, right) <= width and bottom <= height
    assert (right - left) / (bottom - top) == pytest.approx((view.right - view.left) / (view.bottom - view.top))
