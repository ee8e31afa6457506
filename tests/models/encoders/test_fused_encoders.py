"""X-CLIP and V-JEPA 2 against transformers."""

import pytest
import torch

from fastvar.models.encoders.factory import load_encoder
from fastvar.ops.dispatch import set_kernels
from fastvar.utils.errors import UserError
from tests.tiny_encoders import write_encoder

pytestmark = pytest.mark.usefixtures("disable_gradients")
TOLERANCES = {"reference": 1e-5, "fused": 0.05}  # the fused layers multiply in 8 bits


@pytest.fixture
def disable_gradients():
    with torch.no_grad():
        yield


def create_clips(frame_count, height, width):
    pixels = torch.randn(2, frame_count, height, width, 3, generator=torch.Generator().manual_seed(0))
    return pixels.movedim(-1, 2)


def assert_tokens_match(encoder, clips, expected_layers):
    for kernels, tolerance in TOLERANCES.items():
        set_kernels(encoder, kernels)
        for (patches, class_tokens), expected in zip(encoder(clips), expected_layers, strict=True):
            actual = patches.flatten(2, 3)
            if class_tokens is not None:
                actual = torch.cat([class_tokens[:, :, None], actual], 2)
            assert (actual - expected.reshape(actual.shape)).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("shape", [(4, 32, 32), (8, 24, 48), (6, 43, 17), (1, 8, 8)])
def test_xclip_matches_transformers(tmp_path, shape):
    model, clips = write_encoder(tmp_path, "xclip_vision_model"), create_clips(*shape)
    groups = []
    for group in clips.split(4, 1):
        for layer in model.encoder.layers:
            layer.num_frames = group.shape[1]
        states = model(group.flatten(0, 1), interpolate_pos_encoding=True, output_hidden_states=True).hidden_states
        groups.append(torch.stack(states).unflatten(1, group.shape[:2]))
    encoder = load_encoder(str(tmp_path), [-1, 1])
    assert_tokens_match(encoder, clips, torch.cat(groups, 2)[[1, 3]])
    assert encoder(clips)[0].patches.shape == (2, shape[0], shape[1] // 8, shape[2] // 8, 64)


@pytest.mark.parametrize(("shape", "qkv_bias"), [((4, 32, 32), True), ((6, 16, 40), False), ((3, 43, 17), True)])
def test_vjepa2_matches_transformers(tmp_path, shape, qkv_bias):
    model, clips = write_encoder(tmp_path, "vjepa2", qkv_bias=qkv_bias), create_clips(*shape)
    grid = (shape[0] + 1) // 2, shape[1] // 8, shape[2] // 8
    hidden = model.encoder.embeddings(torch.cat([clips, clips[:, -1:]], 1)[:, : 2 * grid[0]])
    # transformers derives positions from a square grid, of which these tokens are a part.
    positions = torch.arange(grid[0] * 64).view(-1, 8, 8)[:, : grid[1], : grid[2]].flatten().expand(2, -1)
    expected_layers = []
    for layer in model.encoder.layer[:2]:
        layer.attention.grid_size = 8
        hidden = layer(hidden, positions)[0]
        expected_layers.append(hidden)
    encoder = load_encoder(str(tmp_path), [1, 2])
    assert_tokens_match(encoder, clips, expected_layers)
    assert encoder(clips)[0].patches.shape == (2, *grid, 64)
    assert len(encoder.blocks) == 2


@pytest.mark.parametrize("model_type", ["xclip_vision_model", "vjepa2"])
def test_patch_embedding_keeps_the_contrast_of_a_dark_clip(tmp_path, model_type):
    write_encoder(tmp_path, model_type)
    encoder, clips = load_encoder(str(tmp_path)), 0.02 * create_clips(4, 32, 32) - 2
    actual = encoder.embed_patches(clips)
    set_kernels(encoder, "reference")
    torch.testing.assert_close(actual, encoder.embed_patches(clips), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layers", [[], [0], [4], [-4]])
def test_layers_outside_the_encoder_are_rejected(tmp_path, layers):
    write_encoder(tmp_path, "vjepa2")
    with pytest.raises(UserError, match="layers must list layers from 1 to 3"):
        load_encoder(str(tmp_path), layers)
