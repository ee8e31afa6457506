"""Video encoding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

_TIME_BASE = Fraction(1, 60_000)  # of frames with explicit timestamps; MPEG-4 allows a denominator of 16 bits
# In order of preference. An LGPL build of FFmpeg lacks libx264, and every build has mpeg4.
_PLAYBACK_ENCODERS = {
    "libx264": {"preset": "veryfast", "crf": "21"},
    "libopenh264": {"qmax": "26"},
    "mpeg4": {"qmax": "4"},
}


def select_playback_encoder() -> tuple[str, dict[str, str]]:
    """Return the `codec` and `options` of `open_video_writer` for an MP4 file that common players open."""
    return next(entry for entry in _PLAYBACK_ENCODERS.items() if entry[0] in av.codecs_available)


@contextmanager
def open_video_writer(
    path: Path,
    size: tuple[int, int],
    fps: float,
    codec: str,
    options: dict[str, str],
    *,
    variable_rate: bool = False,
    thread_count: int = 0,
    pixel_format: str = "yuv420p",
) -> Iterator[Callable[..., None]]:
    """Yield `write_frame(pixels, seconds=None)`, which resizes uint8 RGB [H, W, 3] to `size` and encodes it.

    Args:
        path: The output file. Its suffix selects the container.
        size: The output (width, height) in pixels.
        fps: The mean frame rate.
        codec: The name of an FFmpeg encoder.
        options: The encoder's options.
        variable_rate: Whether each frame is given its presentation time, `seconds`.
        thread_count: The number of encoder threads; 0 is automatic.
        pixel_format: The name of the FFmpeg pixel format that is encoded.
    """
    reformatter, last_pts = VideoReformatter(), -1
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream(codec, rate=Fraction(fps).limit_denominator(1001), options=dict(options))
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.width, encoder.height = size
        encoder.pix_fmt, encoder.thread_count = pixel_format, thread_count
        if variable_rate:
            stream.time_base = encoder.time_base = _TIME_BASE

        def write_frame(pixels: np.ndarray, seconds: float | None = None) -> None:
            nonlocal last_pts
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame = reformatter.reformat(frame, *size, format=pixel_format, threads=thread_count)
            if seconds is not None:
                frame.pts = last_pts = max(last_pts + 1, round(seconds / _TIME_BASE))
                frame.time_base = _TIME_BASE
            container.mux(stream.encode(frame))

        yield write_frame
        container.mux(stream.encode())


def encode_video(
    path: Path, frames: np.ndarray, codec: str, fps: int, options: dict[str, str], pixel_format: str = "yuv420p"
) -> None:
    """Write uint8 RGB `frames` [N, H, W, 3] at `fps`, on one thread so that the output is reproducible."""
    path.parent.mkdir(parents=True, exist_ok=True)
    size = frames.shape[2], frames.shape[1]
    with open_video_writer(path, size, fps, codec, options, thread_count=1, pixel_format=pixel_format) as write_frame:
        for pixels in frames:
            write_frame(pixels)
