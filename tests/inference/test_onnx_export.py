import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import fastvar
from fastvar.inference.scoring import read_stream_clips
from fastvar.structures.samples import Sample
from fastvar.video.factory import open_video
from tests.tiny_models import CLASSES, create_tiny_model, save_tiny_model, write_run
from tests.videos import make_moving_frames, write_class_directories, write_video


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    return [
        write_video(directory / f"{seed}.avi", make_moving_frames(seed=seed, step=(3 * seed - 3, 1)))
        for seed in range(3)
    ]


@pytest.mark.parametrize(
    ("name", "settings", "stream", "inputs"),
    [
        pytest.param("mcn", {"backbone": "bninception"}, None, ["clips"], marks=pytest.mark.slow),
        pytest.param("flow", {"test_views": 1}, None, ["clips"], marks=pytest.mark.slow),
        ("mdf", {}, None, ["clips"]),
        ("flow", {"echoes": True, "test_views": 1}, None, ["clips"]),
        ("probe", {"backbone": "test_convnext"}, None, ["clips"]),
        ("htsnet", {}, None, ["rgb", "flow"]),
        ("htsnet", {}, "rgb", ["clips"]),
    ],
)
def test_onnx_runtime_matches_predict(tmp_path, run_command, videos, name, settings, stream, inputs):
    run, out = save_tiny_model(tmp_path, name, **settings), tmp_path / "out" / "model.onnx"
    status, printed, notices = run_command("export", run, "--out", out, *(["--stream", stream] if stream else []))
    assert (status, printed) == (0, f"{out}\n")
    assert ("80.0%, against 87.5% for all streams (-7.5 points)" in notices) == bool(stream)
    assert [file.name for file in out.parent.iterdir()] == ["model.onnx"]
    assert b"fastvar/models" not in out.read_bytes()  # no local paths
    graph = onnx.load(out)
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""}

    session, model = onnxruntime.InferenceSession(out), fastvar.load(run, "cpu", stream=stream)
    streams = dict(zip(inputs, model.stored_model.streams.values(), strict=True))
    expected = np.array([list(model.predict(video).probabilities.values()) for video in videos])
    assert np.ptp(expected, axis=0).max() > 2e-3  # or one video could pass for another
    for count in (1, 3):
        sources = [open_video(Sample(video)) for video in videos[:count]]
        feed = {
            key: torch.cat([read_stream_clips(input_stream, video) for video in sources]).numpy()
            for key, input_stream in streams.items()
        }
        probabilities, logits = session.run(["probabilities", "logits"], feed)
        np.testing.assert_allclose(probabilities, expected[:count], atol=1e-4)
        np.testing.assert_allclose(torch.from_numpy(logits).softmax(1), probabilities, atol=1e-6)

    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == list(CLASSES) and metadata["fastvar_format"] == 1
    for node, (key, input_stream) in zip(session.get_inputs(), streams.items(), strict=True):
        described = metadata["preprocessing"][key]
        assert node.name == key and isinstance(node.shape[0], str) and node.shape[1:] == described["shape"]
        assert (tuple(described["mean"]), described["bgr"]) == (
            input_stream.normalization.mean,
            input_stream.normalization.bgr,
        )


@pytest.mark.slow
def test_onnx_input_accepts_the_loader_output(tmp_path, run_command):
    data, run = write_class_directories(tmp_path / "videos", CLASSES), write_run(tmp_path / "run", [tmp_path / "v.avi"])
    assert run_command("export", run, "--out", tmp_path / "model.onnx")[0] == 0
    session, network = onnxruntime.InferenceSession(tmp_path / "model.onnx"), create_tiny_model().streams["rgb"].network
    clips, _ = next(iter(fastvar.loader(data, run / "config.yaml", "test", device="cpu")))
    expected = network(clips).softmax(1).detach()
    np.testing.assert_allclose(session.run(None, {"clips": clips.numpy()})[0], expected, atol=1e-4)


def test_export_errors_preserve_existing_files(tmp_path, run_command):
    file = save_tiny_model(tmp_path) / "model.safetensors"
    before = file.read_bytes()
    for arguments, message in (
        (["--out", file], "is not an ONNX file"),
        (["--out", tmp_path / "flow.onnx", "--stream", "flow"], "no flow stream"),
    ):
        status, _, error = run_command("export", tmp_path, *arguments)
        assert status == 2 and message in error
    assert file.read_bytes() == before and list(tmp_path.iterdir()) == [file]
