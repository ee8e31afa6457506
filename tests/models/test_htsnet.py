import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fastvar
from fastvar.models.backbones import factory
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.dispatch import set_kernels


def create_meta_model(name, **settings):
    with torch.device("meta"):
        return fastvar.create_model(name, kernels="reference", **settings)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "settings", "parameters"),
    [
        ("mcn", {}, 42_618_117),
        ("mcn", {"shortcut": "conv"}, 47_042_565),
        ("mcn", {"use_3d": False}, 10_373_765),
        ("mcn", {"backbone": "resnet18"}, 43_485_157),
        ("mcn", {"backbone": "resnet50"}, 56_008_677),
        ("flow", {}, 10_395_717),
        ("flow", {"flow_length": 10}, 10_427_077),
    ],
)
def test_models_have_expected_parameter_counts(name, settings, parameters):
    assert count_parameters(create_meta_model(name, **settings)) == parameters


@pytest.mark.parametrize(("frames", "steps"), [(1, 1), (4, 1), (16, 4), (20, 5)])
def test_mcn_outputs_expected_shapes(frames, steps):
    model = create_meta_model("mcn")
    clips = torch.empty(2, frames, 3, 224, 224, device="meta")
    tap, final = model.backbone(clips[0])
    assert (tap.shape, final.shape) == ((frames, 96, 28, 28), (frames, 1024, 7, 7))
    assert model.net3d(tap, frames).shape == (1, 512, steps, 7, 7)
    assert model(clips).shape == (2, 101)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("mcn", {}), ("mcn", {"backbone": "resnet50", "shortcut": "conv"}), ("flow", {"backbone": "resnet18"})],
)
def test_fused_kernels_compute_the_reference_function(name, settings, training):
    torch.manual_seed(0)
    no_dropout = {"dropout": 0} if name == "flow" else {"dropout_2d": 0, "dropout_3d": 0}
    model = fastvar.create_model(name, 5, width=0.125, **no_dropout, **settings).train(training)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    reference = copy.deepcopy(model).double()
    set_kernels(reference, "reference")
    clips = torch.randn(3, 3, 10 if name == "flow" else 3, 64, 64)
    results = []
    for network, inputs in ((model, clips), (reference, clips.double())):
        logits = network(inputs)
        logits.square().sum().backward()
        gradients = torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
        results.append((logits, gradients, torch.cat([buffer.flatten() for buffer in network.buffers()])))
    # A ReLU that flips on a rounding error moves the gradients of so small a batch by much more than it.
    for actual, expected, tolerance in zip(*results, (1e-3, 2e-2, 1e-4), strict=True):
        assert compute_relative_error(actual, expected) < tolerance


def test_only_the_3d_network_depends_on_frame_order():
    torch.manual_seed(0)
    clips = torch.randn(2, 4, 3, 32, 32)
    for use_3d in (False, True):
        model = fastvar.create_model("mcn", 5, width=0.125, use_3d=use_3d).eval()
        assert (compute_relative_error(model(clips.flip(1)), model(clips)) > 1e-3) == use_3d


def test_resnet_matches_timm():
    import timm

    timm_model = timm.create_model("resnet50", features_only=True, out_indices=(2, 4), zero_init_last=False).eval()
    resnet = factory.ResNet("resnet50").eval()
    resnet.load_state_dict(timm_model.state_dict())
    images = torch.randn(1, 3, 64, 64)
    assert max(compute_relative_error(*pair) for pair in zip(resnet(images), timm_model(images), strict=True)) < 1e-4


def test_timm_backbone_runs_and_an_unknown_one_is_rejected():
    model = fastvar.create_model("mcn", 3, backbone="mobilenetv3_small_050", width=0.125)
    assert model(torch.randn(2, 2, 3, 64, 64)).shape == (2, 3)
    with pytest.raises(fastvar.UserError, match="resnet81"):
        fastvar.create_model("mcn", backbone="resnet81")


def test_missing_weights_are_never_replaced_by_random_ones(monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: 1 / 0)
    with pytest.raises(fastvar.UserError, match=r"model\.pretrained=false"):
        fastvar.create_model("mcn", pretrained=True)


def test_pretrained_flow_stream_averages_color_filters_and_freezes_later_norms(monkeypatch):
    weights = factory.ResNet("resnet18").state_dict()
    monkeypatch.setattr(factory, "fetch_hub_weights", lambda name: weights)
    model = fastvar.create_model("flow", pretrained=True, backbone="resnet18").eval().train()
    torch.testing.assert_close(model.first_convolution.weight[:, 7], weights["conv1.weight"].mean(1))
    first, later = model.backbone.bn1, model.backbone.layer1[0].bn1
    assert (first.training, first.weight.requires_grad) == (True, True)
    assert (later.training, later.weight.requires_grad) == (False, False)
    assert fastvar.create_model("flow", backbone="resnet18").backbone.layer1[0].bn1.training


def test_bn_inception_rejects_sides_not_divisible_by_32():
    with pytest.raises(fastvar.UserError, match="112×112"):
        create_meta_model("mcn")(torch.empty(1, 2, 3, 112, 112, device="meta"))


@pytest.mark.parametrize("name", ["mcn", "flow"])
def test_model_traces_on_a_fake_gpu(name):
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        logits = fastvar.create_model(name, width=0.125)(torch.empty(2, 3, 3 if name == "mcn" else 10, 64, 64))
    assert (logits.device.type, logits.shape) == ("cuda", (2, 101))


def test_model_compiles_as_one_graph():
    torch.manual_seed(0)
    model = fastvar.create_model("mcn", 3, backbone="resnet18", width=0.125, dropout_2d=0, dropout_3d=0)
    clips = torch.randn(2, 2, 3, 64, 64)
    gradients = [
        torch.autograd.grad(network(clips).square().sum(), model.first_convolution.weight)[0]
        for network in (torch.compile(model, backend="aot_eager", fullgraph=True), model)
    ]
    assert compute_relative_error(*gradients) < 1e-3


@pytest.mark.parametrize(("backbone", "compiled"), [("auto", False), ("resnet18", False), ("resnet18", True)])
def test_inference_matches_the_reference(backbone, compiled):
    torch.manual_seed(0)
    model, clips = fastvar.create_model("mcn", 3, backbone=backbone, width=0.25), torch.randn(2, 4, 3, 64, 64)
    with torch.no_grad():
        model(clips)  # moves the running statistics
        reference = copy.deepcopy(model.eval())
        set_kernels(reference, "reference")
        network = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        assert compute_relative_error(network(clips), reference(clips)) < 1e-4
