"""`export --preprocess`."""

import json
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastvar
from fastvar.config.data import DataConfig
from fastvar.data.loader import read_test_clips
from fastvar.inference.onnx_export import model_file
from fastvar.inference.onnx_export.preprocessing import preprocess_frames
from fastvar.inference.recognizer import Recognizer
from fastvar.inference.scoring import read_stream_clips
from fastvar.inference.timeline_model import create_timeline_model
from fastvar.models import encoder_probe
from fastvar.models.encoders.pooling import pool_tokens
from fastvar.models.registry import get_model_spec
from fastvar.runs.model_file import StoredModel, StoredTimeline, build_stream, save_model
from fastvar.streams.novelty import fit_novelty_detector
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from fastvar.structures.timeline import TimelineSettings
from fastvar.video.source import ArraySource
from tests.docs.pages import ROOT, parse_examples
from tests.tiny_encoders import write_encoder
from tests.tiny_models import CLASSES, create_tiny_model, create_tiny_stream
from tests.videos import make_moving_frames, write_video

VIDEOS = [
    make_moving_frames(count, seed=seed, size=size)
    for seed, (count, size) in enumerate([(1, (64, 48)), (3, (21, 90)), (17, (131, 50)), (40, (24, 20))])
]


@pytest.fixture
def export_model(tmp_path, run_command):
    """A function that saves a model and exports it, and returns the session, its metadata and the notices."""

    def export(stored_model, *arguments):
        save_model(tmp_path / "model.safetensors", stored_model)
        path = tmp_path / "model.onnx"
        status, printed, notices = run_command("export", tmp_path, "--preprocess", "--out", path, *arguments)
        assert (status, printed) == (0, f"{path}\n"), notices
        assert b"fastvar/" not in path.read_bytes()  # no local paths
        onnx.checker.check_model(path, full_check=True)
        assert {opset.domain for opset in onnx.load(path).opset_import} == {""}
        session = onnxruntime.InferenceSession(path)
        metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
        return session, metadata, notices

    return export


def assert_matches_predict(session, model, output_name="probabilities"):
    expected = np.array([list(model.predict(frames).probabilities.values()) for frames in VIDEOS])
    assert np.ptp(expected, axis=0).max() > 2e-3  # or one video could pass for another
    actual = [session.run([output_name], {"frames": frames})[0] for frames in VIDEOS]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def create_encoder_stream(directory, model_type, weight, motion_crop=0, **data):
    write_encoder(directory, model_type)
    config = get_model_spec("probe").create_options(backbone=str(directory), layers=[1, 2], motion_crop=motion_crop)
    torch.manual_seed(0)
    stream = build_stream(config, DataConfig(**data), len(CLASSES))
    stream.weight = weight
    return stream


@given(
    shape=st.tuples(st.integers(1, 30), st.integers(1, 70), st.integers(1, 70)),
    config=st.builds(
        DataConfig,
        segments=st.integers(1, 9),
        sampling=st.sampled_from(["segments", "interval"]),
        resize=st.sampled_from([(40, 24), (24, 24)]),
        crop=st.sampled_from([16, 24, (24, 10), (9, 20)]),
        keep_aspect=st.booleans(),
        flip=st.booleans(),
        test_views=st.sampled_from([1, 10]),
    )
    | st.builds(DataConfig, scales=st.just(()), crop=st.sampled_from([16, (30, 8)]), keep_aspect=st.booleans()),
    normalization=st.builds(Normalization, st.just((90.0, 110.0, 130.0)), st.just((50.0,)), st.booleans()),
)
def test_preprocessing_matches_the_clip_reader(shape, config, normalization):
    frames = torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = read_test_clips(ArraySource(frames), config, normalization, torch.device("cpu"), torch.float32)
    torch.testing.assert_close(preprocess_frames(frames, config, normalization), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mcn", {"test_views": 10}),
        ("mdf", {}),
        pytest.param("probe", {"backbone": "test_convnext"}, marks=pytest.mark.slow),
        pytest.param("mcn", {"backbone": "bninception"}, marks=pytest.mark.slow),
    ],
)
def test_frames_of_any_size_match_predict(export_model, tmp_path, monkeypatch, name, settings):
    monkeypatch.delattr(model_file, "trace_symbolically")  # it takes seconds
    session, metadata, notices = export_model(create_tiny_model(name, **settings))
    assert_matches_predict(session, fastvar.load(tmp_path, "cpu"))
    assert [(node.name, node.type) for node in session.get_inputs()] == [("frames", "tensor(uint8)")]
    assert [(node.name, node.shape) for node in session.get_outputs()] == [("probabilities", [3]), ("logits", [3])]
    assert (metadata["classes"], metadata["omitted_streams"], notices) == (list(CLASSES), [], "")


def test_encoder_streams_are_fused_and_detect_unfamiliar_footage(export_model, tmp_path, monkeypatch):
    monkeypatch.delattr(model_file, "trace_symbolically")
    streams = {
        "rgb": create_encoder_stream(tmp_path / "a", "xclip_vision_model", 0.6, segments=6, crop=(40, 24), scales=()),
        "motion": create_encoder_stream(tmp_path / "b", "vjepa2", 1.7, 32, segments=5, crop=(48, 40), keep_aspect=True),
        "flow": create_tiny_stream("flow"),
    }
    streams["flow"].weight = 0
    stored_model = StoredModel(list(CLASSES), streams)
    motion_model = Recognizer(stored_model.select_stream("motion"))
    streams["motion"].network.eval()
    features = torch.stack([motion_model.embed(make_moving_frames(5, seed=seed)) for seed in range(20)])
    samples = [Sample(tmp_path / str(index), index % 3, str(index)) for index in range(len(features))]
    black_frames = np.zeros((5, 30, 40, 3), np.uint8)
    streams["motion"].novelty_detector = fit_novelty_detector(
        features, samples, 1, motion_model.embed(black_frames)[None]
    )

    session, metadata, notices = export_model(stored_model)
    model = fastvar.load(tmp_path, "cpu", kernels="reference")
    assert_matches_predict(session, model)
    assert (list(metadata["preprocessing"]), metadata["omitted_streams"], notices) == (["rgb", "motion"], [], "")
    for frames, is_unfamiliar in ((make_moving_frames(5), False), (black_frames, True)):
        (novelty,) = session.run(["novelty"], {"frames": frames})
        assert (novelty > metadata["novelty_threshold"]) == (model.predict(frames).label is None) == is_unfamiliar
    matrices = [
        tensor for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer if "qkv.weight" in tensor.name
    ]
    assert [tensor.data_type for tensor in matrices] == 6 * [onnx.TensorProto.FLOAT16]


def test_documented_example_matches_predict_without_fastvar(export_model, tmp_path):
    stored_model = create_tiny_model("htsnet")  # as from the default recipe: two RGB streams, and flow without weight
    stored_model.streams["motion"] = create_tiny_stream("mcn", seed=1, segments=6, crop=24, scales=())
    stored_model.streams["flow"].weight = 0
    export_model(stored_model)
    video = write_video(tmp_path / "clip.mp4", 20)
    example = next(example.text for example in parse_examples(ROOT / "docs/export.md") if example.language == "python")
    assert len([line for line in example.splitlines() if line]) <= 10
    program = f"import sys; sys.modules.update(fastvar=None, torch=None)\n{example}"
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True, text=True)
    (label, confidence), expected = printed.stdout.split(), fastvar.load(tmp_path, "cpu").predict(video)
    assert (label, float(confidence)) == (expected.label, pytest.approx(expected.confidence, abs=5e-3))


def test_fitted_timeline_adds_its_heads_and_thresholds(export_model, tmp_path):
    stored_model, classes = create_tiny_model(), (*CLASSES, "background")
    stream = stored_model.streams["rgb"]
    window_stream = stream.replace_head(torch.nn.Linear(stream.network.head.in_features, len(classes)).state_dict())
    window_stream.weight = 9.0
    settings = TimelineSettings(classes, 3.0, 1.5, "background", 0.1, (0.6, 0.7, 0.8, 0.0))
    stored_model.timeline = StoredTimeline(settings, {"rgb": window_stream})
    session, metadata, _ = export_model(stored_model)
    model, timeline = fastvar.load(tmp_path, "cpu"), metadata["timeline"]
    assert_matches_predict(session, model)
    assert_matches_predict(session, Recognizer(create_timeline_model(model.stored_model)[0]), timeline["output"])
    assert (timeline["classes"], timeline["window_seconds"]) == (list(classes), 3.0)
    assert timeline["start_thresholds"] == [0.6, 0.7, 0.8, 0.0]


def test_motion_crop_also_exports_without_preprocessing(tmp_path, run_command):
    stream = create_encoder_stream(tmp_path / "encoder", "vjepa2", 1, 32, segments=4, crop=(48, 40))
    save_model(tmp_path / "model.safetensors", StoredModel(list(CLASSES), {"motion": stream}))
    assert run_command("export", tmp_path, "--out", tmp_path / "model.onnx")[0] == 0
    clips = torch.cat([read_stream_clips(stream, ArraySource(frames)) for frames in VIDEOS[1:]]).contiguous()
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], {"clips": clips.numpy()})
    model = fastvar.load(tmp_path, "cpu", kernels="reference")
    expected = [list(model.predict(frames).probabilities.values()) for frames in VIDEOS[1:]]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("rgb_weight", [0.7, 0])
def test_omitted_flow_stream_is_reported(export_model, tmp_path, rgb_weight):
    stored_model = create_tiny_model("htsnet")
    stored_model.streams["rgb"].weight = rgb_weight
    session, metadata, notices = export_model(stored_model)
    assert "leaves out flow (fusion weight 1.9)" in notices and "80.0% for rgb alone" in notices
    assert metadata["omitted_streams"] == ["flow"]
    assert_matches_predict(session, fastvar.load(tmp_path, "cpu", stream="rgb"))


@pytest.mark.slow
def test_unsupported_operator_selects_the_symbolic_tracer(export_model, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_probe, "pool_tokens", lambda layers: pool_tokens(layers).asinh())
    monkeypatch.setattr(model_file, "trace_symbolically", trace := Mock(wraps=model_file.trace_symbolically))
    data = {"segments": 4, "resize": (16, 16), "crop": 16, "keep_aspect": True}
    stream = create_encoder_stream(tmp_path / "encoder", "vjepa2", 1, 32, **data)
    session, _, _ = export_model(StoredModel(list(CLASSES), {"rgb": stream}))
    assert_matches_predict(session, fastvar.load(tmp_path, "cpu", kernels="reference"))
    assert trace.call_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["videomae", "vivit", "timesformer"])
def test_transformers_encoder_matches_predict(export_model, tmp_path, model_type):
    stream = create_encoder_stream(tmp_path / "encoder", model_type, 1, segments=4, resize=(40, 36), crop=32)
    session, _, _ = export_model(StoredModel(list(CLASSES), {"rgb": stream}))
    assert_matches_predict(session, fastvar.load(tmp_path, "cpu", kernels="reference"))


@pytest.mark.parametrize(("name", "message"), [("flow", "needs an RGB stream"), ("mcn", "at most 2 GiB")])
def test_impossible_export_writes_nothing(tmp_path, run_command, monkeypatch, name, message):
    monkeypatch.setattr(model_file, "MAX_WEIGHT_BYTES", 1000)
    save_model(tmp_path / "model.safetensors", create_tiny_model(name))
    status, _, errors = run_command("export", tmp_path, "--preprocess", "--out", tmp_path / "model.onnx")
    assert status == 2 and message in errors and not (tmp_path / "model.onnx").exists()
