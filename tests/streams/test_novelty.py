import csv
import io
import json

import numpy as np
import onnxruntime
import pytest
import torch

import fastvar
from benchmarks import trust
from benchmarks.blank_videos import write_blank_videos
from fastvar import cli
from fastvar.inference import recognizer
from fastvar.inference.scoring import read_stream_clips
from fastvar.runs.model_file import save_model
from fastvar.runs.run_directory import RunDirectory
from fastvar.streams import novelty
from fastvar.video.source import ArraySource
from tests.synthetic_features import create_features
from tests.tiny_models import create_tiny_model
from tests.tiny_runs import copy_released_run, make_train_command, write_split_videos
from tests.videos import make_moving_frames, write_video

BLACK_FRAMES = np.zeros((12, 48, 64, 3), np.uint8)


@pytest.mark.parametrize(("group_count", "group_size", "width"), [(5, 1, 300), (5, 4, 300), (40, 1, 5000)])
def test_other_domains_are_rejected_and_new_groups_are_not(group_count, group_size, width):
    rates = []
    for seed in range(4):
        detector = novelty.fit_novelty_detector(*create_features(group_count, group_size, seed=seed, width=width))
        queries = (create_features(40, seed=100 + seed, domain=domain, width=width)[0] for domain in (0, 1))
        rates.append([(detector(features) > 1).float().mean() for features in queries])
    familiar_rate, foreign_rate = np.mean(rates, 0)
    assert familiar_rate <= 0.05 and foreign_rate >= 0.9


def test_reference_size_is_bounded_and_covers_rare_classes(monkeypatch):
    monkeypatch.setattr(novelty, "MAX_REFERENCE_COUNT", 50)
    features, samples = create_features(40, width=3000)
    assert novelty.fit_novelty_detector(features, samples).references.shape == (50, novelty.MAX_SKETCH_WIDTH)
    assert novelty.select_reference_rows(samples[38:80], 6)[:2] == [0, 1]


def test_degenerate_training_sets_reject_nothing_that_they_hold():
    features, samples = create_features(2)
    assert novelty.fit_novelty_detector(features[:7], samples[:7]) is None
    assert (novelty.fit_novelty_detector(torch.ones_like(features), samples)(torch.ones(1, 300)) <= 1).all()


@pytest.fixture(scope="module", params=["mcn", "probe"])
def run(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    command = make_train_command(write_split_videos(root / "videos"), root / "run", f"model.name={request.param}")
    if request.param == "probe":
        command = [argument for argument in command if not argument.startswith("train.")]
    with pytest.raises(SystemExit, match="0"):
        cli.main(command)
    return RunDirectory(root / "run")


def test_blank_footage_gets_no_label_in_every_output(run, run_command, tmp_path):
    black, familiar = write_video(tmp_path / "a/black.mp4", BLACK_FRAMES), run.read_dataset().train[0].path
    arguments = "predict", run.path, black, familiar, "--device=cpu"
    first, second = map(json.loads, run_command(*arguments, "--json")[1].splitlines())
    assert (first["label"], first["reason"], sum(first["probabilities"].values())) == (
        None,
        "unfamiliar",
        pytest.approx(1),
    )
    assert second["label"] in "ab" and "reason" not in second
    rows = list(csv.DictReader(io.StringIO(run_command(*arguments, "--csv")[1])))
    assert [(row["label"], row["reason"]) for row in rows] == [("", "unfamiliar"), (second["label"], "")]
    assert run_command(*arguments)[1].splitlines()[1].startswith("(unfamiliar) ")
    assert json.loads(run_command(*arguments, "--json", "--no-abstain")[1].splitlines()[0])["label"] in "ab"
    timeline = json.loads(run_command(*arguments, "--json", "--timeline", "--threshold=0")[1].splitlines()[0])
    assert [(segment["label"], segment["reason"]) for segment in timeline["segments"]] == [(None, "unfamiliar")]
    write_video(tmp_path / "b/new.avi", 6, seed=21, size=(48, 40))  # a test video
    metrics = json.loads(run_command("evaluate", run.path, "--data", tmp_path, "--json", "--device=cpu")[1])
    assert (metrics["videos"], metrics["unfamiliar"]) == (2, 1)


@pytest.mark.parametrize("run", ["mcn"], indirect=True)
def test_standard_blank_patterns_are_rejected(run, tmp_path):
    paths = write_blank_videos(tmp_path, frame_count=3)
    assert {prediction.reason for prediction in fastvar.load(run.path, "cpu").predict_many(paths)} == {"unfamiliar"}
    assert run.read_summary()["unfamiliar"] == 0


def test_summary_lists_misclassified_held_out_videos(run):
    scores = [*run.read_scores("train").values(), run.read_model_scores("val")]
    expected = {
        str(part.samples[row].path) for part in scores for row in np.flatnonzero(part.predictions != part.labels)
    }
    assert expected and {error["path"] for error in run.read_summary()["suspected_label_errors"]} == expected


@pytest.mark.parametrize("run", ["mcn"], indirect=True)
def test_exported_novelty_matches_scoring(run, run_command, tmp_path):
    assert run_command("export", run.path, "--novelty", "--out", tmp_path / "model.onnx")[0] == 0
    stream, scores = fastvar.load(run.path, "cpu").stored_model.streams["rgb"], run.read_model_scores()
    clips = next(iter(fastvar.loader(run.path.parent / "videos", run.config, "test", batch_size=6, device="cpu")))[0]
    clips = torch.cat([clips, read_stream_clips(stream, ArraySource(BLACK_FRAMES))]).contiguous().numpy()
    (values,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["novelty"], {"clips": clips})
    assert values[:-1] == pytest.approx(scores.novelty, rel=1e-2) and values[-1] > 1


def test_released_model_never_abstains(tmp_path, run_command):
    path = copy_released_run("v3", tmp_path) / "run"
    assert fastvar.load(path, "cpu").predict(BLACK_FRAMES, fps=25).label in "ab"
    status, _, errors = run_command("export", path, "--novelty", "--out", tmp_path / "model.onnx")
    assert status == 2 and "needs reference features" in errors


def test_stream_without_weight_is_not_read_unless_selected(tmp_path, monkeypatch):
    stored_model, frames, modalities = create_tiny_model("htsnet"), make_moving_frames(), []
    stored_model.streams["rgb"].weight, stored_model.streams["flow"].weight = 1, 0
    save_model(RunDirectory(tmp_path).model, stored_model)
    create_readers = recognizer.create_test_readers

    def record_modalities(streams, dtype):
        modalities.extend(stream.data.modality for stream in streams)
        return create_readers(streams, dtype)

    monkeypatch.setattr(recognizer, "create_test_readers", record_modalities)
    fused, rgb, flow = (fastvar.load(tmp_path, "cpu", stream=name).predict(frames) for name in (None, "rgb", "flow"))
    assert modalities == ["rgb", "rgb", "flow"] and fused == rgb != flow
    assert fastvar.load(tmp_path, "cpu").predict(frames[:1]).label  # one frame has no flow


@pytest.mark.parametrize("run", ["probe"], indirect=True)
def test_benchmark_reports_the_rejections_of_a_run(run, capsys):
    trust.main([str(run.path), "--trials=1"])
    summary, cells = run.read_summary(), capsys.readouterr().out.splitlines()[2].strip("| ").split(" | ")
    assert cells[:4] == ["run", f"{summary['calibration_error']:.1%}", f"{summary['unfamiliar'] / 6:.1%}", "–"]
    assert float(cells[4].rstrip("%")) > 0
