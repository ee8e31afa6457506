"""Encoders from transformers, timm and the user."""

import json

import pytest
import timm
import torch
from torch import nn

import fastvar
from fastvar.models.encoders.factory import build_encoder, describe_encoder, load_encoder
from fastvar.models.encoders.hub import read_hub_normalization
from tests.tiny_encoders import write_encoder


def create_clips(*shape):
    return torch.randn(2, shape[0], 3, *shape[1:], generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("model_type", ["videomae", "vivit", "timesformer"])
@torch.no_grad()
def test_transformers_models_give_their_hidden_states_on_a_grid(tmp_path, model_type):
    model, clips = write_encoder(tmp_path, model_type), create_clips(4, 32, 32)
    expected = model(clips, output_hidden_states=True).hidden_states[2]
    encoder = load_encoder(str(tmp_path), [2])
    ((patches, class_tokens),) = encoder(clips)
    assert len(encoder.list_blocks()) == 2
    assert patches.shape == (2, 4 if model_type == "timesformer" else 2, 4, 4, 64)
    tokens = (patches.movedim(1, 3) if model_type == "timesformer" else patches).flatten(1, 3)
    tokens = tokens if class_tokens is None else torch.cat([class_tokens, tokens], 1)
    torch.testing.assert_close(tokens, expected, atol=1e-4, rtol=1e-4)
    # A longer and wider clip is split into groups and center-cropped.
    wide_clips = torch.cat([create_clips(4, 32, 48), nn.functional.pad(clips, (8, 8))], 1)
    torch.testing.assert_close(encoder(wide_clips)[0].patches.chunk(2, 1)[1], patches, atol=1e-4, rtol=1e-4)
    assert encoder(create_clips(3, 20, 17))[0].patches.shape == patches.shape


@torch.no_grad()
def test_timm_vit_matches_timm_at_another_size():
    name, clips = "vit_tiny_patch16_224", create_clips(2, 32, 48)
    encoder = build_encoder(describe_encoder(name), [2], None)
    model = timm.create_model(name, dynamic_img_size=True, depth=2, final_norm=False, num_classes=0).eval()
    model.load_state_dict(encoder.model.state_dict())
    ((patches, class_tokens),) = encoder(clips)
    assert patches.shape == (2, 2, 2, 3, 192)
    tokens = torch.cat([class_tokens[:, :, None], patches.flatten(2, 3)], 2).flatten(0, 1)
    torch.testing.assert_close(tokens, model.forward_features(clips.flatten(0, 1)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"image_mean": [0.5] * 3, "image_std": 0.25}, (127.5, 63.75)),
        ({"do_normalize": False}, (0, 255)),
        ({"do_normalize": False, "offset": True, "rescale_factor": 1 / 127.5}, (127.5, 127.5)),
        ({"video_processor": {"image_mean": [0.2] * 3, "image_std": [0.4] * 3}}, (51, 102)),
    ],
)
def test_normalization_follows_the_preprocessor(tmp_path, settings, expected):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert read_hub_normalization(str(tmp_path)) == tuple(pytest.approx([value] * 3) for value in expected)


@pytest.mark.parametrize("model_type", ["vjepa2", "videomae"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "preprocessor_config.json").unlink(), "has no video_preprocessor_config"),
        (lambda root: (root / "config.json").write_text("{"), "not valid JSON"),
        (lambda root: (root / "config.json").write_text('{"model_type": "bert"}'), "model_type 'bert'"),
        (lambda root: (root / "model.safetensors").write_bytes(b"<html>"), "damaged|did not load"),
        (lambda root: edit_config(root, num_hidden_layers=4), "weights have no tensor"),
        (lambda root: edit_config(root, patch_size=4), "does not match|did not load"),
    ],
)
def test_damaged_directory_is_reported(tmp_path, model_type, damage, message):
    write_encoder(tmp_path, model_type)
    damage(tmp_path)
    with pytest.raises(fastvar.UserError, match=message):
        load_encoder(str(tmp_path))


def edit_config(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_registered_module_must_return_features():
    with pytest.raises(fastvar.UserError, match=r"not shape \[1, 8, 3, 16\]"):
        fastvar.register_encoder("flat", nn.Flatten(3), size=4)
