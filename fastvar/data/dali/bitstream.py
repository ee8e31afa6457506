"""Reads and edits the few bitstream headers that decide whether NVDEC needs a packet and decodes it correctly."""

import struct
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from fastvar.data.dali.mp4 import Packet

_H264_SLICE, _H264_IDR, _H264_DELIMITER = 1, 5, 9
_H264_DELIMITER_UNIT = b"\0\0\0\2\x09\xf0"
_H264_PARAMETER_SETS = (7, 8)
_H264_EXTENSIONS = (2, 3, 4, 14, 15, 19, 20, 21)  # data partitions, and scalable, multiview and auxiliary pictures
_HEVC_BLA, _HEVC_CRA, _HEVC_SPS = 16, 21, 33
_HEVC_IDR_TYPES = (19, 20)
_HEVC_PARAMETER_SETS = (32, 33, 34)
_MPEG4_VOP = b"\0\0\1\xb6"
_MPEG4_HEADER_BYTES = 256  # the first VOP header of a packet starts within this


class UnsupportedStreamError(Exception):
    """DALI's decoder could return wrong frames for these packets, so the CPU has to decode them."""


class Picture(NamedTuple):
    """A packet that holds exactly one picture.

    Attributes:
        data: The packet, without repeated parameter sets.
        is_reference: Whether later pictures may be predicted from it.
        is_entry_point: Whether decoding may start at it.
        is_broken_link: Whether it is an HEVC entry point other than an IDR picture. Decoders may drop repeats of it.
    """

    data: Packet
    is_reference: bool
    is_entry_point: bool
    is_broken_link: bool = False


# Takes a packet and whether it starts a run of consecutive packets. Raises UnsupportedStreamError.
PacketParser = Callable[[memoryview, bool], Picture]


@lru_cache(64)
def create_parser(codec: str, extradata: bytes) -> PacketParser:
    """Return the parser for the packets of a stream with this `extradata`."""
    if codec == "h264":
        return partial(_parse_h264, extradata)
    if codec == "hevc":
        sequence = next((unit for unit in _read_hevc_record(extradata) if unit[0] >> 1 == _HEVC_SPS), None)
        if sequence is None:
            raise UnsupportedStreamError("the hvcC record has no sequence parameter set")
        return partial(_parse_hevc, extradata, (sequence[2] >> 1 & 7) + 1)
    return {"mpeg4": _parse_mpeg4, "vp9": _parse_vp9}[codec]


def replace_parameter_sets(codec: str, record: bytes, annex_b: bytes) -> bytes:
    """Return the avcC or hvcC `record` with the parameter sets of the start-code-delimited `annex_b`."""
    units = [unit.rstrip(b"\0") for unit in annex_b.split(b"\0\0\1")[1:]]
    if codec == "hevc":
        arrays = (bytes([unit[0] >> 1, 0, 1]) + _prefix_length(unit) for unit in units)
        return record[:22] + bytes([len(units)]) + b"".join(arrays)
    sequences, pictures = (
        [_prefix_length(unit) for unit in units if unit[0] & 31 == unit_type] for unit_type in _H264_PARAMETER_SETS
    )
    return b"".join([record[:5], bytes([0xE0 | len(sequences)]), *sequences, bytes([len(pictures)]), *pictures])


def _prefix_length(unit: bytes) -> bytes:
    return struct.pack(">H", len(unit)) + unit


def _read_hevc_record(record: bytes) -> Iterator[bytes]:
    position = 23
    for _ in range(record[22]):
        unit_count, position = int.from_bytes(record[position + 1 : position + 3]), position + 3
        for _ in range(unit_count):
            start = position + 2
            position = start + int.from_bytes(record[position:start])
            if len(unit := record[start:position]) > 2:
                yield unit


def _split_units(packet: memoryview) -> list[memoryview]:
    """Return the NAL units of `packet`, each with its length in the first four bytes."""
    units, start = [], 0
    while start < len(packet):
        end = start + 4 + int.from_bytes(packet[start : start + 4])
        if not start + 4 < end <= len(packet):
            raise UnsupportedStreamError("a NAL unit's length does not fit its packet")
        units.append(packet[start:end])
        start = end
    return units


def _validate_parameter_set(unit: memoryview, extradata: bytes) -> None:
    if _prefix_length(bytes(unit[4 : 4 + 0xFFFF])) not in extradata:
        raise UnsupportedStreamError("the parameter sets change within the stream")


def _join_picture(units: list[Packet], picture_count: int) -> Packet:
    if picture_count != 1:  # two for a pair of fields
        raise UnsupportedStreamError(f"a packet holds {picture_count} pictures")
    return units[0] if len(units) == 1 else b"".join(units)


def _parse_h264(extradata: bytes, packet: memoryview, starts_run: bool) -> Picture:
    units: list[Packet] = []
    picture_count, is_reference, is_entry_point = 0, False, False
    for unit in _split_units(packet):
        unit_type = unit[4] & 31
        if unit_type in _H264_PARAMETER_SETS:
            _validate_parameter_set(unit, extradata)
            continue
        if unit_type in _H264_EXTENSIONS:
            raise UnsupportedStreamError(f"the stream has H.264 NAL units of type {unit_type}")
        if unit_type in (_H264_SLICE, _H264_IDR) and len(unit) > 5:
            picture_count += unit[5] >> 7  # first_mb_in_slice is 0
            is_reference |= bool(unit[4] & 0x60)
            is_entry_point = unit_type == _H264_IDR
        units.append(unit)
    # Two IDR pictures that become adjacent may have equal slice headers, so mark where the second one starts.
    if starts_run and units and units[0][4] & 31 != _H264_DELIMITER:
        units.insert(0, _H264_DELIMITER_UNIT)
    return Picture(_join_picture(units, picture_count), is_reference, is_entry_point)


def _parse_hevc(extradata: bytes, sublayer_count: int, packet: memoryview, starts_run: bool) -> Picture:
    units: list[Packet] = []
    picture_count, is_reference, is_entry_point, is_broken_link = 0, False, False, False
    for unit in _split_units(packet):
        if len(unit) < 6 or unit[4] & 1 or unit[5] >> 3:
            raise UnsupportedStreamError("the stream has several HEVC layers")
        unit_type = unit[4] >> 1
        if unit_type in _HEVC_PARAMETER_SETS:
            _validate_parameter_set(unit, extradata)
            continue
        if unit_type < 32 and len(unit) > 6:
            picture_count += unit[6] >> 7  # first_slice_segment_in_pic_flag
            # Even types below 16 are unreferenced within their temporal sub-layer, but not from higher ones.
            is_reference |= unit_type >= _HEVC_BLA or unit_type % 2 == 1 or unit[5] & 7 < sublayer_count
            is_entry_point = _HEVC_BLA <= unit_type <= _HEVC_CRA
            is_broken_link = is_entry_point and unit_type not in _HEVC_IDR_TYPES
        if unit_type == _HEVC_CRA and starts_run:  # a broken link resets the picture order count and the references
            units += [unit[:4], bytes([_HEVC_BLA << 1]), unit[5:]]
        else:
            units.append(unit)
    return Picture(_join_picture(units, picture_count), is_reference, is_entry_point, is_broken_link)


def _parse_mpeg4(packet: memoryview, starts_run: bool) -> Picture:
    _, start_code, header = bytes(packet[:_MPEG4_HEADER_BYTES]).partition(_MPEG4_VOP)
    if not (start_code and header) or header[0] >> 6 > 1:
        raise UnsupportedStreamError("a packet does not start with an I-VOP or a P-VOP")
    return Picture(packet, True, header[0] >> 6 == 0)


def _parse_vp9(packet: memoryview, starts_run: bool) -> Picture:
    # Frame marker, profile 0, not a repeat of an earlier frame, shown; and no superframe index.
    if packet[0] & 0xFA != 0x82 or packet[-1] & 0xE0 == 0xC0:
        raise UnsupportedStreamError("the stream has hidden or repeated VP9 frames")
    return Picture(packet, True, not packet[0] & 4)
