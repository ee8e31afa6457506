"""Writes the smallest MP4 file from which DALI's demuxer reads a list of packets."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastvar.video.frame_batch import BT601

Packet = bytes | bytearray | memoryview

_UNSPECIFIED = 2  # color primaries and transfer characteristics
_FULL_RANGE_FLAG = 0x80


@dataclass(frozen=True)
class Track:
    """The description of a video stream.

    Attributes:
        codec: "h264", "hevc", "mpeg4" or "vp9".
        extradata: The avcC or hvcC record, or MPEG-4's video object layer header.
        width: In pixels, of a decoded frame.
        height: In pixels, of a decoded frame.
    """

    codec: str
    extradata: bytes
    width: int
    height: int


def write_mp4(track: Track, packets: Sequence[Packet], display_ranks: np.ndarray) -> bytes:
    """Return a file with `packets` in decoding order, tagged as full-range BT.601.

    `display_ranks` is a permutation of `range(len(packets))`: each packet's index in display order. Only the first
    packet is marked as a key frame, so that no reader seeks.
    """
    count = len(packets)
    sizes = [len(packet) for packet in packets]
    delays = display_ranks - np.arange(count)
    composition_offsets = np.column_stack([np.ones(count), delays - delays.min()]).astype(">u4")
    tables = [
        _write_box(b"stsd", _pack_words(0, 1), _write_sample_entry(track)),
        _write_box(b"stts", _pack_words(0, 1, count, 1)),
        _write_box(b"ctts", _pack_words(0, count), composition_offsets.tobytes()),
        _write_box(b"stss", _pack_words(0, 1, 1)),
        _write_box(b"stsc", _pack_words(0, 1, 1, count, 1)),
        _write_box(b"stsz", _pack_words(0, 0, count, *sizes)),
    ]

    def write_header(data_offset: int) -> bytes:
        media = _write_box(
            b"mdia",
            _write_box(b"mdhd", _pack_words(0, 0, 0, 25, count, 0)),
            _write_box(b"hdlr", _pack_words(0, 0), b"vide", bytes(13)),
            _write_box(b"minf", _write_box(b"stbl", *tables, _write_box(b"stco", _pack_words(0, 1, data_offset)))),
        )
        movie = _write_box(b"moov", _write_box(b"trak", media))
        return _write_box(b"ftyp", b"isom", _pack_words(0), b"isom") + movie + _pack_words(8 + sum(sizes)) + b"mdat"

    return b"".join([write_header(len(write_header(0))), *packets])


def _write_sample_entry(track: Track) -> bytes:
    if track.codec == "mpeg4":
        decoder = _write_descriptor(4, b"\x20\x11" + bytes(11) + _write_descriptor(5, track.extradata))
        tag, configuration = b"mp4v", _write_box(b"esds", _pack_words(0), _write_descriptor(3, b"\0\1\0" + decoder))
    elif track.codec == "vp9":
        tag, configuration = b"vp09", b""
    else:
        tag, record = {"h264": (b"avc1", b"avcC"), "hevc": (b"hvc1", b"hvcC")}[track.codec]
        configuration = _write_box(record, track.extradata)
    color = _write_box(b"colr", b"nclx", struct.pack(">3HB", _UNSPECIFIED, _UNSPECIFIED, BT601, _FULL_RANGE_FLAG))
    # Data reference 1, the size, 72 dots an inch, one frame a sample, 24 bits a pixel, no palette.
    fields = struct.pack(">6xH16x2H2I4xH32xHh", 1, track.width, track.height, 72 << 16, 72 << 16, 1, 24, -1)
    return _write_box(tag, fields, configuration, color)


def _write_box(box_type: bytes, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _pack_words(8 + len(body)) + box_type + body


def _write_descriptor(tag: int, body: bytes) -> bytes:
    size = len(body)
    return bytes([tag, *(0x80 | size >> shift & 0x7F for shift in (21, 14, 7)), size & 0x7F]) + body


def _pack_words(*words: int) -> bytes:
    return struct.pack(f">{len(words)}I", *words)
