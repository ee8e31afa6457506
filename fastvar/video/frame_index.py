"""The records that indexing a video produces, and their format in the cache."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np

from fastvar.video.correction.levels import LevelRange
from fastvar.video.frame_batch import Orientation

# `timestamp` is in seconds. Decoding starts at the packet index `key_packet`, and `packet` holds the frame.
FRAME_DTYPE = np.dtype([("timestamp", "f8"), ("key_packet", "i4"), ("packet", "i4"), ("checksum", "u8")])
# In bytes, `position` is what the demuxer reports and `offset` is where the data starts. `timestamp` is the seek
# target, in the stream's time base.
PACKET_DTYPE = np.dtype([("position", "i8"), ("offset", "i8"), ("size", "i8"), ("timestamp", "i8")])
FRAMES_CODEC = "frames"  # the `codec` of a directory of frames
FLOW_CODEC = "flow"  # and of one that has only flow images


@dataclass(frozen=True, slots=True)
class VideoMetadata:
    """The summary of a video file or frame directory."""

    frame_count: int  # of frames that decode
    duration_seconds: float
    width: int  # of an upright frame
    height: int
    codec: str
    decoder: Literal["nvdec", "pyav"]  # "nvdec" if the format qualifies for NVDEC
    size_bytes: int
    digest: str  # equal only for videos with the same frames and timestamps
    fingerprint: str  # similar for videos that look the same; see `structures.fingerprints`
    pixel_aspect: float = 1.0  # width / height of an upright pixel
    warning: str = ""  # describes a defect that leaves the file usable
    is_retimed: bool = False  # the container's timestamps were repaired
    level_range: LevelRange | None = None  # of samples with more than 8 bits, if it is stretched to 8 bits


@dataclass(frozen=True)
class CodecParameters:
    """What a decoder needs to decode the packets of a file without its demuxer."""

    decoder: str  # FFmpeg's name
    codec_id: int
    tag: int  # the FourCC
    extradata: str  # in hexadecimal
    width: int  # of a stored frame
    height: int
    pixel_format: str
    color_space: int
    full_range: bool
    orientation: Orientation
    is_planar: bool  # all frames have this size and format, and their planes need no conversion
    is_interlaced: bool  # some frame is flagged as two fields
    is_contiguous: bool  # every packet is one byte range of the file
    lead_packet_count: int  # packets before a frame's own that must be decoded even if they are not references


@dataclass(frozen=True)
class FrameIndex:
    """The frame and packet tables of a file, which give random access to its frames."""

    codec_parameters: CodecParameters
    frames: np.ndarray  # FRAME_DTYPE, in display order
    packets: np.ndarray  # PACKET_DTYPE, in stored order

    @cached_property
    def packet_frames(self) -> np.ndarray:
        """int32 [packets]: the index of the frame that each packet holds, or -1 if it holds none."""
        frame_indices = np.full(len(self.packets), -1, np.int32)
        frame_indices[self.frames["packet"]] = np.arange(len(self.frames))
        return frame_indices

    def to_bytes(self) -> bytes:
        """Return the cache entry: one line of JSON, then the two tables."""
        header = json.dumps([len(self.frames), vars(self.codec_parameters)]).encode()
        return b"".join([header, b"\n", self.frames.tobytes(), self.packets.tobytes()])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse `data`, a result of `to_bytes`."""
        header, _, tables = data.partition(b"\n")
        frame_count, stored = json.loads(header)
        stored["orientation"] = Orientation(*stored["orientation"])
        frames = np.frombuffer(tables, FRAME_DTYPE, frame_count)
        return cls(CodecParameters(**stored), frames, np.frombuffer(tables, PACKET_DTYPE, offset=frames.nbytes))
