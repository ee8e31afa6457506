"""Indexes a file by decoding all of it once, since container headers are unreliable."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType

from fastvar.structures.samples import DEFAULT_FPS
from fastvar.utils.errors import VideoError
from fastvar.video.container import compute_plane_checksum, get_plane_bytes, open_container_stream, validate_header_size
from fastvar.video.correction.levels import LevelMeter, LevelRange
from fastvar.video.correction.pixels import FrameConverter, get_orientation, get_pixel_format, get_sensor_format
from fastvar.video.correction.timestamps import estimate_frame_interval
from fastvar.video.fingerprint import ContentHasher
from fastvar.video.forward.clock import StreamFormat
from fastvar.video.forward.decoder import PacketTiming, SequentialDecoder, get_packet_timing
from fastvar.video.frame_directory import (
    count_frames,
    has_wide_samples,
    list_frames,
    open_image,
    read_upright_size,
    read_wide_samples,
)
from fastvar.video.frame_index import (
    FLOW_CODEC,
    FRAME_DTYPE,
    FRAMES_CODEC,
    PACKET_DTYPE,
    CodecParameters,
    FrameIndex,
    VideoMetadata,
)
from fastvar.video.nvdec_format import has_nvdec_format

_MAX_TRUNCATED_PACKETS = 2  # truncation corrupts at most this many packets at the end
_MAX_FLAG_LEAD_PACKETS = 2  # a parser attaches the flag of a discontinuity up to this many packets early
_MAX_PACKET_HEADER_BYTES = 32  # between a packet's position and its data
_MAX_PACKET_GAP_BYTES = 256  # exceeds Matroska's overhead between two packets
_ERROR_CONCEALING_DECODERS = ("hevc", "mjpeg")  # these report corruption only with err_detect=explode
# These overwrite changed blocks of the previous frame, so even a truncated packet produces only valid pixels.
_BLOCK_UPDATE_DECODERS = ("cinepak", "msrle", "msvideo1", "qtrle")


class _Packet(NamedTuple):
    position: int
    offset: int
    size: int
    timing: PacketTiming
    is_key: bool


FrameListener = Callable[[av.VideoFrame, PacketTiming, StreamFormat], object]


def index_video(
    path: Path, strict: bool = True, on_frame: FrameListener | None = None
) -> tuple[VideoMetadata, FrameIndex]:
    """Decode the file `path` and return its index.

    With `strict`, decoders report the errors that they can conceal. `on_frame` receives the frames of the first
    attempt in display order, which can differ from those of the index if the file is damaged.
    """
    with open_container_stream(path) as (container, stream), path.open("rb", buffering=0) as file:
        strict &= stream.codec_context.name in _ERROR_CONCEALING_DECODERS
        if strict:
            stream.codec_context.options |= {"err_detect": "explode"}
        indexer = _Indexer(path, container, stream, file.fileno())
        indexer.decode_stream(on_frame)
        if strict and indexer.first_key_packet in indexer.corrupt_packets:  # an encoder quirk, such as a malformed SEI
            return index_video(path, strict=False)
        return indexer.build_index()


def index_frame_directory(directory: Path) -> VideoMetadata:
    """Return the metadata of `directory`. Its digest covers the bytes of every frame."""
    frame_names, flow_names = list_frames(directory)
    paths, frame_count = [directory / name for name in frame_names or flow_names], count_frames(frame_names, flow_names)
    width, height = read_upright_size(paths[0])
    hasher, duration = ContentHasher(), frame_count / DEFAULT_FPS
    for path in paths:
        hasher.add_image(path)
    identity = hasher.compute_identity(list(range(len(paths))), np.arange(len(paths)) / DEFAULT_FPS, duration)
    codec, size_bytes = FRAMES_CODEC if frame_names else FLOW_CODEC, sum(path.stat().st_size for path in paths)
    return VideoMetadata(
        frame_count, duration, width, height, codec, "pyav", size_bytes, *identity, level_range=_measure_levels(paths)
    )


def _measure_levels(image_paths: list[Path]) -> LevelRange | None:
    """Return None unless all of `image_paths` have more than 8 bits per sample, in a narrow range."""
    meter = LevelMeter()
    for path in image_paths:
        with open_image(path) as image:
            if not has_wide_samples(image):
                return None
            meter.add_frame(read_wide_samples(path, image))
    return meter.get_level_range()


class _Indexer(SequentialDecoder):
    """The state of one sequential decode. Packets are identified by their index in stored order."""

    def __init__(self, path: Path, container: InputContainer, stream: av.VideoStream, file_descriptor: int) -> None:
        self.path, self.container, self.stream, self.file_descriptor = path, container, stream, file_descriptor
        super().__init__(stream)
        self.stream_format = StreamFormat.from_stream(container, stream)
        self.extradata = self.decoder.extradata or b""
        self.packets: list[_Packet] = []
        self.frames: list[tuple[int, int]] = []  # packet index and checksum
        self.frame_formats: set[tuple[int, int, str, int, int]] = set()
        self.first_frame: av.VideoFrame | None = None
        self.flagged_packets: list[int] = []  # by the demuxer, as incomplete or discontinuous
        self.packets_after_gaps: list[int] = []
        self.b_frame_run = self.max_b_frame_run = 0
        self.is_interlaced = False
        self.level_meter = LevelMeter()
        self.content_hasher = ContentHasher()
        self.content_hasher.add_coded_data(self.extradata)

    def decode_stream(self, on_frame: FrameListener | None) -> None:
        try:
            for index, packet in enumerate(self._iter_video_packets()):
                self._record_packet(packet, index)
                self._record_frames(packet, index, on_frame)
                if self.corrupt_packets and index - min(self.corrupt_packets) > _MAX_TRUNCATED_PACKETS:
                    break
        except av.InvalidDataError:
            self.corrupt_packets.append(len(self.packets))
        self._record_frames(None, len(self.packets) - 1, on_frame)
        if self.decoder.name not in _BLOCK_UPDATE_DECODERS:
            for index in self._find_flagged_damage():
                self._record_corruption(index)

    def _is_near_end(self, packet_index: int) -> bool:
        return packet_index >= len(self.packets) - _MAX_TRUNCATED_PACKETS

    def _find_flagged_damage(self) -> list[int]:
        """Return the flagged packets that are truncated, or after which reference frames are missing.

        A decoder may report neither. Other flags, such as those between concatenated segments, are not damage.
        """
        if not self.flagged_packets:
            return []
        intervals = np.diff([packet.timing.dts for packet in self.packets])
        is_gap = (intervals < 0) | (intervals > 1.5 * estimate_frame_interval(intervals, math.inf))
        is_loss = is_gap & np.array([not packet.is_key for packet in self.packets[1:]], bool)
        return [
            index
            for index in self.flagged_packets
            if self._is_near_end(index) or is_loss[max(0, index - 1) : index + _MAX_FLAG_LEAD_PACKETS].any()
        ]

    def _iter_video_packets(self) -> Iterator[av.Packet]:
        """Also record where the demuxer skipped bytes that belong to no stream."""
        position, end = -1, math.inf
        for packet in self.container.demux():
            if packet.pos is not None:
                if packet.pos - end > _MAX_PACKET_GAP_BYTES:
                    self.packets_after_gaps.append(len(self.packets))
                end = (end if packet.pos == position else packet.pos) + packet.size  # laced packets share a position
                end += sum(side_data.data_size for side_data in packet.iter_sidedata())
                position = packet.pos
            if packet.size and packet.stream_index == self.stream.index:
                yield packet

    def _find_packet_losses(self) -> list[int]:
        """Matroska's demuxer skips corrupt data silently, which leaves a gap in both the bytes and the timestamps."""
        if "matroska" not in self.container.format.name or not self.packets_after_gaps:
            return []
        pts = np.array([packet.timing.pts for packet in self.packets])
        pts_gaps = np.minimum.accumulate(pts[::-1])[::-1][1:] - np.maximum.accumulate(pts)[:-1]
        max_gap = 1.5 * estimate_frame_interval(np.diff(np.sort(pts)), math.inf)
        return [index for index in self.packets_after_gaps if 0 < index < len(pts) and pts_gaps[index - 1] > max_gap]

    def _record_packet(self, packet: av.Packet, index: int) -> None:
        self.content_hasher.add_coded_data(memoryview(packet))
        position = offset = -1 if packet.pos is None else packet.pos
        if position >= 0:
            data = os.pread(self.file_descriptor, packet.size + _MAX_PACKET_HEADER_BYTES, position)
            header_size = data.find(memoryview(packet))
            offset = position + header_size if header_size >= 0 else -1
        self.packets.append(
            _Packet(position, offset, packet.size, get_packet_timing(packet, index), packet.is_keyframe)
        )
        if packet.is_corrupt:
            self.flagged_packets.append(index)

    def _record_frames(self, packet: av.Packet | None, index: int, on_frame: FrameListener | None) -> None:
        for frame, frame_packet in self.decode_packet(packet, index):
            self._record_frame(frame, frame_packet)
            if on_frame:
                on_frame(frame, self.packets[frame_packet].timing, self.stream_format)

    def _record_frame(self, frame: av.VideoFrame, packet_index: int) -> None:
        self.first_frame = self.first_frame or frame
        self.content_hasher.add_frame(frame)
        self.frames.append((packet_index, int(compute_plane_checksum(get_plane_bytes(frame, 0)))))
        self.frame_formats.add((frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range))
        self.is_interlaced |= frame.interlaced_frame
        if get_sensor_format(self.first_frame.format.name):
            self.level_meter.add_frame(FrameConverter(frame.width, frame.height).convert_to_samples(frame))
        self.b_frame_run = self.b_frame_run + 1 if frame.pict_type == PictureType.B else 0
        self.max_b_frame_run = max(self.max_b_frame_run, self.b_frame_run)

    def build_index(self) -> tuple[VideoMetadata, FrameIndex]:
        valid_count = min(self.corrupt_packets + self._find_packet_losses(), default=len(self.packets))
        if valid_count < len(self.packets) - _MAX_TRUNCATED_PACKETS:
            raise VideoError(self.path, f"is damaged near frame {valid_count}; replace it, or cut that part out")
        valid_indices = [index for index, frame in enumerate(self.frames) if frame[0] < valid_count]
        self.frames = [self.frames[index] for index in valid_indices]
        if not self.frames or self.first_frame is None:
            validate_header_size(self.path)
            raise VideoError(self.path, "has no frame that decodes")
        frames, codec = self._build_frame_table(), self._build_codec_parameters(self.first_frame)
        timings = [packet.timing for packet in self.packets]
        frame_timings = [timings[packet_index] for packet_index, _ in self.frames]
        frames["timestamp"], is_retimed = self.stream_format.compute_timestamps(frame_timings, timings)
        if not codec.is_planar:  # raises here, and not at the first read, if FFmpeg cannot convert the format
            FrameConverter(codec.width, codec.height).convert_to_rgb(self.first_frame)
        width, height, pixel_aspect = codec.width, codec.height, self.stream_format.pixel_aspect
        if codec.orientation.transpose:
            width, height, pixel_aspect = height, width, 1 / pixel_aspect
        interval_seconds = estimate_frame_interval(np.diff(frames["timestamp"]), self.stream_format.nominal_interval)
        packet_rows = [
            (*packet[:3], int(np.nan_to_num(np.fmin(packet.timing.pts, packet.timing.dts)))) for packet in self.packets
        ]
        frame_index = FrameIndex(codec, frames, np.array(packet_rows, PACKET_DTYPE))
        duration = self.stream_format.compute_end_seconds(frames["timestamp"], frame_timings[-1])
        metadata = VideoMetadata(
            len(frames),
            duration,
            width,
            height,
            self.decoder.codec.canonical_name,
            "nvdec" if has_nvdec_format(frame_index) else "pyav",
            os.fstat(self.file_descriptor).st_size,
            *self.content_hasher.compute_identity(
                valid_indices, frames["timestamp"], duration, codec.orientation, pixel_aspect
            ),
            pixel_aspect,
            self._format_warning(interval_seconds),
            is_retimed=is_retimed,
            level_range=self.level_meter.get_level_range(),
        )
        return metadata, frame_index

    def _build_frame_table(self) -> np.ndarray:
        table = np.zeros(len(self.frames), FRAME_DTYPE)
        table["packet"], table["checksum"] = zip(*self.frames, strict=True)
        packet_indices = table["packet"]
        # In display order, so that a frame displayed before its key frame starts from the previous key frame.
        if all(frame_format[2] != "pal8" for frame_format in self.frame_formats):  # any packet may set the palette
            is_key = np.array([packet.is_key for packet in self.packets])[packet_indices]
            table["key_packet"] = np.minimum(np.maximum.accumulate(np.where(is_key, packet_indices, 0)), packet_indices)
        return table

    def _build_codec_parameters(self, frame: av.VideoFrame) -> CodecParameters:
        pixel_format = get_pixel_format(frame)
        return CodecParameters(
            decoder=self.decoder.name,
            codec_id=self.decoder.codec.id,
            tag=_get_codec_tag(self.decoder),
            extradata=self.extradata.hex(),
            width=frame.width,
            height=frame.height,
            pixel_format=pixel_format.name,
            color_space=pixel_format.color_space,
            full_range=pixel_format.full_range,
            orientation=get_orientation(frame),
            is_planar=len(self.frame_formats) == 1 and pixel_format.is_planar,
            is_interlaced=self.is_interlaced,
            is_contiguous=all(packet.offset >= 0 for packet in self.packets),
            # The decoder buffers each packed B-frame until the next packet, so skipping one loses those after it.
            lead_packet_count=max(0, self.max_b_frame_run - 1) if self.decoder.name == "mpeg4" else 0,
        )

    def _format_warning(self, interval_seconds: float) -> str:
        is_truncated = self.corrupt_packets or any(map(self._is_near_end, self.flagged_packets))
        if is_truncated or self._compute_missing_seconds() > 3 * interval_seconds:
            return f"ends early, as if truncated; its first {len(self.frames)} frames are used"
        if self.first_key_packet:
            return f"starts without a key frame; its first {self.first_key_packet} frames are skipped"
        return ""

    def _compute_missing_seconds(self) -> float:
        """Return the duration in the container's header minus the duration of the packets."""
        time_base, format_name = float(self.stream.time_base or 0), self.container.format.name
        if format_name == "avi":
            return (self.stream.frames - self.packets[-1].timing.dts - 1) * time_base
        end_seconds = max(packet.timing.pts + packet.timing.duration for packet in self.packets) * time_base
        if "mp4" in format_name:
            return ((self.stream.start_time or 0) + (self.stream.duration or 0)) * time_base - end_seconds
        if "matroska" in format_name and len(self.container.streams) == 1:
            return (self.container.duration or 0) / av.time_base - end_seconds
        return 0


def _get_codec_tag(decoder: av.VideoCodecContext) -> int:
    """Return the FourCC, by which a decoder enables workarounds for particular encoders."""
    try:
        return int.from_bytes(decoder.codec_tag.encode(), "little")
    except UnicodeDecodeError:
        return 0
