"""Determines from its index whether a file qualifies for DALI's NVDEC decoder."""

import numpy as np

from fastvar.video.frame_batch import LUMA_COEFFICIENTS
from fastvar.video.frame_index import FrameIndex

BIT_DEPTHS = {"yuv420p": 8, "yuvj420p": 8, "yuv420p10le": 10}
MACROBLOCK_SIZE = 16

_H264_PROFILES = (66, 77, 100)  # Baseline, Main, High
_HEVC_PROFILES = (1, 2)  # Main, Main 10
_MPEG4_SIMPLE_PROFILE = b"\0\0\1\xb0"  # followed by a byte whose high half is 0
_PLACEHOLDER_BYTES = 20  # an MPEG-4 packet smaller than this may hold no frame


def has_nvdec_format(frame_index: FrameIndex) -> bool:
    """Return whether the codec, profile and packets in `frame_index` qualify. The driver is checked separately."""
    codec, extradata = frame_index.codec_parameters, bytes.fromhex(frame_index.codec_parameters.extradata)
    if not (codec.is_contiguous and codec.pixel_format in BIT_DEPTHS and codec.color_space in LUMA_COEFFICIENTS):
        return False
    if codec.is_interlaced:  # DALI returns both fields in one frame
        return False
    if codec.decoder == "hevc":  # an hvcC record, with four-byte NAL unit lengths
        return (
            len(extradata) > 23 and extradata[0] == 1 and extradata[1] & 31 in _HEVC_PROFILES and extradata[21] & 3 == 3
        )
    if not codec.is_planar:
        return False
    if codec.decoder == "h264":  # an avcC record, with four-byte NAL unit lengths
        return len(extradata) > 7 and extradata[0] == 1 and extradata[1] in _H264_PROFILES and extradata[4] & 3 == 3
    # DALI 2.4 creates an NVDEC session for every clip whose frames are smaller than their macroblocks.
    if codec.width % MACROBLOCK_SIZE or codec.height % MACROBLOCK_SIZE:
        return False
    if not np.array_equal(
        frame_index.frames["packet"], np.arange(len(frame_index.packets))
    ):  # B-frames, or missing frames
        return False
    if codec.decoder == "mpeg4":
        is_simple = extradata.startswith(_MPEG4_SIMPLE_PROFILE) and extradata[4:5] < b"\x10"
        return is_simple and bool(frame_index.packets["size"].min() >= _PLACEHOLDER_BYTES)
    return codec.decoder == "vp9"
