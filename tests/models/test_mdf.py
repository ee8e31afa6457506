import copy
import json

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain_mdf import PlainMD3DCNN, PlainMDF
from fastvar import create_model
from fastvar.models import mdf
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.dispatch import set_kernels
from fastvar.utils.errors import UserError


def create_small_mdf(size=32, **settings):
    torch.manual_seed(0)
    return create_model("mdf", 5, size=size, width=1 / 8, **settings)


def create_reference_mdf(**settings):
    with torch.device("meta"):
        return create_model("mdf", 101, **settings)


def count_parameters(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def disable_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


@pytest.mark.parametrize(
    ("settings", "parameters", "gmac"),
    [
        ({}, 147_727_741, 336.08),
        ({"motion": "sd3d"}, 146_239_357, 320.12),
        ({"lstms": ("z", "f6", "p")}, 143_889_091, 336.02),
    ],
)
def test_mdf_has_expected_parameter_and_mac_counts(settings, parameters, gmac):
    model = create_reference_mdf(**settings)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        assert model(torch.empty(1, 17, 3, 224, 224, device="meta")).shape == (1, 101)
    assert count_parameters(model) == parameters
    assert counter.get_total_flops() / 2e9 == pytest.approx(gmac, abs=0.006)


def test_submodules_have_expected_parameter_counts():
    model = create_reference_mdf()
    reductions, filters = (
        count_parameters(*(getattr(level, part) for level in model.levels)) for part in ("reduction", "md3d")
    )
    assert count_parameters(model.backbone) == 14_714_688
    assert (reductions, filters, count_parameters(model.levels) - reductions - filters) == (164_224, 15_552, 4_790_016)
    assert (count_parameters(model.fusion), count_parameters(model.attention_keys, model.attention_scores)) == (
        8_847_872,
        295_041,
    )
    assert (count_parameters(model.f6), count_parameters(model.f7)) == (102_764_544, 2_101_248)
    assert (count_parameters(model.lstms), count_parameters(model.last_lstm, model.head)) == (13_819_224, 215_332)


def test_levels_output_expected_shapes():
    model, shapes = create_reference_mdf(), []
    for level in model.levels:
        level.register_forward_hook(lambda _, inputs, out: shapes.append((*inputs[0].shape[:3], *out.shape[:3])))
    assert model.attention(torch.empty(1, 17, 3, 224, 224, device="meta")).shape == (1, 16, 7, 7)
    taps = [(64, 112, 56), (128, 56, 28), (256, 28, 14), (512, 14, 14), (512, 14, 14)]
    assert shapes == [(17, channels, side, 16, 128, output_side) for channels, side, output_side in taps]


@pytest.mark.parametrize("settings", [{}, {"motion": "sd3d", "lstms": ("f7", "z")}, {"lstms": ("f6",)}])
def test_kernels_give_the_reference_logits_gradients_and_statistics(settings):
    model = disable_dropout(create_small_mdf(64, **settings))
    reference = copy.deepcopy(model).double()
    set_kernels(reference, "reference")
    clips, labels = torch.randn(2, 4, 3, 64, 64), torch.tensor([1, 3])
    logits = [model(clips), reference(clips.double())]
    for result in logits:
        torch.nn.functional.cross_entropy(result, labels).backward()
    assert compute_relative_error(*logits) < 1e-4
    for (name, actual), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        if name != "attention_scores.bias":  # a softmax ignores it, so its gradient is only rounding
            assert compute_relative_error(actual.grad, expected.grad) < 5e-3, name
    assert max(compute_relative_error(*pair) for pair in zip(model.buffers(), reference.buffers(), strict=True)) < 1e-4


@pytest.mark.parametrize("form", PlainMD3DCNN.FORMS)
def test_benchmark_baseline_computes_the_same_function(form):
    model = disable_dropout(create_small_mdf(64))
    plain = PlainMDF(model, form)
    clips = torch.randn(2, 3, 3, 64, 64)
    logits = [model(clips), plain(clips)]
    for result in logits:
        result.square().sum().backward()
    assert count_parameters(plain) == count_parameters(model)
    assert compute_relative_error(*logits) < 1e-4
    assert compute_relative_error(model.first_convolution.weight.grad, plain.stages[0][0].weight.grad) < 5e-3


def test_autocast_stays_near_float32_and_keeps_float32_gradients():
    model, clips = create_small_mdf().eval(), torch.randn(2, 3, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(clips)
    logits.sum().backward()
    assert compute_relative_error(logits, model(clips)) < 0.1
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(("frames", "size"), [(2, 32), (5, 96)])
def test_attention_is_a_distribution_for_each_step(frames, size):
    weights = create_small_mdf(size).eval().attention(torch.randn(2, frames, 3, size, size))
    assert weights.shape == (2, frames - 1, size // 32, size // 32)
    torch.testing.assert_close(weights.sum((2, 3)), torch.ones(2, frames - 1))


def test_clips_of_a_batch_do_not_mix():
    model, clips = create_small_mdf().eval(), torch.randn(3, 3, 3, 32, 32)
    assert compute_relative_error(model(clips)[1:2], model(clips[1:2])) < 1e-4


def test_empty_batch_gives_zero_gradients():
    model = create_small_mdf()
    logits = model(torch.empty(0, 3, 3, 32, 32))
    logits.sum().backward()
    assert logits.shape == (0, 5) and not any(parameter.grad.any() for parameter in model.parameters())


def test_pretrained_vgg_matches_timm(monkeypatch):
    import timm

    expected = timm.models.vgg.VGG(timm.models.vgg.cfgs["vgg16"], mlp_ratio=0.001).eval()
    monkeypatch.setattr(mdf, "fetch_hub_weights", lambda name: expected.state_dict())
    actual = create_model("mdf", 5, pretrained=True, size=32, width=1 / 8).backbone
    frames = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        for tap, index in zip(actual(frames), (4, 9, 16, 23, 29), strict=True):
            assert compute_relative_error(tap, expected.features[: index + 1](frames)) < 1e-4


def test_timm_backbone_trains():
    model = create_small_mdf(64, backbone="resnet18")
    model(torch.randn(2, 2, 3, 64, 64)).square().sum().backward()
    assert model.first_convolution.weight.grad.norm() > 0
    assert model.attention(torch.randn(1, 3, 3, 64, 64)).shape == (1, 2, 2, 2)


def test_cuda_branch_traces():
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        model = create_small_mdf()
        logits = model(torch.empty(2, 3, 3, 32, 32))
    assert (logits.shape, logits.device.type) == ((2, 5), "cuda")


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: create_small_mdf(100), "multiple of 32"),
        (lambda: create_small_mdf(lstms=()), "model.lstms"),
        (lambda: create_small_mdf(lstms=("z", "z")), "model.lstms"),
        (lambda: create_small_mdf(motion="md2d"), "model.motion"),
        (lambda: create_small_mdf(backbone="bninception"), "vgg16"),
        (lambda: create_small_mdf(backbone="convnext_atto"), "strides 2 to 32"),
        (lambda: create_small_mdf()(torch.zeros(1, 1, 3, 32, 32)), "N ≥ 2"),
        (lambda: create_small_mdf()(torch.zeros(1, 2, 3, 64, 64)), r"\[B,N,3,32,32\]"),
        (lambda: create_small_mdf(lstms=("z",)).attention(torch.zeros(1, 2, 3, 32, 32)), "no attention"),
    ],
)
def test_mdf_rejects_invalid_settings_and_inputs(invalid_call, message):
    with pytest.raises(UserError, match=message):
        invalid_call()


def test_untrained_features_depend_on_the_clip():
    """With plain Kaiming weights, the LSTMs' states are almost the same for every clip, and training stalls."""
    features = disable_dropout(create_small_mdf(64)).embed(torch.randn(8, 4, 3, 64, 64))
    assert features.var(0).mean() > 0.2 * features.square().mean()


@pytest.mark.slow
def test_small_model_learns_the_demo_from_scratch(run_command, tmp_path):
    assert run_command("train", "--config", "demo-mdf", "--out", tmp_path / "run")[0] == 0
    assert json.loads((tmp_path / "run/summary.json").read_text())["top1"] >= 0.9


def test_first_motion_level_receives_gradient_with_a_pretrained_backbone(monkeypatch):
    torch.manual_seed(0)
    weights = mdf.VGG16().state_dict()
    weights["features.0.weight"] *= 20  # the ImageNet weights give maps with a root mean square of up to 6
    monkeypatch.setattr(mdf, "fetch_hub_weights", lambda name: weights)
    model = create_small_mdf(pretrained=True)
    torch.nn.functional.cross_entropy(model(torch.randn(2, 3, 3, 32, 32)), torch.arange(2)).backward()
    first, *_, last = (torch.nn.utils.get_total_norm([p.grad for p in level.parameters()]) for level in model.levels)
    assert first > 0.01 * last
