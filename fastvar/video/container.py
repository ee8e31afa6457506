"""Opens videos with PyAV, and exposes their packets and planes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from fastvar.utils.errors import VideoError

MAX_PIXELS = 8192 * 8192

# Self-contained formats only: playlists, scripts and image patterns would make FFmpeg open other files.
_FORMATS = """
    asf avi dhav dv flv gif h264 hevc ivf jpeg_pipe m4v matroska mjpeg mov mpeg mpegts mpegvideo mpjpeg mxf nut ogg rm
    yuv4mpegpipe
"""
_CONTAINER_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": ",".join(_FORMATS.split())}


@contextmanager
def open_container_stream(
    path: Path | str,
    source: Any = None,
    format_name: str | None = None,
    options: dict[str, str] | None = None,
    timeout: float | None = None,
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the container at `path` and its first video stream. An FFmpeg error in the block becomes a VideoError.

    Args:
        path: The local file, or with a `source` only its name in errors.
        source: A file object, or a URL whose protocol `options` allow.
        format_name: FFmpeg's name of the demuxer. By default it is detected.
        options: Of the demuxer and the protocol. They may replace the whitelists.
        timeout: The seconds for which opening, or reading a packet, waits for a URL.
    """
    try:
        with av.open(
            f"file:{path}" if source is None else source,
            "r",
            format=format_name,
            container_options=_CONTAINER_OPTIONS | (options or {}),
            options={"max_pixels": str(MAX_PIXELS)},
            timeout=timeout,
        ) as container:
            yield container, _select_video_stream(container, path)
    except av.FFmpegError as error:
        reason = error.strerror if isinstance(error, OSError) else f"not a readable video ({error.strerror})"
        raise VideoError(path, str(reason)) from error


def _select_video_stream(container: InputContainer, path: Path | str) -> av.VideoStream:
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise VideoError(path, "has no video stream")
    decoder = streams[0].codec_context
    if decoder is None:
        raise VideoError(path, "FFmpeg has no decoder for its codec; re-encode it as H.264")
    validate_frame_size(path, decoder.width, decoder.height)
    decoder.thread_count = 1  # videos are decoded in parallel, and a threaded decoder does not report all errors
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    return streams[0]


def validate_frame_size(path: Path | str, width: int, height: int) -> None:
    """Raise VideoError for `path` if `width` × `height` exceeds `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise VideoError(path, f"its {width}×{height} frames are over the limit of 8192×8192 pixels; scale it down")


def validate_header_size(path: Path) -> None:
    """Apply `validate_frame_size` to the headers of the file `path`, whose size a decoder with a limit may discard."""
    with av.open(
        f"file:{path}", container_options=dict(_CONTAINER_OPTIONS), options={"skip_frame": "all"}
    ) as container:
        _select_video_stream(container, path)


def iter_packets(container: InputContainer, container_stream: av.VideoStream) -> Iterator[av.Packet]:
    """Return the non-empty packets of `container_stream`, from the current position of `container`."""
    return (packet for packet in container.demux(container_stream) if packet.size)


def get_plane_bytes(frame: av.VideoFrame, plane_index: int) -> np.ndarray:
    """Return a uint8 view [rows, bytes per row] of plane `plane_index` of `frame`, without row padding."""
    plane = frame.planes[plane_index]
    shape = plane.height, plane.width * _get_bits_per_pixel(frame.format.name) // 8
    return np.ndarray(shape, np.uint8, memoryview(plane), strides=(abs(plane.line_size), 1))


@cache
def _get_bits_per_pixel(pixel_format: str) -> int:
    layout = av.VideoFormat(pixel_format)
    return -(-layout.components[0].bits // 8) * 8 if layout.is_planar else layout.padded_bits_per_pixel


def compute_plane_checksum(planes: np.ndarray) -> np.ndarray:
    """Return uint64 [...] for uint8 `planes` [..., H, W]. It detects a frame decoded from the wrong references."""
    return planes[..., : planes.shape[-1] // 8 * 8].view(np.uint64).sum(axis=(-2, -1))
