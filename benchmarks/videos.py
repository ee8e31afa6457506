"""The videos that benchmarks read: UCF101 from FASTVAR_TEST_DATA, and generated ones, which are cached."""

import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import torch

from fastvar.utils.files import get_cache_directory, replace_atomically
from fastvar.video.encoder import encode_video

FRAME_RATE = 30
CAMERA_FRAME_COUNTS = (150, 200, 250, 300)
CAMERA_DESCRIPTION = "generated H.264 High, 1920×1080, 30 fps, 16 Mbit/s, BT.709, 2 B-frames, GOP of 30, 5 to 10 s"
CAMERA_OPTIONS = {
    "preset": "veryfast",
    "b": "16M",
    "x264-params": "keyint=30:scenecut=0:bframes=2:b-adapt=0:colorprim=bt709:transfer=bt709:colormatrix=bt709",
}
VP9_OPTIONS = {"deadline": "realtime", "cpu-used": "8", "b": "300k", "g": "12"}


def select_evenly(paths, count):
    """Return `count` of `paths` at equal intervals from the first, with repeats if there are too few."""
    return [paths[index * len(paths) // count] for index in range(count)]


def select_midpoints(paths, count):
    """Return the middle path of each of `count` equal parts of `paths`."""
    return select_evenly(paths, 2 * count)[1::2]


def find_ucf10():
    """Return the directory `ucf10` in FASTVAR_TEST_DATA, or None."""
    root = os.environ.get("FASTVAR_TEST_DATA")
    return Path(root, "ucf10").resolve() if root and Path(root, "ucf10").is_dir() else None


def get_small_videos():
    """Return a description and paths: UCF101 clips, or else generated ones of their size and codec."""
    root = os.environ.get("FASTVAR_TEST_DATA")
    if root and (paths := sorted(Path(root).resolve().glob("ucf*/videos/*/*.avi"))):
        return "UCF101", paths
    return "generated MPEG-4", _get_cached_videos("small-{}.avi", write_panning_video, (320, 240), [166] * 8)


def get_camera_videos():
    """Return a description and the paths of 1080p videos, encoded with the settings of a camera or a phone."""
    return CAMERA_DESCRIPTION, _get_cached_videos(
        "camera-{}.mp4", write_camera_video, (1920, 1080), CAMERA_FRAME_COUNTS
    )


def get_tiny_videos():
    """Return a description and the paths of small VP9 videos, which DALI also decodes without a GPU."""

    def write_vp9(path, size, frame_count, seed):
        write_camera_video(path, size, frame_count, seed, "libvpx-vp9", VP9_OPTIONS)

    return "generated VP9, 160×128", _get_cached_videos("tiny-{}.mp4", write_vp9, (160, 128), [24, 30])


def _get_cached_videos(name_pattern, write_video, size, frame_counts):
    directory = (
        get_cache_directory() / "benchmark-videos-1"
    )  # increment it when the content or an encoder option changes
    directory.mkdir(parents=True, exist_ok=True)

    def get_video(index):
        path = directory / name_pattern.format(index)
        if not path.exists():
            with replace_atomically(path) as temporary_path:
                write_video(temporary_path, size, frame_counts[index], index)
        return path

    with (directory / ".lock").open("w") as lock, ThreadPoolExecutor(len(frame_counts)) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)  # concurrent processes wait for the first one's files
        return list(pool.map(get_video, range(len(frame_counts))))


def _make_scene(size, frame_count, seed):
    """Return fine and coarse textures [3, H, W] of unit variance, large enough to pan by (3, 1) pixels per frame."""
    (width, height), generator = size, torch.Generator().manual_seed(seed)
    shape = height + frame_count, width + 3 * frame_count
    layers = [torch.randn(1, 3, shape[0] // grain + 2, shape[1] // grain + 2, generator=generator) for grain in (4, 64)]
    return [torch.nn.functional.interpolate(layer, shape, mode="bilinear")[0] for layer in layers]


def write_panning_video(path, size, frames, seed=0):
    """Write a pan over a detailed scene, in H.264 with x264's default B-frames, or in MPEG-4 for an AVI."""
    (width, height), (fine, coarse) = size, _make_scene(size, frames, seed)
    scene = (128 + 12 * fine[:1] + 45 * coarse).clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()
    pan = np.lib.stride_tricks.as_strided(scene, (frames, height, width, 3), (scene.strides[0] + 9, *scene.strides))
    codec, options = ("mpeg4", {"b": "1M"}) if path.suffix == ".avi" else ("libx264", {"preset": "veryfast"})
    encode_video(path, pan, codec, FRAME_RATE, options)
    return path


def write_camera_video(path, size, frame_count, seed, codec="libx264", options=CAMERA_OPTIONS, frame_rate=FRAME_RATE):
    """Write a pan over a detailed scene with moving objects and sensor noise. `size` is (width, height), both even."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=frame_rate, options=dict(options))
        (stream.cctx.width, stream.cctx.height), stream.cctx.pix_fmt = size, "yuv420p"
        stream.cctx.thread_type, stream.cctx.thread_count = "FRAME", 4  # slice threads would split every frame
        for planes in _generate_camera_frames(size, frame_count, seed):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())


def _generate_camera_frames(size, frame_count, seed):
    """Yield yuv420p frames as uint8 [H * 3 / 2, W]."""
    (width, height), (fine, coarse) = size, _make_scene(size, frame_count, seed)
    luma = (122 + 12 * fine[0] + 45 * coarse[0]).clamp(16, 230).byte().numpy()
    chroma = (128 + 10 * coarse[1:, ::2, ::2]).byte().numpy()
    generator = np.random.default_rng(seed)
    noise = generator.integers(0, 5, (2 * height, 2 * width), np.uint8)
    object_side = height // 4
    objects = generator.uniform((0, 0, 0.02, 0.02), (7, 7, 0.08, 0.08), (4, 4))  # phases and radians per frame
    for index in range(frame_count):
        top, left = index, 3 * index
        frame = luma[top : top + height, left : left + width].copy()
        for motion in objects:
            position = (1 + np.sin(motion[:2] + index * motion[2:])) / 2
            y, x = (position * (height - object_side, width - object_side)).astype(int)
            frame[y : y + object_side, x : x + object_side] = luma[-object_side:, -object_side:]
        y, x = generator.integers((height, width))
        frame += noise[y : y + height, x : x + width]
        color = chroma[:, top // 2 : (top + height) // 2, left // 2 : (left + width) // 2]
        yield np.concatenate([frame.ravel(), color.ravel()]).reshape(-1, width)
