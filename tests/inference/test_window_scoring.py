from collections import Counter
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastvar import UserError
from fastvar.inference import window_scoring
from fastvar.inference.recognizer import Recognizer
from fastvar.inference.sliding_window import WindowStream, plan_windows
from fastvar.inference.window_scoring import score_video_windows
from fastvar.optical_flow import fields
from fastvar.optical_flow.resampling import compute_field_spans
from fastvar.video import file_source, indexer
from fastvar.video.forward.clock import FrameClock, StreamFormat
from fastvar.video.forward.decoder import PacketTiming
from fastvar.video.source import ArraySource
from tests.tiny_models import create_color_model, create_tiny_model, make_color_frames
from tests.videos import make_moving_frames, write_video


@pytest.fixture
def opened_paths(monkeypatch):
    paths, open_stream = [], indexer.open_container_stream
    for module in (indexer, file_source):
        monkeypatch.setattr(module, "open_container_stream", lambda path: paths.append(path) or open_stream(path))
    monkeypatch.delattr(file_source, "decode_file_frames")
    return paths


@given(
    gaps=st.lists(st.sampled_from([0.01, 1 / 30, 0.04, 0.15, 0.5, 3.0]), max_size=120),
    window=st.floats(3, 10),
    step=st.floats(1.5, 3),
)
def test_stream_has_the_windows_and_flow_spans_of_its_recording(gaps, window, step):
    timestamps = np.cumsum([0, *gaps])
    video = ArraySource(np.zeros((len(timestamps), 2, 2, 3), np.uint8))
    video.timestamps, video.end_seconds = timestamps, timestamps[-1] + 0.04
    stream, frame = WindowStream(window, step, StreamFormat(0.04)), av.VideoFrame(2, 2, "rgb24")
    windows = [result for timestamp in timestamps for result in stream.add_frame(timestamp, frame)]
    windows += stream.flush_windows(video.end_seconds)
    frame_ranges, intervals = plan_windows(video, window, step)
    assert [list(window) for window, _ in windows] == np.hstack([intervals, frame_ranges]).tolist()
    for (_, _, first, stop), buffered in windows:
        assert len(buffered.read_frames()) == stop - first
        expected_spans = compute_field_spans(video.slice_frames(first, stop), 10)
        assert np.array_equal(compute_field_spans(buffered, 10), expected_spans)


@given(
    defect=st.sampled_from(["none", "late", "early", "missing", "repeated", "reset", "pause", "jump"]),
    first=st.integers(3, 70),
    count=st.integers(1, 3),
)
def test_frame_clock_repairs_timestamps_as_the_indexer_does(defect, first, count):
    pts, run = 1000 + np.arange(80.0), slice(first, first + count)
    if defect in ("reset", "pause", "jump"):
        pts[first:] += {"reset": -900, "pause": 50, "jump": 5000}[defect]
    else:
        pts[run] = {"late": pts[run] + 100, "early": pts[run] - 100, "missing": np.nan, "repeated": pts[first - 1]}.get(
            defect, pts[run]
        )
    timings = [PacketTiming(index, value, value, 1) for index, value in enumerate(pts)]
    stream_format = StreamFormat(0.04, time_base=0.04)
    clock = FrameClock(stream_format)
    released = [clock.add_frame(None, timing) for timing in timings]
    timestamps = [timestamp for frames in [*released, clock.flush_frames()] for timestamp, _ in frames]
    np.testing.assert_allclose(timestamps, stream_format.compute_timestamps(timings, timings)[0], atol=1e-9)
    assert all(len(frames) == 1 for frames in released[:first])  # regular frames are not delayed


@pytest.mark.parametrize("name", ["v.mp4", "v.avi", "v.ts"])
def test_timeline_reads_a_new_file_once_and_caches_its_index(tmp_path, opened_paths, name):
    path, model = write_video(tmp_path / name, 30, bf=2, g=8), Recognizer(create_tiny_model("htsnet", test_views=1))
    segments = model.timeline(path, threshold=0)
    assert opened_paths == [path]
    assert model.timeline(path, threshold=0) == segments and opened_paths == [path, path]


@pytest.mark.parametrize("cause", ["level range", "frame size", "memory"])
def test_first_pass_is_discarded_if_it_cannot_give_the_indexed_clips(tmp_path, opened_paths, monkeypatch, cause):
    path = write_video(tmp_path / "v.ts", 30)
    if cause == "level range":
        with av.open(path := tmp_path / "thermal.mkv", "w") as container:
            stream = container.add_stream("ffv1", 25, width=64, height=48, pix_fmt="gray16le")
            for index, pixels in enumerate(make_moving_frames(30)[..., 0].astype(np.uint16)):
                frame = av.VideoFrame.from_ndarray(pixels + 8000 + 10 * index, "gray16le")
                frame.pts, frame.time_base = index, Fraction(1, 25)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    elif cause == "frame size":
        path.write_bytes(path.read_bytes() + write_video(tmp_path / "large.ts", 20, size=(96, 64)).read_bytes())
    else:
        monkeypatch.setattr(window_scoring, "MAX_FIRST_PASS_BYTES", 20_000)
    scorer = Recognizer(create_tiny_model()).create_window_scorer()
    scores = list(score_video_windows(scorer, path, None, 25))
    assert opened_paths == [path, path] and scores == list(score_video_windows(scorer, path, None, 25))


def test_scoring_error_is_not_cached_as_a_defect_of_the_file(tmp_path):
    path, stored_model = write_video(tmp_path / "v.mp4", 60), create_color_model()
    torch.nn.init.constant_(stored_model.streams["rgb"].network.head.bias, np.nan)
    with pytest.raises(UserError, match=r"v\.mp4: the model's scores for it are not finite"):
        Recognizer(stored_model).timeline(path)
    assert Recognizer(create_color_model()).timeline(path)[-1].end == pytest.approx(2.4)


def test_unchanged_windows_are_not_encoded_again():
    stored_model, frames = create_tiny_model(), make_moving_frames(3).repeat([50, 30, 40], 0)
    scorer, model = Recognizer(stored_model).create_window_scorer(), Recognizer(stored_model)
    score_clips, clip_counts = scorer._score_clips, []
    scorer._score_clips = lambda clips: clip_counts.append(len(clips[0])) or score_clips(clips)
    results = list(score_video_windows(scorer, frames, 25, 25))
    assert len(results) == 19 and sum(clip_counts) == 7  # three still scenes, and two windows across each cut
    for start, end, probabilities, _ in results:
        expected = model.predict(frames[round(25 * start) : round(25 * end)])
        assert probabilities == list(expected.probabilities.values())


@pytest.mark.parametrize("route", ["new file", "array", "pushed frames"])
def test_overlapping_windows_resize_each_frame_and_solve_each_field_once(tmp_path, monkeypatch, route):
    pair_counts, frame_counts = Counter(), Counter()
    submit_request, read_gray_frames = fields.submit_request, fields.read_gray_frames

    def count_pairs(request, device):
        pair_counts.update(request.frames[pair].tobytes() for pair in request.pairs)
        return submit_request(request, device)

    def count_frames(video, indices, *options):
        frame_counts.update(video.timestamps[indices].tolist())
        return read_gray_frames(video, indices, *options)

    monkeypatch.setattr(fields, "submit_request", count_pairs)
    monkeypatch.setattr(fields, "read_gray_frames", count_frames)
    model, frames = Recognizer(create_tiny_model("flow", test_views=1)), make_moving_frames(40)
    if route == "pushed frames":
        list(map(model.create_live_detector(25, step=0.08).push_frame, frames))
    elif route == "array":
        model.timeline(frames, step=0.08, fps=25)
    else:
        model.timeline(write_video(tmp_path / "v.mp4", frames), step=0.08)
    assert len(pair_counts) > 20 and set(pair_counts.values()) == set(frame_counts.values()) == {1}


def test_pushed_frames_give_the_timeline_promptly():
    model = Recognizer(create_color_model(["red", "green", "background"]))
    frames = make_color_frames([2] * 30 + [0] * 31 + [1] * 40 + [2] * 20 + [0] * 17)
    detector, buffer = model.create_live_detector(fps=20), np.empty_like(frames[0])
    segments = [segment for segment in model.timeline(frames, fps=20) if segment.label]
    expected = [(kind, segment.label, getattr(segment, kind)) for segment in segments for kind in ("start", "end")]
    for _ in range(2):
        events = []
        for index, frame in enumerate(frames):
            buffer[...] = frame  # as a capture library reuses its buffer
            events += (new_events := detector.push_frame(torch.from_numpy(buffer)))
            assert all(index / 20 - event.time <= 0.48 for event in new_events)
        events += detector.flush_events()
        assert [(event.event, event.label, event.time) for event in events] == expected and len(expected) == 6
        assert [event.confidence for event in events[1::2]] == [segment.confidence for segment in segments]


def test_live_detector_rejects_invalid_input():
    model = Recognizer(create_color_model())
    with pytest.raises(UserError, match="fps must be"):
        model.create_live_detector(0)
    for frame in (np.zeros((4, 4, 3)), np.zeros((3, 4, 4), np.uint8), None):
        with pytest.raises(UserError, match=r"uint8 RGB of shape \[H, W, 3\]"):
            model.create_live_detector(25).push_frame(frame)
