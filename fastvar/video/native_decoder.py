"""Decodes a clip in one call, with no demuxer and no GIL, through the FFmpeg libraries that PyAV has loaded.

Each function returns False if it cannot decode its input, and the caller then uses PyAV or Pillow.
"""

import ctypes
import os
from functools import cache
from pathlib import Path

import av
import numpy as np

from fastvar.ops.core import extension
from fastvar.video.container import MAX_PIXELS, compute_plane_checksum
from fastvar.video.frame_index import FrameIndex

# In the order of the function table in csrc/decode/cpu.cpp.
_FUNCTION_NAMES = """
    avcodec_find_decoder_by_name avcodec_alloc_context3 avcodec_free_context avcodec_parameters_alloc
    avcodec_parameters_free avcodec_parameters_to_context av_set_options_string av_opt_set_int avcodec_open2
    avcodec_send_packet avcodec_receive_frame avcodec_flush_buffers av_packet_alloc av_packet_free av_frame_alloc
    av_frame_free
"""
SUPPORTED_ABI_VERSIONS = (63,)  # major versions of libavcodec whose structures begin as csrc/decode/cpu.cpp declares

Planes = tuple[np.ndarray, ...]


@cache
def _load_function_addresses() -> np.ndarray | None:
    if av.library_versions["libavcodec"][0] not in SUPPORTED_ABI_VERSIONS:
        return None
    try:
        library = ctypes.CDLL(av._bundle.__file__)  # a lookup in it also searches the libraries that it links
        functions = [library[name] for name in _FUNCTION_NAMES.split()]
    except (AttributeError, OSError):  # `_bundle` is private to PyAV
        return None
    return np.array([ctypes.cast(function, ctypes.c_void_p).value for function in functions], np.uint64)


def decode_file_frames(path: Path, frame_index: FrameIndex, indices: np.ndarray, planes: Planes) -> bool:
    """Decode the frames at the increasing `indices` [N] of the file `path` into `planes`, from `allocate_planes`."""
    codec, rows = frame_index.codec_parameters, frame_index.frames[indices]
    source = os.fsencode(path) + b"\0", None, frame_index.packets["offset"], frame_index.packets["size"]
    extradata, format_id = bytes.fromhex(codec.extradata), _get_pixel_format_id(codec.pixel_format)
    parameters = codec.codec_id, codec.tag, extradata, format_id, codec.lead_packet_count
    return (
        codec.is_contiguous
        and _call_decoder(source, rows["key_packet"], rows["packet"], codec.decoder, parameters, planes)
        and np.array_equal(compute_plane_checksum(planes[0][..., 0]), rows["checksum"])
    )


def decode_packets(
    decoder_name: str, packets: list[bytes], key_packets: np.ndarray, frame_packets: np.ndarray, planes: Planes
) -> bool:
    """Decode 4:2:0 `packets` that need no extradata into `planes`.

    Frame n is in `packets[frame_packets[n]]`, and its decoding starts at `packets[key_packets[n]]`.
    """
    if not 0 <= min(key_packets) <= max(frame_packets) < len(packets):
        raise ValueError(f"expected 0 <= key_packets <= frame_packets < {len(packets)}")
    sizes = np.array([len(packet) for packet in packets], np.int64)
    source = None, b"".join(packets), sizes.cumsum() - sizes, sizes
    format_id = _get_pixel_format_id("yuvj420p" if decoder_name == "mjpeg" else "yuv420p")
    parameters = av.Codec(decoder_name, "r").id, 0, b"", format_id, 0
    key_packets, frame_packets = np.asarray(key_packets, np.int32), np.asarray(frame_packets, np.int32)
    return _call_decoder(source, key_packets, frame_packets, decoder_name, parameters, planes)


def decode_jpegs(images: list[bytes], planes: Planes) -> bool:
    """Decode complete 4:2:0 JPEG files `images` into `planes`. EXIF tags, which may rotate them, are unsupported."""
    if any((image[:2], image[-2:]) != (b"\xff\xd8", b"\xff\xd9") or b"Exif\0" in image for image in images):
        return False
    indices = np.arange(len(images))
    return decode_packets("mjpeg", images, indices, indices, planes)


def _call_decoder(
    source: tuple, key_packets: np.ndarray, frame_packets: np.ndarray, name: str, parameters: tuple, planes: Planes
) -> bool:
    addresses = _load_function_addresses()
    if addresses is None:
        return False
    frame_count, height, width, _ = planes[0].shape
    # With `strict`, H.264 uses the full reorder delay of its level, and so drops no out-of-order frame.
    options = f"threads=1:video_size={width}x{height}:max_pixels={MAX_PIXELS}:strict={int(name == 'h264')}"
    options += ":err_detect=explode" * (name == "mjpeg")  # images have no checksums that would detect corruption
    decoder = f"{name}\0".encode(), f"{options}\0".encode()
    arguments = addresses, *source, key_packets, frame_packets, *decoder, *parameters, *planes
    return extension.call("decode_frames", *arguments) == frame_count


@cache
def _get_pixel_format_id(name: str) -> int:
    return int(av.VideoFormat(name))
