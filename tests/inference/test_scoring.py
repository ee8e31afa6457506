from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastvar.data import multi_stream, reader_factory
from fastvar.inference.recognizer import Recognizer
from fastvar.inference.scoring import compute_outputs, read_stream_clips, score_samples, score_streams
from fastvar.optical_flow.store import FlowStore
from fastvar.runs.model_file import StoredModel
from fastvar.structures.samples import Sample
from fastvar.utils.errors import VideoError
from fastvar.video import factory
from fastvar.video.factory import open_video
from fastvar.video.file_source import VideoFileSource
from tests.tiny_models import CLASSES, create_tiny_stream
from tests.videos import write_video

FRAME_COUNT = 12


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    return [Sample(write_video(directory / f"{seed}.mp4", FRAME_COUNT, seed=seed), 0) for seed in range(5)]


@pytest.fixture(scope="module")
def streams():
    """Two RGB streams that read the frames [1, 4, 7, 10] and [0, 4, 8], and a flow stream."""
    names = {"appearance": "mcn", "motion": "flow", "difference": "mdf"}
    return {name: create_tiny_stream(model_name) for name, model_name in names.items()}


@pytest.fixture(params=["cpu", "dali"])
def backend(request, monkeypatch):
    monkeypatch.setattr(reader_factory, "uses_dali", lambda *_: request.param == "dali")


@pytest.mark.parametrize("entry_point", ["predict", "embed", "predict_many", "score_streams"])
def test_streams_open_a_video_once_and_decode_each_frame_once(samples, streams, backend, entry_point, monkeypatch):
    opened_paths, decoded_frames, decode_frames = [], [], VideoFileSource.decode_frames

    def record_decode(source, indices):
        decoded_frames.extend((source.path, index) for index in indices)
        return decode_frames(source, indices)

    def record_open(sample, *arguments):
        opened_paths.append(sample.path)
        return open_video(sample, *arguments)

    monkeypatch.setattr(VideoFileSource, "decode_frames", record_decode)
    for module in (multi_stream, factory):
        monkeypatch.setattr(module, "open_video", record_open)
    model, paths = Recognizer(StoredModel(list(CLASSES), streams)), [sample.path for sample in samples]
    if entry_point == "score_streams":
        score_streams(streams, samples, model.classes)
    else:
        list(model.predict_many(paths) if entry_point == "predict_many" else map(getattr(model, entry_point), paths))
    assert sorted(opened_paths) == paths
    assert Counter(decoded_frames) == {(path, index): 1 for path in paths for index in (0, 1, 4, 7, 8, 10)}


def test_score_streams_matches_each_stream_and_drops_videos_that_one_cannot_read(samples, streams, backend, tmp_path):
    single_frame = Sample(write_video(tmp_path / "single.mp4", 1), 0)
    stream_scores = score_streams(streams, [samples[0], single_frame, *samples[1:]], list(CLASSES))
    for name, scores in stream_scores.items():
        assert scores.samples == samples and [problem.path for problem in scores.skipped] == [str(single_frame.path)]
        assert np.array_equal(scores.logits, score_samples(streams[name], samples, list(CLASSES)).logits)


def test_rgb_rows_are_dropped_when_a_later_stream_fails_to_read_them(samples, streams, backend, monkeypatch):
    expected = score_streams(streams, samples, list(CLASSES))
    load_fields = FlowStore.load_fields

    def load_or_fail(store, flow, video, *arguments, **options):
        if video.path == samples[0].path:
            raise VideoError(video.path, "read error")
        return load_fields(store, flow, video, *arguments, **options)

    monkeypatch.setattr(FlowStore, "load_fields", load_or_fail)
    for name, scores in score_streams(streams, samples, list(CLASSES)).items():
        assert scores.samples == samples[1:] and np.array_equal(scores.logits, expected[name].logits[1:])


@pytest.mark.parametrize("name", ["mcn", "flow"])
def test_ten_views_without_flip_score_each_crop_once(samples, name):
    stream, video = create_tiny_stream(name, test_views=10, flip=False), open_video(samples[0])
    flipping_stream = replace(stream, data=replace(stream.data, flip=True))
    clips = read_stream_clips(stream, video)
    assert torch.equal(clips, read_stream_clips(flipping_stream, video)[::2])
    expected = compute_outputs(flipping_stream, clips.repeat_interleave(2, 0))
    torch.testing.assert_close(compute_outputs(stream, clips), expected, atol=1e-4, rtol=1e-5)
