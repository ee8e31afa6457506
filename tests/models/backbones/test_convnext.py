import pytest
import timm
import torch
from safetensors.torch import save_file

import fastvar
from fastvar.models.backbones import factory
from fastvar.models.backbones.convnext import ConvNeXt
from fastvar.models.backbones.factory import TimmBackbone
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.dispatch import set_kernels

NAME = "convnext_tiny.fb_in22k"


@pytest.fixture(scope="module")
def timm_model():
    """With layer scales large enough for every block to matter."""
    torch.manual_seed(0)
    return timm.create_model(NAME, num_classes=3, ls_init_value=1.0).eval()


@pytest.fixture(scope="module")
def images():
    return torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("model", "stage"), [("probe", 2), ("mcn", 1)])
def test_hub_weights_reproduce_timm_feature_maps(model, stage, timm_model, images, monkeypatch):
    monkeypatch.setattr(factory, "fetch_hub_weights", lambda name: {NAME: timm_model.state_dict()}[name])
    backbone = fastvar.create_model(model, backbone=NAME, pretrained=True, width=0.125).backbone
    assert isinstance(backbone, ConvNeXt)
    with torch.no_grad():
        expected = timm_model.forward_intermediates(images, indices=[stage, 3], intermediates_only=True)
        assert [maps.shape[1] for maps in expected] == [backbone.tap_channels, backbone.channels]
        for kernels, amp, tolerance in [("fused", False, 1e-5), ("reference", False, 1e-5), ("fused", True, 3e-2)]:
            set_kernels(backbone, kernels)
            with torch.autocast("cpu", enabled=amp):
                assert max(map(compute_relative_error, backbone(images), expected)) < tolerance


def test_state_dict_matches_timm():
    with torch.device("meta"):
        networks = ConvNeXt("convnext_tiny"), TimmBackbone(NAME, 3)
    actual_keys, expected_keys = ([(key, value.shape) for key, value in net.state_dict().items()] for net in networks)
    assert actual_keys == expected_keys


def test_local_file_loads_like_hub_weights(timm_model, images, tmp_path):
    save_file(timm_model.state_dict(), tmp_path / "model.safetensors")
    probe = fastvar.create_model("probe", 4, pretrained=str(tmp_path / "model.safetensors"))
    assert compute_relative_error(probe.backbone(images)[1], timm_model.forward_features(images)) < 1e-5


def test_all_parameters_receive_gradients(images):
    network = ConvNeXt("convnext_tiny")
    sum(maps.square().mean() for maps in network(images[:1, :, :32, :32])).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in network.parameters())
