"""Frames in memory score as their file does."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image

import fastvar
from fastvar.inference.evaluation import select_test_dataset
from fastvar.inference.recognizer import Recognizer
from fastvar.runs.run_directory import RunDirectory
from fastvar.utils.errors import UserError
from fastvar.video.factory import open_source
from tests.tiny_models import create_color_model, create_tiny_model
from tests.videos import make_moving_frames, write_video


@pytest.fixture(scope="module")
def flow_model():
    return Recognizer(create_tiny_model("flow", flow_rate=20.0, fps=10.0))


def write_lossless_video(path, rate):
    return write_video(path, 12, rate=rate, codec="ffv1", pix_fmt="bgr0")


@pytest.mark.parametrize("rate", [10, 50])
def test_frames_give_the_result_of_their_file(tmp_path, flow_model, rate):
    path = write_lossless_video(tmp_path / "a.mkv", rate)
    frames, expected = fastvar.read_frames(path), flow_model.embed(path)
    assert torch.equal(flow_model.embed(frames), expected)
    assert not torch.allclose(flow_model.embed(frames, fps=25), expected)
    for bare in (frames.numpy(), list(frames), iter(frames.numpy()), map(Image.fromarray, frames.numpy())):
        assert torch.equal(flow_model.embed(bare, fps=rate), expected)
    assert flow_model.predict(frames).probabilities == flow_model.predict(path).probabilities
    assert flow_model.timeline(frames, 0.6) == flow_model.timeline(path, 0.6)


def test_frame_directory_has_the_rate_of_the_model(tmp_path, flow_model):
    for index, frame in enumerate(frames := make_moving_frames(6)):
        Image.fromarray(frame).save(tmp_path / f"{index}.png")
    expected = pytest.approx(flow_model.predict(frames, fps=10).probabilities)
    assert flow_model.predict(tmp_path).probabilities == expected
    assert next(flow_model.predict_many([tmp_path])).probabilities == expected
    assert flow_model.predict(fastvar.read_frames(tmp_path)).probabilities == expected
    assert flow_model.timeline(fastvar.read_frames(tmp_path, fps=5), 2)[-1].end == pytest.approx(1.2)


@pytest.mark.parametrize(("overrides", "expected_fps"), [([], 10), (["data.fps=5"], 5)])
def test_evaluation_defaults_to_the_rate_of_the_model(tmp_path, flow_model, overrides, expected_fps):
    for seed, name in enumerate(flow_model.classes):
        (directory := tmp_path / "data" / name / "clip").mkdir(parents=True)
        for index, frame in enumerate(make_moving_frames(2, seed=seed)):
            Image.fromarray(frame).save(directory / f"{index}.png")
    dataset = select_test_dataset(RunDirectory(tmp_path), flow_model.stored_model, tmp_path / "data", None, overrides)
    assert {sample.fps for sample in dataset.test} == {expected_fps}


def test_fps_is_required_only_if_the_result_depends_on_it(tmp_path, flow_model):
    path, color_model = write_video(tmp_path / "a.mkv"), Recognizer(create_color_model())
    frames = make_moving_frames(4)
    assert color_model.predict(frames) == color_model.predict(frames, fps=60)
    for method in (flow_model.predict, flow_model.embed, color_model.timeline):
        for untimed in (frames, fastvar.read_frames(path, [3, 0, 3]), fastvar.read_frames(path).flip(0)):
            with pytest.raises(UserError, match="such as fps=25"):
                method(untimed)
    for video, fps, message in [
        (frames, 0, "above 0"),
        (path, 30, "its own timestamps"),
        ([], 25, "no frames"),
        ([frames[0], frames[1, 1:]], 25, "item 1"),
        ([str(path)], 25, "item 0 is str"),
        (3, 25, "not int"),
    ]:
        with pytest.raises(UserError, match=message):
            color_model.predict(video, fps=fps)


def test_selections_and_copies_keep_their_times(tmp_path):
    frames = fastvar.read_frames(write_video(tmp_path / "a.mkv", 6, rate=10, timestamps=[0, 1, 2, 5, 6, 7]))
    times = np.array([0, 0.1, 0.2, 0.5, 0.6, 0.7])
    for key in (slice(2, 5), slice(None, None, 2), [1, 4], torch.tensor([0, 3]), times > 0.15):
        assert frames[key].timestamps == pytest.approx(times[key])
    for other in (
        frames.clone(),
        frames.cpu(),
        frames.to("cpu"),
        frames[:, 4:, :9].contiguous(),
        copy.deepcopy(frames),
    ):
        assert other.timestamps == pytest.approx(times)
    source = open_source(frames[1:3], requires_timing=True)
    assert [*source.timestamps, source.end_seconds] == pytest.approx([0, 0.1, 0.4])
    torch.save(frames, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(loaded, frames)
    for plain in (
        loaded,
        frames[0],
        frames[None, 0],
        frames.float(),
        frames.permute(0, 3, 1, 2),
        torch.cat([frames] * 2),
    ):
        assert type(plain) is torch.Tensor
