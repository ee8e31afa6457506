import pytest
import timm
import torch

from fastvar import create_model
from fastvar.config.model import BackboneModelConfig
from fastvar.models.backbones import factory
from fastvar.models.registry import get_model_spec


def test_fused_backbones_have_the_normalization_of_their_timm_tags():
    configs = [
        BackboneModelConfig(name="mcn", backbone=name) for name in timm.list_pretrained(["resnet*", "convnext*"])
    ]
    fused = [config for config in configs if factory.get_backbone_type(config) is not factory.TimmBackbone]
    assert "resnet34.ra4_e3600_r224_in1k" in [config.backbone for config in fused]
    for config in fused:
        actual, expected = factory.get_rgb_normalization(config), factory.get_timm_normalization(config.backbone)
        assert actual.mean + actual.std == pytest.approx(expected.mean + expected.std), config.backbone


@pytest.mark.parametrize("is_file", [False, True])
def test_every_input_convolution_is_widened_for_flow(tmp_path, monkeypatch, is_file):
    weights = factory.TimmBackbone("repvgg_a0", 3).state_dict()
    monkeypatch.setattr(factory, "fetch_timm_weights", lambda name: weights)
    torch.save({key.removeprefix("net."): value for key, value in weights.items()}, tmp_path / "w.pth")
    state = create_model(
        "flow", 2, str(tmp_path / "w.pth") if is_file else True, backbone="repvgg_a0"
    ).backbone.state_dict()
    keys = [key for key, value in weights.items() if value.dim() == 4 and value.shape[1] == 3]
    assert len(keys) == 2
    for key in keys:
        torch.testing.assert_close(state[key], weights[key].mean(1, keepdim=True).expand(-1, 10, -1, -1))


def test_images_are_resized_for_a_fixed_size_backbone():
    backbone, images = factory.TimmBackbone("maxvit_pico_rw_256", 3), torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        assert backbone(images)[1].shape[2:] == (8, 8)
    assert all(module.training for module in backbone.modules())
    assert backbone.net.stem.norm1.num_batches_tracked == 1


@pytest.mark.parametrize("name", ["mcn", "flow"])
@pytest.mark.parametrize(
    ("pretrained", "expected"), [(True, "resnet18.tv_in1k"), (False, "bninception"), ("eco.pth", "bninception")]
)
def test_auto_backbone_is_bn_inception_unless_it_needs_imagenet_weights(name, pretrained, expected):
    config = get_model_spec(name).create_options(pretrained=pretrained)
    resolved = config.resolve_auto("cpu", None)
    assert factory.get_backbone_name(config) == factory.get_backbone_name(resolved) == expected
    assert resolved.backbone == (expected if pretrained is True else "auto")  # as 0.3.0's runs store it
