"""A generated data set whose classes differ in nothing but motion.

Each video is a random texture that slides one way and wraps around, a whole number of times. A clip played backwards
is a clip of the opposite class, and textures are isotropic, so no single frame reveals the direction.
"""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.files import get_cache_directory
from fastvar.utils.thread_pool import get_cpu_count

VERSION = 1
DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
VIDEOS = {"train": 64, "test": 32}  # of each class
SIDE = 64
FRAMES = 16
STEP = SIDE // FRAMES  # pixels a frame: once around in a video
WAVES = 2.5  # the texture's typical number of waves across a frame


def get_demo_dataset() -> Path:
    """Return the cached data set's directory, with class directories under train/ and test/. Generate it if absent."""
    directory = get_cache_directory() / f"demo-v{VERSION}"
    if not directory.exists():
        print_notice(f"Generating the demo videos in {directory}")
        try:
            _generate_videos(directory)
        except OSError as error:
            if not directory.exists():  # else another process created it first
                raise UserError(
                    f"cannot write {directory} ({error}); set FASTVAR_CACHE to a writable directory"
                ) from error
    return directory


def _generate_videos(directory: Path) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    temporary_directory = Path(tempfile.mkdtemp(prefix=".demo", dir=directory.parent))
    paths = [
        temporary_directory / "videos" / split / name / f"{name}_{split}{index:03}.mp4"
        for split, count in VIDEOS.items()
        for name in DIRECTIONS
        for index in range(count)
    ]
    try:
        with ThreadPoolExecutor(get_cpu_count()) as pool:
            list(pool.map(_write_video, paths, range(len(paths))))
        (temporary_directory / "videos").rename(directory)
    finally:
        shutil.rmtree(temporary_directory)


def make_demo_frames(direction: str, seed: int) -> np.ndarray:
    """Return uint8 frames [T,H,W,3] of the texture of `seed`, moving in `direction`."""
    generator = np.random.default_rng(seed)
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE, 1 / SIDE)] * 2))
    spectrum = np.fft.fft2(generator.normal(size=(3, SIDE, SIDE))) * np.exp(-((frequency - WAVES) ** 2) / 2)
    waves = np.fft.ifft2(spectrum).real.transpose(1, 2, 0)
    texture = (128 + 110 * np.tanh(1.5 * waves / waves.std())).astype(np.uint8)
    shift = STEP * np.array(DIRECTIONS[direction])
    return np.stack([np.roll(texture, tuple(index * shift), axis=(0, 1)) for index in range(FRAMES)])


def _write_video(path: Path, seed: int) -> None:
    from fastvar.video.encoder import encode_video

    # Key frames only: the errors of a predicted frame trail behind the motion and would reveal its direction.
    options = {"deadline": "realtime", "cpu-used": "8", "g": "1", "crf": "30", "b": "0"}
    encode_video(path, make_demo_frames(path.parent.name, seed), "libvpx-vp9", FRAMES, options)
