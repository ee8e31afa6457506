import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fastvar.models.encoders.base import Tokens
from fastvar.models.encoders.framing import MotionFraming, crop_clips
from fastvar.models.encoders.pooling import list_block_priors, pool_tokens
from fastvar.structures.normalization import Normalization

UNIT_RANGE = Normalization((0.0,) * 3, (255.0,) * 3)


def create_scene(top, left, height=120, width=240):
    """A static texture, on which a white square of 12 pixels moves 14 pixels to the right."""
    texture = 0.5 * torch.rand(1, 3, height // 8, width // 8, generator=torch.Generator().manual_seed(0))
    clip = F.interpolate(texture, (height, width), mode="bilinear").repeat(8, 1, 1, 1)
    for index, frame in enumerate(clip):
        frame[:, top : top + 12, left + 2 * index : left + 2 * index + 12] = 1
    return clip[None]


@given(st.integers(0, 108), st.integers(0, 214))
def test_crop_enlarges_the_moving_object_and_keeps_its_shape_and_direction(top, left):
    masks = MotionFraming(64, UNIT_RANGE)(create_scene(top, left))[0, :, 0] > 0.9
    heights, widths = masks.any(2).sum(1), masks.any(1).sum(1)
    assert (heights >= 15).all() and (heights - widths).abs().max() <= 2
    assert (masks.any(1).int().argmax(1).diff() > 0).all()


def test_dark_clip_is_framed_as_the_lit_one():
    framing, clip = MotionFraming(64, UNIT_RANGE), create_scene(20, 150)
    torch.testing.assert_close(framing(0.15 * clip + 0.02), framing(clip), atol=2e-3, rtol=0)


def test_flicker_is_not_motion():
    framing, clip = MotionFraming(64, UNIT_RANGE), 0.9 * create_scene(90, 20)
    flicker = 0.05 * (torch.arange(8) % 2).view(8, 1, 1, 1)
    assert (framing(clip + flicker)[0, :, 0] > 0.85).any(2).sum(1).min() >= 15


def test_clips_of_a_batch_are_independent():
    framing, clips = MotionFraming(32, UNIT_RANGE), torch.cat([create_scene(0, 0), 0.2 * create_scene(100, 200)])
    torch.testing.assert_close(framing(clips), torch.cat([framing(clip[None]) for clip in clips]))


@pytest.mark.parametrize("shape", [(1, 3, 40, 40), (4, 3, 3, 9), (2, 3, 64, 32)])
@pytest.mark.parametrize("level", [0.0, 0.5, 1.0])
def test_blank_single_frame_and_tiny_clips_are_finite(shape, level):
    output = MotionFraming(32, UNIT_RANGE)(torch.full((1, *shape), level))
    assert output.shape == (1, shape[0], 3, 32, 32) and output.isfinite().all()


@pytest.mark.parametrize("side", [20, 48, 96])
def test_crop_of_the_whole_frame_matches_interpolate(side):
    clips, zero = torch.rand(1, 2, 3, 48, 48, generator=torch.Generator().manual_seed(0)), torch.zeros(1)
    expected = F.interpolate(clips[0], side, mode="bilinear", antialias=True)
    torch.testing.assert_close(crop_clips(clips, zero, zero, zero + 48, side)[0], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("axis", "negated_block"), [(1, 2), (2, 5), (3, 6)])
def test_reversing_an_axis_negates_only_its_block(axis, negated_block):
    patches = torch.randn(2, 4, 3, 5, 8, generator=torch.Generator().manual_seed(0))
    blocks, reversed_blocks = (pool_tokens([Tokens(each)]).view(2, -1, 8) for each in (patches, patches.flip(axis)))
    assert blocks.shape[1] == len(list_block_priors(1, False)) and blocks[:, negated_block].abs().mean() > 0.01
    blocks[:, negated_block] *= -1
    torch.testing.assert_close(reversed_blocks, blocks, atol=1e-5, rtol=0)
