"""Tiny substitutes for the files that the examples name, and the settings that shrink their models."""

import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

from fastvar import cli, create_model
from tests.models.pretrained.test_state_dict_conversion import make_public_weights
from tests.videos import write_class_directories, write_video

TINY_SETTINGS = {
    "model.backbone": "resnet18",
    "model.pretrained": "false",
    "model.width": "0.125",
    "data.segments": "2",
    "data.resize": "40,40",
    "data.crop": "32",
    "data.test_views": "1",
    "train.epochs": "1",
    "train.epoch_size": "0",
}
CLASSES = ("wave", "jump")


def apply_tiny_settings(words):
    """Return a command's `words` with TINY_SETTINGS instead of its own. Weights from a file are still loaded."""
    settings = dict(TINY_SETTINGS)
    overrides = dict(word.split("=", 1) for word in words if "=" in word)
    if (weights := overrides.get("model.pretrained")) and Path(weights).exists():
        settings["model.pretrained"] = weights
        if Path(weights).is_file():
            settings["model.backbone"] = "auto"
    if "finetune" in words:
        settings |= {"model.backbone": "vit_tiny_patch16_224", "model.layers": "1"}
    if "probe" in words:
        settings = {key: value for key, value in settings.items() if not key.startswith("train.")}
    other_words = [word for word in words if re.sub(r"^(rgb|flow|motion)\.|=.*", "", word) not in settings]
    return [*other_words, *(f"{key}={value}" for key, value in settings.items())]


class ExampleInputs:
    """Creates the files that an example reads in the working directory, choosing their content by name."""

    def __init__(self, template_directory):
        self.template_directory = template_directory
        self.videos = write_class_directories(template_directory / "videos", CLASSES, videos=6, frames=8, size=(48, 40))
        self._get_trained_run = cache(self._train_run)
        self._factories = {
            r"runs/(?P<name>[\w-]+)(/.*)?": self._copy_run,
            r"\w+\.(mp4|avi|mkv|webm)": lambda match: write_video(match[0], 40),
            r"(?P<directory>\w+)/\*\*/\*\.avi": lambda match: write_video(Path(match["directory"], "old", "a.avi")),
            r"(?i:ucf10|ucf101)": self._write_official_layout,
            r"\w*videos/?|\w+/|DATA|[A-Z]{3,}\d+": lambda match: shutil.copytree(self.videos, match[0]),
            r"(?P<name>\w*recordings)\.csv": self._write_recordings,
            r"\w+\.txt": lambda match: Path(match[0]).write_text(str(write_video("listed/video.avi", 3))),
            r"\w+\.yaml": lambda match: Path(match[0]).write_text("base: mcn\ntrain: {lr: 0.01}"),
            r"\w+\.pth(\.tar)?": self._write_weights,
        }

    def create_files(self, names):
        for name in names:
            for pattern, create_input in self._factories.items():
                if (match := re.fullmatch(pattern, name)) and not Path(name).exists():
                    create_input(match)
                    break

    def _copy_run(self, match):
        config = {"flow": "flow", "two_streams": "htsnet"}.get(match["name"], "mcn")
        if not (directory := Path("runs", match["name"])).exists():
            shutil.copytree(self._get_trained_run(config), directory)

    def _train_run(self, config):
        run_directory = self.template_directory / config
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main(
                apply_tiny_settings(
                    ["train", "--config", config, "--data", str(self.videos), "--out", str(run_directory)]
                )
            )
        return run_directory

    def _write_official_layout(self, match):
        """Write a data set in UCF101's layout, with three splits."""
        root = shutil.copytree(self.videos, Path(match[0]))
        (root / "classInd.txt").write_text("".join(f"{number} {name}\n" for number, name in enumerate(CLASSES, 1)))
        for split in (1, 2, 3):
            for part, is_test in (("train", False), ("test", True)):
                names = [f"{name}/{name}{n}.avi" for name in CLASSES for n in range(6) if (n == split) == is_test]
                (root / f"{part}list0{split}.txt").write_text("\n".join(names))

    def _write_recordings(self, match):
        rows = ["path,label,start,end"]
        for index in range(4):
            path = write_video(f"{match['name']}/{'abcd'[index]}.mp4", 16, rate=2, seed=len(match[0]) * 4 + index)
            rows += [f"{path},{CLASSES[0]},0,2", f"{path},{CLASSES[1]},4,7"]
        Path(match[0]).write_text("\n".join(rows))

    def _write_weights(self, match):
        eco = "ECO" in match[0]
        model = create_model("mcn", width=float(TINY_SETTINGS["model.width"]), use_3d=eco, shortcut="conv")
        weights = make_public_weights(model, "module.base_model." if eco else "")
        weights = {key: value / value[0].numel() for key, value in weights.items()}  # keeps activations finite
        torch.save({"state_dict": weights} if eco else weights, match[0])
