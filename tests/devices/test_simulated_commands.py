"""Whole commands through their CUDA branch, on the simulated device."""

import json
import platform
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastvar
from fastvar.metrics.scores import read_scores
from fastvar.runs.run_directory import RunDirectory
from fastvar.utils.serialization import read_tensors
from tests.devices.simulator.launch import run_python
from tests.tiny_encoders import write_encoder
from tests.tiny_models import save_tiny_model
from tests.videos import write_video

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator uses x86-64 assembly")

# One process runs several commands, since starting it takes seconds.
SCRIPT = """
import contextlib, io, json, sys
from fastvar import cli
results = []
for command in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            cli.main(command)
        except SystemExit as end:
            results.append([end.code or 0, out.getvalue(), err.getvalue()])
print(json.dumps(results))
"""
COMMON_SETTINGS = (
    "model.pretrained=false",
    "model.width=0.125",
    "data.holdout=0.2",
    "train.batch_size=4",
    "train.epochs=2",
)
RECIPES = {
    "default": (
        *("model.backbone=resnet18", "data.resize=36,36", "flow.data.crop=32", "rgb.data.segments=2"),
        *("data.flow_length=2", "data.test_segments=1", "train.epoch_size=0", "flow.model.dropout=0"),
        # The held-out loss of ten random videos amplifies DALI's pixel rounding, so only `motion` reads through it.
        *("motion.model.motion_crop=32", "rgb.data.backend=cpu", "flow.train.lr=0.00003"),
    ),
    # On smaller crops, or at a higher rate, batch norm over 1×1 maps amplifies rounding errors.
    "mcn": (
        *("model.backbone=resnet18", "data.segments=2", "data.resize=72,72", "data.crop=64", "train.lr=0.0001"),
        "data.nvdec_share=0.5",
    ),
    "mdf": ("data.segments=3", "data.resize=32,32", "data.crop=32", "data.partition=given", "data.backend=cpu"),
}
LOSS_TOLERANCES = {"default": 0.005, "mcn": 0.1, "mdf": 0.05}  # relative, for bfloat16 against float32
EXPECTED_COUNTS = {
    "default": ("dali_run", "tvl1_solve", "motion_crop_kernel", "resample_kernel", "batch_norm_input_gradient"),
    "mcn": ("dali_run", "nvdec_clip", "batch_norm_input_gradient", "max_pool_backward"),
    "mdf": ("md3d_backward", "lstm_backward", "bias_relu_backward"),
}


def run_simulated(*commands, **settings):
    """Return (status, stdout, stderr) for each command, and the device's operation counts."""
    process, counts = run_python(["-c", SCRIPT, json.dumps(commands, default=str)], **settings)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), counts


def create_train_command(recipe, data_directory, run_directory, *overrides):
    settings = *COMMON_SETTINGS, *RECIPES[recipe], *overrides
    return "train", "--config", recipe, "--data", data_directory, "--out", run_directory, *settings


@pytest.fixture(scope="module")
def generated_videos(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    for seed, split in enumerate(["train"] * 10 + ["test"] * 4):
        write_video(root / split / "ab"[seed % 2] / f"video{seed}.avi", 8, seed=seed, size=(48, 48))
    return root


@pytest.fixture
def real_videos(real_data, tmp_path):
    for name in ("JumpRope", "PushUps"):
        for index, path in enumerate(sorted((real_data / "ucf10" / "videos" / name).glob("*_c01.avi"))[:7]):
            directory = tmp_path / "videos" / ("train" if index < 5 else "test") / name
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory)
    return tmp_path / "videos"


def assert_same_scores(actual, expected):
    """The tolerance is relative to how much the scores differ between videos, which is little after a few steps."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.1 * np.ptp(expected, axis=0).max())


def read_probabilities(stdout):
    return np.array([list(json.loads(line)["probabilities"].values()) for line in stdout.splitlines()])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_evaluates_and_predicts_as_on_the_cpu(recipe, request, tmp_path, run_command):
    videos = request.getfixturevalue("real_videos" if recipe == "mcn" else "generated_videos")
    run, cpu_run = RunDirectory(tmp_path / "run"), RunDirectory(tmp_path / "cpu")
    test_paths = sorted(videos.glob("test/*/*"))
    results, counts = run_simulated(
        create_train_command(recipe, videos, run.path, "--amp"),
        ("evaluate", run.path, "--scores", tmp_path / "scores.json"),
        ("predict", run.path, *test_paths, "--json", "--amp"),
    )
    assert [status for status, _, _ in results] == [0] * 3, results
    assert not re.search("without a CUDA graph|is not used|is skipped|The CPU", str(results))
    assert (run.read_summary()["device"], run.read_summary()["dtype"]) == ("cuda", "bfloat16")
    assert counts["replay"] >= 4 and all(counts[name] for name in EXPECTED_COUNTS[recipe]), counts
    scores = run.read_model_scores()
    np.testing.assert_array_equal(read_scores(tmp_path / "scores.json").logits, scores.logits)

    cpu_probabilities = read_probabilities(run_command("predict", run.path, *test_paths, "--json", "--device=cpu")[1])
    assert_same_scores(scores.probabilities, cpu_probabilities)
    assert_same_scores(read_probabilities(results[2][1]), cpu_probabilities)
    assert run_command(*create_train_command(recipe, videos, cpu_run.path, "--device=cpu"))[0] == 0
    losses = [[row["train_loss"] for row in each.read_metrics()] for each in (run, cpu_run)]
    np.testing.assert_allclose(*losses, rtol=LOSS_TOLERANCES[recipe])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["vjepa2", "xclip_vision_model"])
def test_an_encoder_is_fine_tuned_whole_and_scores_as_on_the_cpu(model_type, generated_videos, tmp_path, run_command):
    write_encoder(tmp_path / "encoder", model_type, num_hidden_layers=1)
    run, test_paths = RunDirectory(tmp_path / "run"), sorted(generated_videos.glob("test/*/*"))
    settings = "data.segments=2", "data.resize=16,16", "data.holdout=0.2", "train.batch_size=2", "train.epochs=2"
    arguments = "--config=finetune", "--data", generated_videos, "--out", run.path
    results, counts = run_simulated(
        ("train", *arguments, f"model.backbone={tmp_path / 'encoder'}", "model.layers=1", *settings),
        ("predict", run.path, *test_paths, "--json"),
    )
    assert [status for status, _, _ in results] == [0] * 2, results
    assert not re.search("without a CUDA graph|is not used|is skipped|The CPU", str(results))
    assert counts["replay"] >= 4 and counts["dali_run"], counts
    assert "network.backbone.patch_embedding.weight" in read_tensors(run.get_checkpoint_path("rgb"), "checkpoint")[0]
    probabilities = run.read_model_scores().probabilities
    np.testing.assert_allclose(read_probabilities(results[1][1]), probabilities, atol=1e-5)
    output = run_command("predict", run.path, *test_paths, "--json", "--device=cpu", "--kernels=reference")[1]
    assert_same_scores(probabilities, read_probabilities(output))


def test_flow_writes_the_cpus_images_with_the_cuda_kernel(tmp_path, run_command):
    video = write_video(tmp_path / "video.avi", 3, size=(32, 24))
    results, counts = run_simulated(("flow", video, "-b=4", "-o", tmp_path / "gpu"), emulates_tvl1=True)
    assert results[0][0] == 0 and counts["tvl1_solve"]
    assert run_command("flow", video, "-b=4", "-o", tmp_path / "cpu", "--device=cpu")[0] == 0
    actual, expected = (
        np.array([Image.open(path) for path in sorted((tmp_path / name).rglob("*.jpg"))], float)
        for name in ("gpu", "cpu")
    )
    assert len(actual) == 4 and np.abs(expected - 128).mean() > 20 and np.abs(actual - expected).mean() < 1


@pytest.fixture
def predict_command(tmp_path):
    return "predict", save_tiny_model(tmp_path / "run"), write_video(tmp_path / "video.avi")


def test_an_old_driver_falls_back_to_the_cpu_or_is_an_error(predict_command):
    (automatic, explicit), counts = run_simulated(
        predict_command, (*predict_command, "--device=cuda"), driver_version=(10, 2)
    )
    assert automatic[0] == 0 and re.search(r"Running on the CPU.*supports 10\.2.*Update", automatic[2]) and not counts
    assert explicit[0] == 2 and "--device cuda is not available" in explicit[2]


@pytest.mark.parametrize(
    ("fault", "message"), [({"is_busy": True}, "could not be opened"), ({"memory_bytes": 1000}, "memory")]
)
def test_a_busy_or_full_gpu_is_an_error_in_every_command(fault, message, predict_command, generated_videos, tmp_path):
    results, _ = run_simulated(
        create_train_command("mcn", generated_videos, tmp_path / "trained"),
        ("evaluate", predict_command[1], "--data", generated_videos),
        predict_command,
        ("flow", predict_command[2], "-o", tmp_path / "flow"),
        **fault,
    )
    assert [(status, message in stderr) for status, _, stderr in results] == [(2, True)] * 4, results


def test_a_batch_that_does_not_fit_names_settings_that_do(generated_videos, tmp_path):
    overrides = "--kernels=reference", "data.backend=cpu", "data.resize=96,96", "data.crop=96", "train.batch_size=8"
    command = create_train_command("mcn", generated_videos, tmp_path, *overrides)
    ((status, _, stderr),), _ = run_simulated(command, memory_bytes=16 << 20)
    assert status == 2 and re.search(r"[124] at a time fit: add train.accumulate=", stderr), stderr


@pytest.mark.parametrize("is_limit_reported", [True, False])
def test_frames_too_small_for_nvdec_are_decoded_on_the_cpu(is_limit_reported, generated_videos, tmp_path):
    overrides = "--kernels=reference", "data.backend=dali", "train.epochs=1", "train.batch_size=9"
    ((status, _, stderr),), counts = run_simulated(
        create_train_command("mcn", generated_videos, tmp_path, *overrides),
        nvdec_min_side=128,
        nvdec_reported_min_side=128 if is_limit_reported else 16,
    )
    assert status == 0 and "Skipping" not in stderr and counts["dali_run"]
    assert stderr.count("The CPU decodes 48x48 mpeg4 videos") == bool(counts["nvdec_clip"]) == (not is_limit_reported)


def test_the_simulator_detects_planted_bugs_and_passes_the_graph_tests():
    paths = "tests/devices/simulator/planted_bugs.py", "tests/training/step"
    selection = "-m", "gpu", "-k", "not two_processes and not scoring_graphs"
    process, _ = run_python(["-m", "pytest", "-q", "-p", "no:cacheprovider", *selection, *paths])
    assert process.returncode == 0 and "skipped" not in process.stdout, process.stdout


def test_only_the_devices_package_creates_streams_events_graphs_and_pinned_memory():
    pattern = r"torch\.cuda\.(Stream|Event|CUDAGraph|graph|\w*stream)\(|pin_memory|\.record_stream\("
    paths = [path for path in Path(fastvar.__file__).parent.rglob("*.py") if re.search(pattern, path.read_text())]
    assert {path.parent.name for path in paths} == {"devices"}, paths
