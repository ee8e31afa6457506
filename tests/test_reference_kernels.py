"""`--kernels reference` keeps every command away from the compiled model and TV-L1 kernels."""

from itertools import product
from pathlib import Path

import pytest

from fastvar.ops.core import extension
from tests.tiny_runs import TINY_ARGUMENTS, copy_released_run
from tests.videos import write_video

FLOW_SETTINGS = ("model.width=0.01", "data.flow_length=2", "data.test_views=1", "train.epochs=1", "data.holdout=0")
COMMANDS = {
    "train": ["--config=flow", "--data=short", *TINY_ARGUMENTS, *FLOW_SETTINGS],
    "experiment": ["flow", "--data=short", *TINY_ARGUMENTS, *FLOW_SETTINGS],
    "prepare": ["short", "--config=flow", *TINY_ARGUMENTS, *FLOW_SETTINGS],
    "scan": ["short", "--config=flow", "--preview=sheet.png", *TINY_ARGUMENTS[2:], *FLOW_SETTINGS],
    "evaluate": ["run", "--device=cpu"],
    "predict": ["run", "videos/test/a", "--device=cpu"],
    "report": ["run"],
}
# Host-side frame processing, which `--kernels` does not select.
DATA_KERNELS = {"decode_frames", "augment", "tvl1_resize_frame"}


@pytest.mark.parametrize("name", COMMANDS)
def test_reference_option_disables_compute_kernels(name, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_released_run("v3", tmp_path)
    for seed, (split, label) in enumerate(product(("train", "test"), "ab")):
        write_video(Path("short", split, label, f"{split}{label}.avi"), 3, seed=seed, size=(48, 40))
    called_kernels, call_kernel = set(), extension.load_library().call
    monkeypatch.setattr(
        extension.load_library(), "call", lambda *args: called_kernels.add(args[0]) or call_kernel(*args)
    )
    for kernels in ("fused", "reference"):
        monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path / f"cache-{kernels}"))
        called_kernels.clear()
        assert run_command(name, *COMMANDS[name], "--kernels", kernels)[0] == 0
        assert bool(called_kernels - DATA_KERNELS) == (kernels == "fused"), called_kernels
