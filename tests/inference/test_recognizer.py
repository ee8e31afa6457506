import shutil

import numpy as np
import pytest
import torch

import fastvar
from fastvar.inference.recognizer import Recognizer
from fastvar.inference.scoring import score_samples
from fastvar.metrics.scores import fuse_scores
from fastvar.structures.samples import Problem, Sample
from tests.tiny_models import CLASSES, create_tiny_model, save_tiny_model
from tests.videos import write_video


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    return [write_video(directory / f"{seed}.mp4", 8 + seed, seed=seed) for seed in range(5)]


@pytest.mark.parametrize("name", ["mcn", "flow", "mdf", "htsnet"])
def test_prediction_gives_the_scores_of_evaluation(videos, name):
    stored_model, samples = create_tiny_model(name), [Sample(path, 0) for path in videos]
    by_stream = {
        key: score_samples(stream, samples, stored_model.classes) for key, stream in stored_model.streams.items()
    }
    expected, model = fuse_scores(by_stream, stored_model.weights).probabilities, Recognizer(stored_model)
    assert len(np.unique(expected[:, 0])) == len(videos)
    for predictions in (list(model.predict_many(videos)), [model.predict(path) for path in videos]):
        assert [list(prediction.probabilities.values()) for prediction in predictions] == expected.tolist()
        assert [prediction.label for prediction in predictions] == [CLASSES[label] for label in expected.argmax(1)]


@pytest.mark.parametrize(("count", "test_views"), [(2, 1), (3, 10), (4, 10)])
def test_probabilities_sum_to_one_for_few_classes_and_any_views(videos, count, test_views):
    stored_model = create_tiny_model(classes=list("abcd"[:count]), test_views=test_views)
    stored_model.streams["rgb"].network.head.weight.data *= 1000
    values = list(Recognizer(stored_model).predict(videos[0]).probabilities.values())
    assert len(values) == count and min(values) >= 0 and sum(values) == pytest.approx(1, abs=1e-12)


def test_model_file_predicts_without_its_run_directory(tmp_path, videos):
    classes = ["zebra", "ápple", "=1+1"]
    run = save_tiny_model(tmp_path / "run", classes=classes)
    expected = fastvar.load(run).predict(videos[0])
    moved = (run / "model.safetensors").rename(tmp_path / "elsewhere.bin")
    shutil.rmtree(run)
    model = fastvar.load(str(moved))
    assert model.classes == list(expected.probabilities) == classes
    assert model.predict(videos[0]) == expected


def test_predict_many_yields_problems_in_input_order(tmp_path, videos):
    (tmp_path / "text.mp4").write_text("no video")
    still = write_video(tmp_path / "still.mp4", 1)  # enough for RGB, but not for flow
    paths = [tmp_path / "text.mp4", videos[0], still, tmp_path / "absent.mp4", *videos[1:3], videos[0]]
    model = Recognizer(create_tiny_model("htsnet"))
    results = list(model.predict_many(paths))
    assert [result.path for result in results] == [str(path) for path in paths]
    assert [index for index, result in enumerate(results) if isinstance(result, Problem)] == [0, 2, 3]
    assert "single frame" in results[2].reason
    assert results[1] == results[6] and results[4] == model.predict(videos[1])
    assert list(model.predict_many([])) == []


def test_predict_accepts_frames_in_memory(videos):
    model, frames = Recognizer(create_tiny_model("htsnet")), fastvar.read_frames(videos[0])
    from_file, from_tensor = model.predict(videos[0]), model.predict(frames)
    assert from_tensor.path is None and from_tensor == model.predict(frames.numpy())
    assert from_tensor.probabilities == pytest.approx(from_file.probabilities, abs=0.02)
    for invalid_frames in (frames.float(), frames.permute(0, 3, 1, 2), frames[0], frames[:0], [videos[0]]):
        with pytest.raises(fastvar.UserError, match=r"\[N, H, W, 3\]"):
            model.predict(invalid_frames)


@torch.no_grad()
def test_embed_returns_the_inputs_of_the_heads(videos):
    stored_model = create_tiny_model("htsnet")
    rgb, flow = (stream.network.head for stream in stored_model.streams.values())
    model = Recognizer(stored_model)
    appearance, motion = model.embed(videos[0]).split([rgb.in_features, flow.in_features])
    expected = (0.7 * rgb(appearance) + 1.9 * flow(motion)).softmax(0)
    assert list(model.predict(videos[0]).probabilities.values()) == pytest.approx(expected.tolist(), abs=1e-5)


def test_selected_rgb_stream_needs_no_flow(tmp_path, capsys):
    model = fastvar.load(save_tiny_model(tmp_path, "htsnet"), "cpu", stream="rgb")
    assert "80.0%, against 87.5%" in capsys.readouterr().err
    still = write_video(tmp_path / "still.mp4", 1)
    assert model.predict(still) == Recognizer(create_tiny_model("mcn")).predict(still)


def test_predict_rejects_non_finite_scores(videos):
    stored_model = create_tiny_model()
    stored_model.streams["rgb"].network.head.bias.data[1] = torch.nan
    with pytest.raises(fastvar.UserError, match="not finite"):
        Recognizer(stored_model).predict(videos[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mdf", "htsnet"])
def test_gpu_predictions_match_the_cpu(tmp_path, videos, name):
    run = save_tiny_model(tmp_path, name)
    cpu, gpu = fastvar.load(run, "cpu"), fastvar.load(run, "cuda")
    batched = list(gpu.predict_many(videos))
    assert batched == [gpu.predict(path) for path in videos]
    assert batched[0].probabilities == pytest.approx(cpu.predict(videos[0]).probabilities, abs=0.02)
