"""Every built-in recipe trains with the backbone and weights that it names, against a mock hub."""

import re

import huggingface_hub
import pytest
import timm
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file

from fastvar.models.backbones.resnet import ResNet
from fastvar.models.backbones.vgg import VGG16
from fastvar.recipes.config import load_config
from fastvar.recipes.files import list_recipes
from fastvar.runs.run_directory import RunDirectory
from tests.tiny_encoders import write_encoder
from tests.tiny_runs import write_split_videos

# Only sizes and durations are overridden.
SIZE_SETTINGS = {
    "model.width": 0.125,
    "motion.model.motion_crop": 32,
    "data.resize": "32,32",
    "data.crop": 32,
    "data.segments": 4,
    "data.test_segments": 4,
    "train.epochs": 1,
    "train.epoch_size": 0,
}


@pytest.fixture(scope="module")
def hub_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    write_encoder(root / "microsoft/xclip-base-patch32", "xclip_vision_model")
    write_encoder(root / "facebook/vjepa2-vitl-fpc64-256", "vjepa2")
    networks = {
        "resnet18.tv_in1k": ResNet("resnet18"),
        "vgg16.tv_in1k": VGG16(),
        "convnext_tiny.fb_in22k": timm.create_model("convnext_tiny"),
    }
    for name, network in networks.items():
        (root / "timm" / name).mkdir(parents=True)
        weights = {key: value.contiguous() for key, value in network.state_dict().items()}
        save_file(weights, root / "timm" / name / "model.safetensors")
    return root


@pytest.fixture(autouse=True)
def mock_hub(hub_directory, monkeypatch):
    def download_file(repository, name):
        if not (path := hub_directory / repository / name).exists():
            raise EntryNotFoundError(str(path))
        return str(path)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda repository, name: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_split_videos(tmp_path_factory.mktemp("videos"), train=4, test=1)


@pytest.mark.parametrize("recipe", list_recipes())
def test_recipe_trains_and_prints_a_plan_and_a_time_estimate(recipe, videos, tmp_path, run_command):
    config = load_config(recipe)
    sizes = [f"{key}={value}" for key, value in SIZE_SETTINGS.items() if config.uses_setting(key)]
    command = "train", "--config", recipe, "--data", videos, "--out", tmp_path, "--device=cpu", *sizes
    status, _, errors = run_command(*command)
    assert status == 0, errors
    run = RunDirectory(tmp_path)
    assert run.is_finished
    for name, stream in config.streams.items():
        assert re.search(rf"Time estimate for {name}: \d+:\d\d:\d\d", errors)
        (plan,) = re.findall(rf"Plan for {name}: .*", errors)
        uses_substitute = recipe.startswith(("mcn", "flow", "htsnet"))
        assert ("model.backbone=auto takes resnet18.tv_in1k" in plan) == uses_substitute
        expected_backbone = "resnet18.tv_in1k" if uses_substitute else stream.model.backbone
        assert run.read_config().streams[name].model.backbone == expected_backbone
    if recipe == "mcn":
        assert run_command(*command)[0] == 0  # `auto` matches the stored name
