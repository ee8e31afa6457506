"""Writes small encoded videos for tests."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

DEFAULT_CODECS = {".avi": "mpeg4", ".webm": "libvpx-vp9", ".mpg": "mpeg2video"}
FAST_ENCODER_OPTIONS = {
    "libx264": {"preset": "veryfast", "crf": "14"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "14", "b": "0"},
}


def make_moving_frames(count=12, size=(64, 48), seed=0, step=(2, 1)):
    """uint8 [count, height, width, 3]: smooth colored waves that move by `step` pixels (x, y) a frame."""
    width, height = size
    random = np.random.default_rng(seed)
    time, y, x, _ = np.ogrid[:count, :height, :width, :1]
    x, y = x - step[0] * time, y - step[1] * time
    waves = sum(
        np.sin(random.uniform(-0.2, 0.2, 3) * x + random.uniform(-0.2, 0.2, 3) * y + random.uniform(0, 7, 3))
        for _ in range(3)
    )
    return (128 + 35 * waves).astype(np.uint8)


def write_video(
    path,
    frames=12,
    *,
    size=(64, 48),
    seed=0,
    codec=None,
    rate=25,
    pix_fmt="yuv420p",
    timestamps=None,
    prepare=None,
    **options,
):
    """Encodes `frames`, a count or uint8 [N, H, W, 3], and returns the path. Different seeds give different files.

    The suffix chooses the container and the default codec. `timestamps` are frame times in units of 1 / `rate`,
    `prepare(stream)` may set tags, and `options` go to the encoder, such as g=4 or bf=2.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = make_moving_frames(frames, size, seed) if isinstance(frames, int) else np.ascontiguousarray(frames)
    codec = codec or DEFAULT_CODECS.get(path.suffix.lower(), "libx264")
    options = FAST_ENCODER_OPTIONS.get(codec, {"qmax": "3"}) | {name: str(value) for name, value in options.items()}
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.cctx.height, stream.cctx.width = pixels.shape[1:3]
        stream.cctx.pix_fmt, stream.cctx.thread_count = pix_fmt, 1
        if prepare:
            prepare(stream)
        for index, frame_pixels in enumerate(pixels):
            frame = av.VideoFrame.from_ndarray(frame_pixels, "rgb24")
            frame.pts, frame.time_base = index if timestamps is None else timestamps[index], 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_class_directories(root, classes=("a", "b"), videos=4, frames=12, suffix=".avi", **settings):
    """`videos` different videos in a directory for each class. Returns `root`."""
    for label, name in enumerate(classes):
        for index in range(videos):
            write_video(Path(root) / name / f"{name}{index}{suffix}", frames, seed=1000 * label + index, **settings)
    return Path(root)


def decode_all_frames(path):
    """Return a sequential PyAV decode of `path` as uint8 [N, H, W, 3], ignoring rotation tags."""
    with av.open(f"file:{path}") as container:
        return np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)])
