"""`save_model`."""

import pytest
import torch

import fastvar
from tests.tiny_models import write_run
from tests.tiny_runs import TINY_ARGUMENTS, write_split_videos

OVERRIDES = TINY_ARGUMENTS[2:]
CONFIG = {"classes": ["a", "b"], "config": "mcn", "overrides": OVERRIDES}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_split_videos(tmp_path_factory.mktemp("videos"), train=4, test=2)


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = fastvar.create_model("mcn", 2, backbone="resnet18", width=0.125)
    torch.nn.init.normal_(network.head.weight, std=0.3)
    return network


@pytest.mark.parametrize("uses_loader", [False, True])
def test_saved_network_predicts_as_in_the_loop(data, network, tmp_path, uses_loader):
    # With the loader, even the normalization of another backbone is reproduced.
    overrides = [*OVERRIDES, "model.backbone=bninception"] if uses_loader else OVERRIDES
    training, test = (
        fastvar.loader(data, "mcn", split, overrides=overrides, device="cpu") for split in ("train", "test")
    )
    network(next(iter(training))[0])  # updates the norms' statistics
    path, options = tmp_path / "model.safetensors", {"loader": training} if uses_loader else CONFIG
    for _ in range(2):  # an earlier file is replaced
        fastvar.save_model(torch.nn.DataParallel(network), path, **options)
    assert network.training

    model, expected = fastvar.load(path, "cpu"), network.eval()(next(iter(test))[0]).softmax(1).detach()
    actual = torch.tensor([list(model.predict(sample.path).probabilities.values()) for sample in test.samples])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert model.classes == ["a", "b"] and expected.std(0).max() > 1e-3
    if uses_loader:
        assert model.stored_model.clip_seconds == pytest.approx(0.24)
        assert len(fastvar.evaluate_model(model, data / "train")["leaked"]) == len(training.samples)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["a", "b", "c"]}, "2 distinct names"),
        ({"classes": ["a", "a"]}, "2 distinct names"),
        ({"config": None}, "either loader="),
        ({"overrides": [*OVERRIDES, "model.backbone=bninception"]}, "another backbone"),
        ({"overrides": [*OVERRIDES, "data.crop=auto"]}, "data.crop=auto"),
        ({"network": torch.nn.Linear(1, 2)}, "must come from fastvar.create_model"),
    ],
)
def test_invalid_argument_writes_nothing(network, tmp_path, options, message):
    with pytest.raises(fastvar.UserError, match=message):
        fastvar.save_model(**{"network": network, "path": tmp_path / "model.safetensors"} | CONFIG | options)
    assert not list(tmp_path.iterdir())


def test_default_network_is_saved_with_the_normalization_of_the_default_loader(data, tmp_path):
    batches, path = fastvar.loader(data, "mcn", device="cpu"), tmp_path / "model.safetensors"
    fastvar.save_model(fastvar.create_model("mcn", 2, width=0.125), path, classes=batches.classes, config="mcn")
    assert fastvar.load(path, "cpu").stored_model.streams["rgb"].normalization == batches.normalization


def test_changed_layers_are_rejected(network, tmp_path):
    network.projection = torch.nn.Linear(2, 2)
    with pytest.raises(fastvar.UserError, match=r"projection\.weight"):
        fastvar.save_model(network, tmp_path / "model.safetensors", **CONFIG)


def test_other_files_and_runs_are_not_replaced(network, tmp_path):
    (tmp_path / "weights.pth").write_text("weights")
    run = write_run(tmp_path / "run", [tmp_path / "video.avi"])
    (run / "run.json").write_text('{"format": "fastvar-run", "version": 1}')
    for path, message in ((tmp_path / "weights.pth", "not a model file"), (run / "model.safetensors", "reserved")):
        content = path.read_bytes()
        with pytest.raises(fastvar.UserError, match=message):
            fastvar.save_model(network, path, **CONFIG)
        assert path.read_bytes() == content
