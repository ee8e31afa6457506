import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastvar.optical_flow.resampling import compute_field_spans
from fastvar.structures.samples import Sample
from fastvar.video.factory import open_video
from fastvar.video.source import ArraySource
from tests.flows import expand_to_rgb, make_translating_frames
from tests.optical_flow.helpers import SIZE, read_fields, write_flow
from tests.videos import write_video


def make_timed_video(timestamps):
    video = ArraySource(np.zeros((len(timestamps), 1, 1, 3), np.uint8))
    video.timestamps = np.array(timestamps, float)
    return video


@pytest.mark.parametrize(
    ("fps", "frames", "expected"),
    [
        (25, 6, [[0, 2], [2, 4]]),
        (30, 13, [[0, 2], [2, 4], [4, 7], [7, 9], [9, 12]]),
        (5, 3, [[0, 1], [0, 1], [0, 1], [1, 2], [1, 2]]),
        (240, 4, [[0, 3]]),
        (25, 1, []),
    ],
)
def test_field_spans_match_the_frames_at_each_timestep(fps, frames, expected):
    assert compute_field_spans(make_timed_video(np.arange(frames) / fps), 12.5).tolist() == expected


@given(st.lists(st.floats(1e-3, 0.3) | st.just(1e9), min_size=1, max_size=40), st.floats(0.5, 60), st.data())
def test_field_spans_increase_within_any_slice(intervals, fps, data):
    video = make_timed_video(np.cumsum([0, *intervals]))
    first = data.draw(st.integers(0, len(video) - 2))
    sliced = video.slice_frames(first, data.draw(st.integers(first + 2, len(video))))
    frames = compute_field_spans(sliced, fps)
    assert 1 <= len(frames) <= len(sliced) * fps + 1
    assert (frames[:, 0] < frames[:, 1]).all() and frames.min() >= 0 and frames.max() < len(sliced)
    assert (np.diff(frames, axis=0) >= 0).all()


@pytest.mark.parametrize(
    "frame_indices", [range(0, 25), range(0, 25, 2), range(0, 25, 6), [0, 1, 3, 8, 9, 12, 17, 19, 24]]
)
@pytest.mark.parametrize("is_lossless", [False, True])
def test_resampled_flow_is_independent_of_the_frame_rate(tmp_path, frame_indices, is_lossless):
    """60 pixels a second, as 60, 30 and 10 frames a second, and at a variable rate."""
    frames = expand_to_rgb(make_translating_frames(25, 96, 128, (1, 0)))[list(frame_indices)].numpy()
    video = open_video(Sample(write_video(tmp_path / "a.mkv", frames, rate=60, timestamps=list(frame_indices))))
    fields = read_fields(video, range(5), SIZE, 8, "cpu", 12.5, is_lossless)
    pixels = (fields.flatten(1, 2).median(1).values / 127.5 - 1) * 8
    torch.testing.assert_close(pixels, torch.tensor([[30 / 12.5, 0]] * 5), atol=0.15, rtol=0)


def test_cache_separates_resampled_from_native_fields(tmp_path):
    video = open_video(Sample(write_video(tmp_path / "a.avi", 6)))
    native, resampled = (read_fields(video, [0], SIZE, 20, "cpu", fps)[0, ..., 0].median() - 127.5 for fps in (0, 12.5))
    assert resampled == pytest.approx(2 * native, abs=2) and native > 10


def test_imported_flow_is_rescaled_to_the_fps_and_bound(tmp_path):
    fields = read_fields(open_video(Sample(write_flow(tmp_path / "v", 4))), [0, 1], SIZE, 10, "cpu", fps=12.5)
    assert fields[:, 0, 0].tolist() == [[128 + 4 * 12, 128 - 4 * 28], [128 + 4 * 14, 128 - 4 * 30]]
