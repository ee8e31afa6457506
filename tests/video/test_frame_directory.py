"""The names, order and rate of the images in a frame directory."""

import json
from random import Random

import numpy as np
import pytest
from PIL import Image

import fastvar
from fastvar.config.data import DataConfig
from fastvar.datasets.factory import deserialize_dataset, open_dataset, serialize_dataset
from fastvar.datasets.layouts.directory_tree import scan_directory
from fastvar.structures.samples import Sample
from fastvar.utils.errors import VideoError
from fastvar.video.factory import open_video

FRAME_COUNT = 24
NAMING_SCHEMES = {
    "brackets": lambda n: f"img ({n + 1}).png",
    "tiff": lambda n: f"{n:05}.tif",
    "upper case": lambda n: f"IMG_{n}.TIFF",
    "suffix": lambda n: f"{n}_rgb.png",
    "suffix with digits": lambda n: f"frame{n}_640x480.png",
    "varying suffix": lambda n: f"{n}_{'walk' if n % 3 else 'run'}.png",
    "hash suffix": lambda n: f"frame_{n}_jpg.rf.{Random(n).getrandbits(64):x}.png",
    "varying extension": lambda n: f"{n}.{'png' if n % 2 else 'bmp'}",
    "decimal seconds": lambda n: f"frame_{round(n / 20, 2)}.png",
    "shortest decimals": lambda n: f"{n / 4:g}s.png",
    "epoch seconds": lambda n: f"{1305031102.9 + n / 30:.6f}.png",
    "take and frame": lambda n: f"take{n // 12}.{n % 12}.png",
    "clock": lambda n: f"cam1_2024-05-06_{9 + n // 12}-{n % 12 * 5}-00.png",
    "parts": lambda n: f"part{n // 2}_{n % 2}.png",
}


def write_images(directory, get_name, mode="L", count=FRAME_COUNT, first_value=0):
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        Image.new("L", (16, 16), first_value + index).convert(mode).save(directory / get_name(index))
    return directory


def read_values(directory):
    return fastvar.read_frames(directory)[:, 0, 0, 0].tolist()


@pytest.mark.parametrize("scheme", NAMING_SCHEMES)
def test_frames_are_found_and_read_in_order(tmp_path, scheme):
    assert read_values(write_images(tmp_path / "clip", NAMING_SCHEMES[scheme])) == list(range(FRAME_COUNT))
    assert scan_directory(tmp_path).frame_directories == [("clip",)]


def test_single_image_is_a_clip_only_beside_frame_directories(tmp_path):
    for name, count in {"a/long": 2, "a/short": 1, "figures": 1}.items():
        write_images(tmp_path / name, "{}.png".format, count=count)
    assert scan_directory(tmp_path).frame_directories == [("a", "long"), ("a", "short")]


@pytest.mark.parametrize(
    ("name", "mode", "other_name", "other_mode", "other_count"),
    [
        ("{:06}.png", "L", "{:06}.depth.png", "I;16", FRAME_COUNT),
        ("{}.png", "RGB", "{}_mask.png", "RGB", FRAME_COUNT),
        ("{}.bmp", "RGB", "{}.png", "P", FRAME_COUNT),
        ("{}0-color.png", "RGB", "{}5-depth.png", "RGB", 9),
        ("rgb_{}.png", "RGB", "ir_{}.png", "RGB", FRAME_COUNT),
        ("img_{}.png", "RGB", "cover_202{}.png", "RGB", 1),
        ("img_{}.png", "RGB", "img_{} - Copy.png", "RGB", 1),
    ],
)
def test_color_sequence_is_selected(tmp_path, name, mode, other_name, other_mode, other_count):
    write_images(tmp_path, other_name.format, other_mode, other_count, first_value=100)
    assert read_values(write_images(tmp_path, name.format, mode)) == list(range(FRAME_COUNT))


@pytest.mark.parametrize(
    "names", [("left_{}.png", "right_{}.png"), ("{}_l.png", "{}_r.png"), ("{}_cam0.png", "{}_cam1.png")]
)
def test_ambiguous_sequences_are_named(tmp_path, names):
    for name in names:
        write_images(tmp_path, name.format)
    with pytest.raises(VideoError, match=f"2 sequences .* {names[0].format(0)} and {names[1].format(0)}"):
        fastvar.read_frames(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "dtype"), [("png", np.uint8), ("tif", np.uint8), ("png", np.uint16), ("tif", np.uint16)]
)
def test_exif_orientation_is_applied(tmp_path, suffix, dtype):
    pixels, exif = np.arange(0, 240, 5).reshape(6, 8), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray((pixels * (np.iinfo(dtype).max // 255)).astype(dtype)).save(tmp_path / f"0.{suffix}", exif=exif)
    assert np.array_equal(fastvar.read_frames(tmp_path)[0, ..., 0], np.rot90(pixels, -1))


def test_data_fps_sets_the_times_of_frame_directories(tmp_path, run_command):
    for index in range(4):
        write_images(tmp_path / f"clip{index}", "{}.png".format, first_value=30 * index)
    rows = [f"clip{index},{'ab'[index % 2]},1,2,{'train' if index < 2 else 'test'}" for index in range(4)]
    (table := tmp_path / "labels.csv").write_text("\n".join(["path,label,start,end,split", *rows]))
    videos = json.loads(run_command("scan", table, "--json", "data.fps=10")[1])["videos"]
    assert [(video["frames"], video["seconds"]) for video in videos] == [(10, 1)] * 4
    sample = deserialize_dataset(serialize_dataset(open_dataset(table, DataConfig(fps=10, holdout=0)))).train[0]
    video = open_video(sample)
    assert video.read_frames()[:, 0, 0, 0].tolist() == list(range(10, 20))
    assert video.full_video.cache_key != open_video(Sample(sample.path)).cache_key
