"""Small data sets on disk."""

import zlib

import numpy as np
from PIL import Image

from fastvar.datasets.layouts.detection import read_layout
from fastvar.recipes.config import parse_layout_config
from tests.videos import write_video


def write_files(root, files):
    """Write `files`, a mapping from name to content, under `root`. A list of names yields empty files."""
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def make_noise_frames(name, frames):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (frames, 32, 32, 3), dtype=np.uint8)


def write_test_videos(root, names, frames=4):
    """Write a distinct 10 fps video of `frames` frames for each of `names` under `root`."""
    for name in names:
        write_video(root / name, make_noise_frames(name, frames), codec="mpeg4", rate=10)
    return root


def write_frame_directories(root, names, frames=6):
    for name in names:
        (root / name).mkdir(parents=True)
        for number, frame in enumerate(make_noise_frames(name, frames), start=1):
            Image.fromarray(frame).save(root / name / f"img_{number:05}.jpg")
    return root


def get_rows(annotations, root, *fields):
    """Return (path relative to `root`, class name, *`fields`) for each resolved sample of `annotations`."""
    return [
        (str(sample.path.relative_to(root)), sample.class_name, *(getattr(sample, field) for field in fields))
        for sample in annotations.samples
        if not sample.error_message
    ]


def read_with_settings(path, *overrides):
    """Return the annotations at `path`, read with the `key=value` strings `overrides`."""
    return read_layout(path, config=parse_layout_config(overrides))
