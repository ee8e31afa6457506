"""Time ranges, and frames that are not tensors."""

import numpy as np
import pytest
import torch

import fastvar
from fastvar.inference.recognizer import Recognizer
from tests.tiny_models import create_color_model, make_color_frames
from tests.videos import make_moving_frames, write_video

FRAMES = make_color_frames([0] * 25 + [1] * 25 + [2] * 25)
CONVERSIONS = [
    np.asarray,
    list,
    iter,
    lambda frames: map(torch.tensor, frames),
    lambda frames: frames[::-1].copy()[::-1],
]


@pytest.mark.parametrize(
    ("start", "end", "expected"), [(None, 1, "red"), (1, 2, "green"), (2.0, None, "blue"), (2.5, 99, "blue")]
)
def test_predict_classifies_only_the_time_range(tmp_path, start, end, expected):
    model = Recognizer(create_color_model())
    for video, fps in ((write_video(tmp_path / "video.avi", FRAMES), None), (FRAMES.repeat(2, 0), 50)):
        prediction = model.predict(video, fps=fps, start=start, end=end)
        assert prediction.label == expected and prediction.confidence > 0.999
    assert model.classes[model.embed(FRAMES, fps=25, start=start, end=end).argmax()] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 2, "end": 1}, "0 <= start < end"),
        ({"start": -1}, "0 <= start < end"),
        ({"end": float("nan")}, "0 <= start < end"),
        ({"start": "0:01"}, "must be seconds"),
        ({"start": 5}, "has no frame from 5 s"),
        ({"start": 1, "fps": None}, "pass their rate"),
    ],
)
def test_invalid_time_range_is_rejected(options, message):
    with pytest.raises(fastvar.UserError, match=message):
        Recognizer(create_color_model()).predict(FRAMES, **{"fps": 25} | options)


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_other_containers_give_the_result_of_a_tensor(convert):
    model, gray = Recognizer(create_color_model()), make_moving_frames(3, (24, 20))[..., 0]
    for method in (model.predict, model.timeline):
        assert method(convert(FRAMES), fps=25) == method(torch.from_numpy(FRAMES), fps=25)
    assert torch.equal(fastvar.tvl1(convert(gray)), fastvar.tvl1(torch.tensor(gray)))
