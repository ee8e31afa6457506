"""The inputs that a device's decoder accepts: the driver's limits, the first-use check, and the rejections so far."""

import threading
from functools import cache
from typing import Any

import numpy as np
import torch

from fastvar.data.dali.agreement import FORMATS, StreamFormat, find_decoder_error
from fastvar.data.dali.bitstream import UnsupportedStreamError
from fastvar.data.dali.driver import DecoderLimits, DriverError, find_library_error, query_limits
from fastvar.data.dali.pipeline import BUFFERED_FRAME_COUNT, count_padding_frames
from fastvar.data.dali.remux import EncodedClip, get_track, remux_clip
from fastvar.utils.console import print_notice_once
from fastvar.video.file_source import VideoFileSource
from fastvar.video.frame_batch import BT601, LUMA_COEFFICIENTS
from fastvar.video.nvdec_format import BIT_DEPTHS, MACROBLOCK_SIZE, has_nvdec_format

# The decoded RGB frames of one clip, and of one pipeline run of several, as fractions of the GPU's memory.
CLIP_MEMORY_FRACTION, RUN_MEMORY_FRACTION = 1 / 12, 1 / 32
CPU_MEMORY_BYTES = 8 << 30  # replaces the GPU's memory when DALI decodes on the CPU

_creation_lock = threading.Lock()


class Nvdec:
    """DALI's decoder on one device. On the CPU, it takes only limited-range BT.601 VP9."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        memory_bytes = (
            torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else CPU_MEMORY_BYTES
        )
        self.max_clip_bytes, self.max_run_bytes = (
            int(memory_bytes * CLIP_MEMORY_FRACTION),
            int(memory_bytes * RUN_MEMORY_FRACTION),
        )
        self._lock = threading.Lock()
        self._limits: dict[StreamFormat, DecoderLimits | str] = {}  # or why the format is not used
        self._checked: set[StreamFormat] = set()
        self._rejected: set[str] = set()

    def encode_clip(self, video: VideoFileSource, frame_indices: np.ndarray) -> EncodedClip | None:
        """Return the decoder's input for distinct, ascending frames of the whole video. None if the CPU must decode."""
        if not has_nvdec_format(video.frame_index) or self.is_rejected(video):
            return None
        if count_decoded_bytes(video, len(frame_indices)) > self.max_clip_bytes:
            return None
        try:
            return (
                remux_clip(video, frame_indices, count_padding_frames(self.device))
                if self._accepts_stream(video)
                else None
            )
        except (UnsupportedStreamError, OSError):  # the CPU decoder reports a file that cannot be read
            return None

    def is_rejected(self, video: VideoFileSource) -> bool:
        """Return whether DALI has failed on a file with the codec, bit depth and frame size of `video`."""
        return _get_stream_name(video) in self._rejected

    def reject_stream(self, video: VideoFileSource, reason: str) -> None:
        """Send all files of this one's codec, bit depth and frame size to the CPU from now on."""
        with self._lock:
            if not self.is_rejected(video):
                self._rejected.add(_get_stream_name(video))
                print_notice_once(
                    f"The CPU decodes {_get_stream_name(video)} videos, as DALI failed on {video.path}: {reason}"
                )

    def describe_limits(self) -> dict[str, Any]:
        """Return the limits in force, as JSON-compatible values."""
        with self._lock:
            limits = {stream_format.name: self._get_limits(stream_format) for stream_format in FORMATS}
        return {
            "max_clip_bytes": self.max_clip_bytes,
            "formats": {name: value if isinstance(value, str) else value._asdict() for name, value in limits.items()},
            "rejected": sorted(self._rejected),
        }

    def _accepts_stream(self, video: VideoFileSource) -> bool:
        codec_parameters = video.frame_index.codec_parameters
        if self.device.type != "cuda":
            is_bt601 = (
                LUMA_COEFFICIENTS[codec_parameters.color_space] == LUMA_COEFFICIENTS[BT601]
                and not codec_parameters.full_range
            )
            return codec_parameters.decoder == "vp9" and is_bt601
        if error_message := find_library_error():
            with self._lock:
                print_notice_once(f"The CPU decodes all videos, because NVDEC's library did not load: {error_message}")
            return False
        track = get_track(video)
        is_aligned = not (track.width % MACROBLOCK_SIZE or track.height % MACROBLOCK_SIZE)
        stream_format = StreamFormat(track.codec, BIT_DEPTHS[codec_parameters.pixel_format], is_aligned)
        if stream_format not in FORMATS:
            return False
        with self._lock:
            limits = self._get_limits(stream_format)
            if not isinstance(limits, str) and not limits.accepts_size(track.width, track.height):
                return False
            if not isinstance(limits, str) and stream_format not in self._checked:
                limits = self._limits[stream_format] = find_decoder_error(stream_format, self.device) or limits
                self._checked.add(stream_format)
            if isinstance(limits, str):
                print_notice_once(f"The CPU decodes {stream_format.name} videos, because NVDEC is not usable: {limits}")
        return not isinstance(limits, str)

    def _get_limits(self, stream_format: StreamFormat) -> DecoderLimits | str:
        if stream_format not in self._limits:
            codec, bit_depth, _ = stream_format
            try:
                self._limits[stream_format] = query_limits(self.device.index, codec, bit_depth)
            except DriverError as error:
                self._limits[stream_format] = str(error)
        return self._limits[stream_format]


def get_nvdec(device: torch.device) -> Nvdec:
    """Return the one object for `device` in this process."""
    with _creation_lock:
        return _create_nvdec(device)


def count_decoded_bytes(video: VideoFileSource, frame_count: int) -> int:
    """Return the device memory that DALI's decoder allocates for `frame_count` distinct frames of `video`."""
    return (frame_count + BUFFERED_FRAME_COUNT) * video.width * video.height * 3


@cache
def _create_nvdec(device: torch.device) -> Nvdec:
    return Nvdec(device)


def _get_stream_name(video: VideoFileSource) -> str:
    codec = video.frame_index.codec_parameters
    return f"{codec.width}x{codec.height} {StreamFormat(codec.decoder, BIT_DEPTHS[codec.pixel_format]).name}"
