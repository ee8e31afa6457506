import gc
from itertools import pairwise

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastvar import UserError
from fastvar.data.multi_stream import read_planned_videos
from fastvar.inference.recognizer import Recognizer
from fastvar.inference.scoring import create_test_readers, read_stream_clips
from fastvar.inference.sliding_window import create_sliding_windows, plan_windows
from fastvar.structures.samples import Sample
from fastvar.video import file_source
from fastvar.video.factory import open_video
from fastvar.video.source import ArraySource
from tests.tiny_models import create_color_model, create_tiny_model, make_color_frames
from tests.videos import write_video


@given(
    gaps=st.lists(st.sampled_from([0.01, 1 / 30, 0.04, 0.5, 7.0]), max_size=60),
    window=st.floats(0.02, 20),
    step_fraction=st.floats(1e-9, 1),
)
def test_plan_windows_covers_every_frame(gaps, window, step_fraction):
    timestamps = np.cumsum([0, *gaps])
    video = ArraySource(np.zeros((len(timestamps), 1, 1, 3), np.uint8))
    video.timestamps, video.end_seconds = timestamps, timestamps[-1] + 0.04
    frame_ranges, intervals = plan_windows(video, window, step_fraction * window)
    assert (
        len(intervals) == len(frame_ranges)
        and (np.diff(intervals.mean(1)) > 0).all()
        and (np.diff(intervals) > 0).all()
    )
    assert (intervals[0, 0], intervals[-1, 1]) == pytest.approx((0, video.end_seconds), abs=1e-6)
    assert frame_ranges[0, 0] == 0 and frame_ranges[-1, 1] == len(timestamps)
    assert (np.diff(frame_ranges, axis=0) >= 0).all()
    for first, stop in frame_ranges:
        assert stop - first >= min(2, len(timestamps)) or (stop - first == 1 and gaps[first] >= 0.5)
    assert (frame_ranges[1:, 0] <= frame_ranges[:-1, 1]).all()  # no frame falls between two windows


def test_plan_windows_aligns_the_last_window_with_the_end():
    frame_ranges, intervals = plan_windows(ArraySource(np.zeros((55, 1, 1, 3), np.uint8)), 1.0, 0.5)
    assert frame_ranges.tolist() == [[0, 25], [13, 38], [25, 50], [30, 55]]
    np.testing.assert_allclose(intervals, [[0, 1], [0.5, 1.5], [1, 2], [1.2, 2.2]])


def test_timeline_uses_container_timestamps(tmp_path, capsys):
    # Equally many frames of each color, displayed for 2, 4 and 1 seconds, with a nonzero first timestamp.
    stamps = 50 + np.cumsum([0] + [2] * 25 + [4] * 25 + [1] * 24)
    path = write_video(
        tmp_path / "v.mkv", make_color_frames([0] * 25 + [2] * 25 + [1] * 25), timestamps=stamps.tolist()
    )
    segments = Recognizer(create_color_model(["red", "green", "Background"])).timeline(path, step=0.08)
    assert [segment.label for segment in segments] == ["red", None, "green"]
    assert [segment.end for segment in segments] == pytest.approx([2, 6, 7], abs=0.2)
    assert segments[0].start == 0 and all(first.end == second.start for first, second in pairwise(segments))
    assert "no background class" not in capsys.readouterr().err


def test_timeline_omits_labels_below_the_threshold():
    frames = make_color_frames([0] * 24 + [1] * 24)
    frames[24:] = 128
    model = Recognizer(create_color_model())
    assert [segment.label for segment in model.timeline(frames, step=0.48, fps=25)] == ["red", None]
    assert None not in [segment.label for segment in model.timeline(frames, step=0.48, threshold=0, fps=25)]


@pytest.mark.parametrize("options", [{"window": 0}, {"window": np.nan}, {"step": -1}, {"step": 9}, {"threshold": 50}])
def test_timeline_rejects_invalid_options(options):
    with pytest.raises(UserError, match=f"--{next(iter(options))} must"):
        Recognizer(create_color_model()).timeline(make_color_frames([0]), **options)


@pytest.mark.parametrize("name", ["htsnet", "mdf"])
def test_sliding_windows_match_evaluation_clips_and_decode_once(tmp_path, monkeypatch, name):
    path, streams = write_video(tmp_path / "v.mp4", 30, bf=2, g=8), list(create_tiny_model(name).streams.values())
    video, opened_paths, open_stream = open_video(Sample(path)), [], file_source.open_container_stream
    readers = create_test_readers(streams, torch.float32)
    with monkeypatch.context() as patch:
        patch.setenv("FASTVAR_CACHE", str(tmp_path / "other cache"))
        patch.setattr(file_source, "open_container_stream", lambda path: opened_paths.append(path) or open_stream(path))
        patch.delattr(file_source, "decode_file_frames")
        _, windows = create_sliding_windows(video, 0.48, 0.24, readers)
        clips = [read_planned_videos(readers, [window], 1) for window in windows]
    assert opened_paths == [path]
    for start, window_clips in zip([0, 0.24, 0.48, 0.72], clips, strict=True):
        expected_video = open_video(Sample(path, seconds=(start, start + 0.48)))
        assert all(
            torch.equal(clip, read_stream_clips(stream, expected_video))
            for clip, stream in zip(window_clips, streams, strict=True)
        )


def test_buffered_frame_count_is_independent_of_video_length(tmp_path):
    def count_max_buffered_frames(count):
        video, max_count = open_video(Sample(write_video(tmp_path / f"{count}.avi", count, size=(16, 16)))), 0
        for index, _ in enumerate(create_sliding_windows(video, 0.48, 0.24, readers)[1]):
            if index % 16 == 3:
                max_count = max(max_count, sum(type(instance) is av.VideoFrame for instance in gc.get_objects()))
        return max_count

    readers = create_test_readers([create_tiny_model().streams["rgb"]], torch.float32)
    assert 0 < count_max_buffered_frames(240) <= count_max_buffered_frames(48) + 2
