import functools
import hashlib
import http.server
import json
import re
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fastvar import UserError, create_model
from fastvar.models.backbones import factory
from fastvar.models.pretrained.state_dict_conversion import load_weights
from fastvar.models.pretrained.weight_files import get_download_path
from tests.tiny_models import create_tiny_model, save_tiny_model

BRANCHES = {
    "1x1": "point",
    "3x3_reduce": "single_reduce",
    "3x3": "single",
    "double_3x3_reduce": "double_reduce",
    "double_3x3_1": "double_1",
    "double_3x3_2": "double_2",
    "pool_proj": "pool_proj",
}


def create_small_model(name="mcn", classes=5, **settings):
    return create_model(name, classes, width=0.125, **settings)


def get_public_layers(model):
    """The model's layers under their public names, written independently of the loader's rules."""
    blocks = {name: getattr(model.backbone, name) for name in ("conv1_7x7_s2", "conv2_3x3_reduce", "conv2_3x3")}
    for number, module in model.backbone.inception.items():
        blocks |= {
            f"inception_{number}_{public_name}": getattr(module, attribute)
            for public_name, attribute in BRANCHES.items()
        }
    layers = {}
    for name, conv_norm in blocks.items():
        layers |= {name: conv_norm.conv, f"{name}_bn": conv_norm.bn} if conv_norm is not None else {}
    assert len(layers) == 2 * 69
    if net := getattr(model, "net3d", None):
        layers |= {"res3a_2": net.res3a.conv2, "res3a_bn": net.res3a.bn}
        for name in ("res3b", "res4a", "res4b", "res5a", "res5b"):
            block = getattr(net, name)
            parts = {"1": block.conv1, "1_bn": block.bn1, "2": block.conv2, "bn": block.bn, "down": block.down}
            layers |= {f"{name}_{part}": layer for part, layer in parts.items() if layer is not None}
    return layers


def make_public_weights(model, prefix="", head="fc", rows=False):
    """Gives the model random values, and returns them as a public checkpoint holds them."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    tensors = {f"{head}.{key}": value for key, value in model.head.state_dict().items()}
    for name, layer in get_public_layers(model).items():
        for key, value in layer.state_dict().items():
            if key != "num_batches_tracked":
                tensors[f"{prefix}{name}.{key}"] = value[None] if rows and name.endswith("_bn") else value
    return tensors


def save_checkpoint(contents, path, **options):
    torch.save(contents, path, **options)
    return str(path)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("prefix", "head", "rows", "wrapped"),
    [
        pytest.param("", "last_linear", False, False, id="Cadene"),
        pytest.param("", "fc", True, False, id="TSN ImageNet, with [1, C] norms"),
        pytest.param("", "fc", False, True, id="Kinetics, under state_dict"),
        pytest.param("module.base_model.", "module.new_fc", False, True, id="trained TSN"),
        pytest.param("base_model.", "new_fc", True, True, id="trained TSN, without the parallel wrapper"),
    ],
)
def test_bn_inception_layouts_load(tmp_path, prefix, head, rows, wrapped):
    source, model = create_small_model(use_3d=False), create_small_model(use_3d=False)
    tensors = make_public_weights(source, prefix, head, rows)
    contents = {"epoch": 3, "arch": "BNInception", "state_dict": tensors} if wrapped else tensors
    result = load_weights(model, save_checkpoint(contents, tmp_path / "w.pth", _use_new_zipfile_serialization=False))
    assert (result.skipped, result.missing) == ([], [])
    assert_same_weights(model, source)


@pytest.fixture
def eco_checkpoint(tmp_path):
    source = create_small_model(shortcut="conv")
    tensors = make_public_weights(source, "module.base_model.", "module.base_model.fc_final")
    return source, save_checkpoint({"state_dict": tensors}, tmp_path / "eco.pth.tar")


def test_eco_full_checkpoint_loads(eco_checkpoint):
    source, path = eco_checkpoint
    assert_same_weights(create_small_model(shortcut="conv", pretrained=path), source)


def test_eco_shortcuts_are_dropped_only_on_request(eco_checkpoint):
    source, path = eco_checkpoint
    with pytest.raises(UserError, match=r"res4a_down.*model.shortcut=conv.*model.discard_shortcuts=true"):
        create_small_model(pretrained=path)
    assert_same_weights(create_small_model(pretrained=path, discard_shortcuts=True).net3d.res5b, source.net3d.res5b)
    assert_same_weights(create_small_model(pretrained=path, use_3d=False).backbone, source.backbone)


def test_eco_lite_reports_missing_keys_and_unfreezes_untrained_norms(tmp_path, capsys):
    source = create_small_model(shortcut="conv")
    tensors = {k: v for k, v in make_public_weights(source).items() if not k.startswith(("inception_4", "inception_5"))}
    tensors |= {"fc.weight": torch.ones(5, 64), "stray.weight": torch.ones(1)}
    path, model = save_checkpoint(tensors, tmp_path / "lite.pth"), create_small_model(shortcut="conv")
    result = load_weights(model, path)
    assert_same_weights(model.net3d, source.net3d)
    assert set(result.skipped) == {"fc.weight", "fc.bias", "stray.weight"}
    assert {"head.bias", "backbone.inception.5b.point.conv.weight"} <= set(result.missing)
    notices = capsys.readouterr().err
    assert "stray.weight" in notices and "backbone.inception.4a" in notices

    modules = create_small_model("flow", pretrained=path).train().backbone.inception
    assert not modules["3a"].point.bn.training and not modules["3a"].point.bn.weight.requires_grad
    assert modules["4a"].point.bn.training and modules["4a"].point.bn.weight.requires_grad


def test_color_filters_are_averaged_for_flow(tmp_path):
    source = create_small_model(use_3d=False)
    flow = create_small_model("flow", pretrained=save_checkpoint(make_public_weights(source), tmp_path / "w.pth"))
    expected = source.first_convolution.weight.mean(1, keepdim=True).expand(-1, 10, -1, -1)
    torch.testing.assert_close(flow.first_convolution.weight, expected)
    assert torch.equal(flow.first_convolution.bias, source.first_convolution.bias)


@pytest.mark.parametrize(
    ("value", "message"),
    [(torch.ones(7), r"has shape \[7\]"), (torch.ones(8, 1), "has shape"), (torch.full([8], torch.nan), "holds NaN")],
)
def test_invalid_tensor_is_reported_and_nothing_is_loaded(tmp_path, value, message):
    tensors = make_public_weights(create_small_model()) | {"inception_3a_1x1_bn.weight": value}
    model = create_small_model()
    before = model.first_convolution.weight.clone()
    with pytest.raises(UserError, match=f"inception_3a_1x1_bn.weight {message}"):
        load_weights(model, save_checkpoint(tensors, tmp_path / "w.pth"))
    assert torch.equal(model.first_convolution.weight, before)


@pytest.mark.parametrize("backbone", ["resnet18", "test_resnet", "test_byobnet"])
def test_timm_files_load(tmp_path, backbone):
    import timm

    source = timm.create_model(backbone).eval()
    save_file(source.state_dict(), tmp_path / "w.safetensors")
    model = create_model("mcn", 5, str(tmp_path / "w.safetensors"), backbone=backbone, use_3d=False).eval()
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(model.backbone(images)[1], source.forward_features(images), rtol=1e-3, atol=1e-4)


def rename_for_mmaction2(key):
    key = re.sub(r"conv(\d)\.", r"conv\1.conv.", key)
    key = re.sub(r"bn(\d)\.", r"conv\1.bn.", key)
    return "backbone." + key.replace("downsample.0", "downsample.conv").replace("downsample.1", "downsample.bn")


def rename_for_tsm(key):
    return "module.base_model." + key.replace(".conv1.", ".conv1.net.")


@pytest.mark.parametrize(
    ("rename_key", "head", "wrapper"),
    [
        (rename_for_mmaction2, "cls_head.fc_cls", "state_dict"),
        (
            lambda key: rename_for_mmaction2(key).replace(".0.conv1.conv.", ".0.conv1.conv.net."),
            "cls_head.fc_cls",
            "state_dict",
        ),
        (rename_for_tsm, "module.new_fc", "state_dict"),
        (str, "fc", "model"),
    ],
)
def test_resnet_layouts_load_completely(tmp_path, rename_key, head, wrapper):
    source, model = (create_small_model(backbone="resnet50", use_3d=False) for _ in range(2))
    for tensor in source.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape))
    tensors = {rename_key(key): value for key, value in source.backbone.state_dict().items()}
    contents = {
        wrapper: tensors | source.head.state_dict(prefix=f"{head}."),
        "best": np.float64(0.7),
        "log": np.ones(2),
    }
    result = load_weights(model, save_checkpoint(contents, tmp_path / "w.pth"))
    assert (result.skipped, result.missing) == ([], [])
    assert_same_weights(model, source)


def test_mmengine_log_history_is_discarded(tmp_path, monkeypatch):
    class HistoryBuffer:
        __module__, __qualname__ = "mmengine.logging.history_buffer", "HistoryBuffer"

        def mean(self):
            raise NotImplementedError

        mean.__module__, mean.__qualname__ = __module__, "HistoryBuffer.mean"

    source, history = create_small_model(), HistoryBuffer()
    vars(history).update(values=np.ones(3), statistics_methods={"mean": HistoryBuffer.mean})
    with monkeypatch.context() as patch:
        for name in ("mmengine", "mmengine.logging", HistoryBuffer.__module__):
            patch.setitem(sys.modules, name, SimpleNamespace(HistoryBuffer=HistoryBuffer))
        path = save_checkpoint({"state_dict": make_public_weights(source), "message_hub": history}, tmp_path / "w.pth")
    assert_same_weights(create_small_model(pretrained=path), source)


@pytest.mark.parametrize(
    ("name", "omitted"), [("mcn", "inception_3a_1x1."), ("flow", "conv2_3x3_bn.running_var"), ("probe", "inception_5")]
)
def test_incomplete_backbone_is_an_error(tmp_path, name, omitted):
    tensors = {
        key: value for key, value in make_public_weights(create_small_model()).items() if not key.startswith(omitted)
    }
    with pytest.raises(UserError, match=r"backbone uninitialized: it lacks .*backbone\."):
        create_small_model(name, backbone="bninception", pretrained=save_checkpoint(tensors, tmp_path / "w.pth"))


def test_torchvision_vgg_loads_into_mdf(tmp_path):
    from torchvision.models.vgg import cfgs, make_layers

    features = make_layers(cfgs["D"]).state_dict(prefix="features.")
    path = save_checkpoint(features | {"classifier.0.weight": torch.ones(2, 2)}, tmp_path / "vgg16.pth")
    model = create_model("mdf", 5, path, size=32, lstms=("p",))
    torch.testing.assert_close(model.backbone.state_dict(), features, rtol=0, atol=0)


def test_warm_start_with_new_classes_loads_all_but_the_head(tmp_path):
    run, stored_streams = save_tiny_model(tmp_path, "htsnet"), create_tiny_model("htsnet").streams
    for name, stream, settings in (("mcn", "rgb", {}), ("flow", "flow", {"flow_length": 2})):
        model = create_small_model(name, 7, backbone="resnet18", **settings)
        assert load_weights(model, str(run)).missing == ["head.weight", "head.bias"]
        assert_same_weights(model.backbone, stored_streams[stream].network.backbone)
    assert_same_weights(
        create_small_model(classes=3, backbone="resnet18", pretrained=str(run / "model.safetensors")),
        stored_streams["rgb"].network,
    )


def test_load_rejects_a_newer_format(tmp_path):
    metadata = {"fastvar": json.dumps({"format": "fastvar-model", "version": 99})}
    save_file({"rgb.head.bias": torch.ones(5)}, tmp_path / "model.safetensors", metadata)
    with pytest.raises(UserError, match="newer fastvar"):
        create_small_model(pretrained=str(tmp_path))


class FileCreatingObject:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_objects_are_never_built(tmp_path, zipped):
    contents = {"state_dict": make_public_weights(create_small_model()), "extra": FileCreatingObject(tmp_path / "ran")}
    with pytest.raises(UserError, match="could run code"):
        create_small_model(
            pretrained=save_checkpoint(contents, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
        )
    assert not (tmp_path / "ran").exists()


def test_load_rejects_corrupt_and_foreign_files(tmp_path):
    model, path = create_small_model(), tmp_path / "w.bin"
    tensors = {key: value.contiguous() for key, value in make_public_weights(model).items()}
    contents = [b"", b"<!DOCTYPE html><title>Quota exceeded</title>", bytes(range(256))]
    for save in (save_file, torch.save, functools.partial(torch.save, _use_new_zipfile_serialization=False)):
        save(tensors, path)
        serialized = path.read_bytes()
        contents += [serialized[:length] for length in (20, 500, len(serialized) // 2, len(serialized) - 30)]
    for content in contents:
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"w\.bin is truncated, damaged or not a checkpoint"):
            load_weights(model, str(path))
    for content, message in (([1], "no named tensors"), ({"encoder.weight": torch.ones(1)}, "keys are encoder.weight")):
        with pytest.raises(UserError, match=message):
            load_weights(model, save_checkpoint(content, path))
    with pytest.raises(UserError, match="no such file"):
        load_weights(model, str(tmp_path / "absent.pth"))


@pytest.fixture
def http_server_url(tmp_path, monkeypatch):
    """The address of a loopback server for tmp_path."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_is_cached_only_if_valid(tmp_path, http_server_url):
    source, file, url = create_small_model(), tmp_path / "w.pth", f"{http_server_url}/w.pth?dl=1"
    with pytest.raises(UserError, match=r"cannot download .*404"):
        create_small_model(pretrained=url)
    file.write_text("<html>Please sign in</html>")
    with pytest.raises(UserError, match=r"w\.pth\?dl=1 is truncated"):
        create_small_model(pretrained=url)
    save_checkpoint(make_public_weights(source), file)
    assert_same_weights(create_small_model(pretrained=url), source)
    file.unlink()
    assert_same_weights(create_small_model(pretrained=url), source)


def test_bn_inception_downloads_its_imagenet_weights_and_checks_their_hash(tmp_path, http_server_url, monkeypatch):
    source, path = create_model("mcn", 5, use_3d=False), tmp_path / "w.pth"
    save_checkpoint(make_public_weights(source, head="last_linear"), path, _use_new_zipfile_serialization=False)
    contents = path.read_bytes()
    path = tmp_path / f"bn_inception-{hashlib.sha256(contents).hexdigest()[:9]}.pth"
    monkeypatch.setattr(factory, "IMAGENET_URL", url := f"{http_server_url}/{path.name}")
    download_model = functools.partial(create_model, num_classes=5, pretrained=True, backbone="bninception")

    altered_contents = contents[:-1] + bytes([contents[-1] ^ 1])  # still a readable checkpoint
    path.write_bytes(altered_contents)
    with pytest.raises(UserError, match="SHA-256 does not start with"):
        download_model("flow")
    assert not get_download_path(url).exists()

    path.write_bytes(contents)
    get_download_path(url).write_bytes(altered_contents)
    assert_same_weights(download_model("mcn", use_3d=False).backbone, source.backbone)
    path.unlink()
    expected = source.backbone.conv1_7x7_s2.conv.weight.mean(1, keepdim=True).expand(-1, 10, -1, -1)
    torch.testing.assert_close(download_model("flow").first_convolution.weight, expected)
