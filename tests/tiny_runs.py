"""Settings small enough to train in a test, and ways to compare runs."""

import shutil
from pathlib import Path

import torch

from fastvar.runs.run_directory import RunDirectory
from fastvar.utils.serialization import read_tensors
from tests.videos import write_video

RELEASED_DIRECTORY = Path(__file__).parent / "released"
TINY_ARGUMENTS = (
    *("--device", "cpu", "model.backbone=resnet18", "model.pretrained=false", "model.width=0.125"),
    *("data.segments=2", "data.resize=40,40", "data.crop=32", "data.scales=1,0.8", "data.holdout=0.25"),
    *("train.batch_size=4", "train.epochs=2"),
)


def write_split_videos(root, train=8, test=3):
    """Write `train` and `test` videos per class. The defaults give 12 training, 4 validation and 6 test videos."""
    parts = (("train", train), ("test", test))
    paths = [
        root / part / name / f"{name}{part}{n}.avi" for part, count in parts for name in "ab" for n in range(count)
    ]
    for seed, path in enumerate(paths):
        write_video(path, 6, seed=seed, size=(48, 40))
    return root


def make_train_command(data, out, *extra_arguments, config="mcn"):
    """The arguments of a `train` command."""
    return [
        "train",
        "--config",
        config,
        "--data",
        str(data),
        "--out",
        str(out),
        *TINY_ARGUMENTS,
        *map(str, extra_arguments),
    ]


def read_untimed_metrics(directory):
    return [{key: row[key] for key in row if "second" not in key} for row in RunDirectory(directory).read_metrics()]


def assert_same_run(first, second, **tolerance):
    """Compare models and checkpoints within `tolerance`, or exactly and with the metrics if there is none."""
    first, second = RunDirectory(first), RunDirectory(second)
    files = [("model", first.model, second.model)]
    files += [
        ("checkpoint", first.get_checkpoint_path(name), second.get_checkpoint_path(name))
        for name in first.read_config().streams
    ]
    for kind, *paths in files:
        torch.testing.assert_close(
            *(read_tensors(path, kind)[0] for path in paths), **{"rtol": 0, "atol": 0} | tolerance
        )
    if not tolerance:
        assert read_untimed_metrics(first.path) == read_untimed_metrics(second.path)


def copy_released_run(version, root):
    """Copy the released run `version` to `root/run` and its videos to `root/videos`, and return `root`."""
    shutil.copytree(RELEASED_DIRECTORY / version, root / "run")
    shutil.copytree(RELEASED_DIRECTORY / "videos", root / "videos")
    for path in (root / "run").rglob("*.json"):
        path.write_text(path.read_text().replace("@ROOT@", str(root)))
    return root


def read_files(directory):
    """Return the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
