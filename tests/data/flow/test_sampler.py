from dataclasses import astuple, replace
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastvar.config.data import DataConfig
from fastvar.data.flow.sampler import FlowClipSampler, draw_uniforms
from fastvar.data.samplers import make_plan, sample_clip_indices

JITTERED = DataConfig(modality="flow", segments=1, flow_length=10, tempo_jitter=0.5, speed_jitter=0.25)


def draw_plans(config, field_count, sample_count, seed=0):
    counts, sizes = np.full(sample_count, field_count), np.tile(config.resize, (sample_count, 1))
    return FlowClipSampler(config).sample_training_clips(counts, sizes, seed, 0, np.arange(sample_count))


def test_uniforms_are_independent_and_depend_only_on_their_key():
    uniforms = draw_uniforms(-3, 2, np.arange(20_000), 6)
    assert uniforms.min() >= 0 and uniforms.max() < 1
    assert np.abs(np.histogram(uniforms, 10, (0, 1))[0] / uniforms.size - 0.1).max() < 0.004
    others = [uniforms[::-1], np.roll(uniforms, 1, 0), draw_uniforms(-3, 3, np.arange(20_000), 6)]
    assert np.abs(np.corrcoef(np.hstack([uniforms, *others]).T) - np.eye(24)).max() < 0.04
    assert np.array_equal(draw_uniforms(-3, 2, np.array([77, 5]), 4), uniforms[[77, 5], :4])


@given(st.integers(1, 60), st.integers())
def test_jittered_stack_is_evenly_spaced_and_fits(count, seed):
    indices = draw_plans(JITTERED, count, 1, seed).field_indices.ravel().tolist()
    assert len(indices) == 10 and indices == sorted(indices) and 0 <= indices[0] <= indices[-1] < count
    if count >= 10:
        assert max(abs(index - indices[0] - (indices[-1] - indices[0]) * n / 9) for n, index in enumerate(indices)) < 1


def test_jitter_spans_its_range_and_is_centered_on_no_change():
    plans = draw_plans(JITTERED, 100, 1001)
    assert np.sort(np.ptp(plans.field_indices[:, 0], axis=1))[::500].tolist() == [6, 9, 13]
    assert np.sort(plans.gains)[::500] == pytest.approx([0.8, 1, 1.25], abs=0.02)


@pytest.mark.parametrize("sampling", ["segments", "interval"])
@pytest.mark.parametrize("count", [1, 3, 4, 9, 14])
def test_training_indices_are_those_of_the_scalar_sampler(sampling, count):
    config = DataConfig(modality="flow", sampling=sampling, segments=3, flow_length=2, interval=(2, 4))
    expected = {tuple(sample_clip_indices(count, config, Random(seed))) for seed in range(800)}
    assert {tuple(clip.ravel().tolist()) for clip in draw_plans(config, count, 800).field_indices} == expected


@pytest.mark.parametrize("settings", [{}, {"scales": ()}, {"focus": True, "keep_aspect": True, "flip": False}])
def test_training_boxes_are_those_of_the_scalar_sampler(settings):
    config = DataConfig(modality="flow", segments=1, **settings)
    expected = {astuple(make_plan(9, 340 / 256, config, Random(seed)).views[0]) for seed in range(4000)}
    assert set(map(tuple, draw_plans(config, 9, 4000).boxes[:, 0].tolist())) == expected


def test_test_plans_follow_the_protocol_without_jitter():
    config, videos = replace(JITTERED, keep_aspect=True, test_views=10, test_segments=4), [(100, 1.5), (3, 0.6)]
    counts, sizes = np.array([100, 3]), np.array([config.compute_resized_size(aspect) for _, aspect in videos])
    plans = FlowClipSampler(config).sample_test_clips(counts, sizes)
    for row, video in enumerate(videos):
        expected = make_plan(*video, replace(config, tempo_jitter=0, speed_jitter=0))
        assert plans.field_indices[row].ravel().tolist() == expected.indices and plans.gains[row] == 1
        assert list(map(tuple, plans.boxes[row].tolist())) == list(map(astuple, expected.views))
