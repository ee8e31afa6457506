"""Footage without content, from FFmpeg's sources."""

import av
import numpy as np

from tests.videos import write_video

SIZE = (320, 240)


def write_blank_videos(directory, frame_count=50):
    """Write H.264 files of black, white, gray, color bars and noise into `directory`, and return their paths."""
    size = "size={}x{}".format(*SIZE)
    sources = {name: f"color={name}:{size}" for name in ("black", "white", "gray")}
    sources |= {name: f"{name}={size}" for name in ("smptebars", "smptehdbars", "pal75bars")}
    videos = {}
    for name, source in sources.items():
        with av.open(source, format="lavfi") as container:
            videos[name] = np.stack([next(container.decode(video=0)).to_ndarray(format="rgb24")] * frame_count)
    videos["noise"] = np.random.default_rng(1).integers(256, size=videos["black"].shape, dtype=np.uint8)
    videos["gray_noise"] = videos["noise"][..., :1].repeat(3, -1)
    return [write_video(directory / f"{name}.mp4", frames) for name, frames in videos.items()]
