import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from fastvar.data.loader import ClipLoader
from fastvar.recipes.config import load_config
from fastvar.reporting.clip_preview import CAPTION_HEIGHT
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from tests.datasets.layouts.files import write_test_videos
from tests.videos import write_class_directories, write_video

SMALL_OVERRIDES = ["data.resize=[40,32]", "data.crop=32", "data.segments=3"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("scan")
    write_class_directories(root / "train", videos=2)
    write_video(root / "val/b/long.mp4", 20, size=(32, 32))
    (root / "val/b/broken.mp4").write_text("no video")
    return root


def test_scan_json_output(data, run_command):
    status, out, _ = run_command("scan", data, "--json")
    scan = json.loads(out)
    assert (status, scan["classes"]) == (0, ["a", "b"])
    videos = [(video["label"], video["split"], video["frames"]) for video in scan["videos"]]
    assert videos == [("a", "train", 12)] * 2 + [("b", "train", 12)] * 2 + [("b", "val", 20)]
    assert sorted(video["role"] for video in scan["videos"]) == ["test", "train", "train", "val", "val"]
    assert [problem["path"] for problem in scan["problems"] if problem["skipped"]] == [str(data / "val/b/broken.mp4")]


def test_scan_text_output(data, run_command):
    lines = [" ".join(line.split()) for line in run_command("scan", data)[1].splitlines()]
    expected = ["Frames 12 to 20, median 12", "Sizes 64×48 (4), 32×32 (1)", "Codecs mpeg4 (4), h264 (1)", "b 1 1 1"]
    assert set(expected) <= set(lines)
    assert "broken.mp4" in lines[lines.index("Skipped (1)") + 1]


def test_scan_lists_untrainable_data(data, run_command):
    status, out, _ = run_command("scan", data / "train/a", "--json")
    scan = json.loads(out)
    assert (status, [video["label"] for video in scan["videos"]]) == (0, [None, None])
    assert "unlabelled" in scan["problems"][0]["reason"]


def test_scan_rejects_missing_directory(tmp_path, run_command):
    status, out, err = run_command("scan", tmp_path / "gone")
    assert (status, out) == (2, "")
    assert "gone does not exist" in err


def test_scan_without_readable_videos_lists_problems_and_fails(tmp_path, run_command):
    (tmp_path / "empty.mp4").touch()
    status, out, err = run_command("scan", tmp_path, "--json")
    assert (status, len(json.loads(out)["problems"])) == (2, 1)
    assert "empty.mp4" in err


def test_cached_scan_imports_neither_torch_nor_av(data, run_command):
    run_command("scan", data / "train")
    command = [sys.executable, "-X", "importtime", "-m", "fastvar.scan", data / "train"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "fastvar.video.index_cache" in imported
    assert not imported & {"torch", "av"}


def test_preview_matches_loader_output(tmp_path, run_command):
    video, sheet = write_video(tmp_path / "data/a/only.mp4"), tmp_path / "sheet.png"
    assert run_command("scan", tmp_path / "data", "--config", "htsnet", "--preview", sheet, *SMALL_OVERRIDES)[0] == 0
    config = load_config("htsnet", SMALL_OVERRIDES).streams["rgb"].data
    identity_normalization = Normalization((0.0,), (1.0,))
    loader = ClipLoader([Sample(video)], config, identity_normalization, training=True, batch_size=1, device="cpu")
    first = next(loader.iterate_epoch(0)).clips[0, 0].permute(1, 2, 0).round().numpy()
    image = np.asarray(Image.open(sheet))
    assert len(image) == 2 * (CAPTION_HEIGHT + 32)
    assert np.array_equal(image[CAPTION_HEIGHT : CAPTION_HEIGHT + 32, :32], first)


def test_scan_applies_the_table_settings(tmp_path, run_command):
    write_test_videos(tmp_path / "media", ["a.mp4", "b.mp4"], frames=20)
    (tmp_path / "t.csv").write_text("Datei;Art;Von;Bis\na.mp4;sit;5;15\nb.mp4;run;0;4\n")
    status, _, error = run_command("scan", tmp_path / "t.csv")
    assert status == 2 and "data.columns.path" in error and "'Von'" in error
    columns = [f"data.columns.{setting}" for setting in ("path=Datei", "label=Art", "start=Von", "end=Bis")]
    settings = [*columns, "data.time_unit=frames", f"data.root={tmp_path / 'media'}"]
    videos = json.loads(run_command("scan", tmp_path / "t.csv", "--json", *settings)[1])["videos"]
    assert [(video["label"], video["frames"]) for video in videos] == [("sit", 10), ("run", 4)]
