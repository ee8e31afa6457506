"""Copies only the packets that a clip's frames depend on into an MP4 file in memory."""

import io
import os
from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np
from av.bitstream import BitStreamFilterContext

from fastvar.data.dali.bitstream import PacketParser, UnsupportedStreamError, create_parser, replace_parameter_sets
from fastvar.data.dali.mp4 import Packet, Track, write_mp4
from fastvar.video.container import compute_plane_checksum, get_plane_bytes
from fastvar.video.file_source import VideoFileSource
from fastvar.video.frame_batch import BT601
from fastvar.video.frame_index import FrameIndex

MAX_REORDER_DISTANCE = 6  # packets; DALI 2.4 sorts pictures into display order within a window of 8
MAX_READ_GAP = 64 << 10  # bytes of other streams that are read rather than skipped with another system call

# Without a cropping window, DALI 2.4 reuses its NVDEC sessions. Tagged as full-range BT.601, the samples of any
# limited-range matrix are converted by one known formula, with headroom for values that would otherwise be clipped.
_SEQUENCE_EDITS = (
    f"crop_left=0:crop_top=0:crop_right=0:crop_bottom=0:video_full_range_flag=1:matrix_coefficients={BT601}"
)

_edited_tracks: dict[Track, Track | None] = {}


class EncodedClip(NamedTuple):
    """The input of `fn.decoders.video`.

    Attributes:
        data: uint8 [bytes], an MP4 file.
        frame_indices: int32 [F], the requested frames in the display order of that file.
    """

    data: np.ndarray
    frame_indices: np.ndarray


def get_track(video: VideoFileSource) -> Track:
    """Return the stream description that `remux_clip` writes. Its frames may be padded at the right and the bottom.

    Raises:
        UnsupportedStreamError: The edited headers do not decode to the indexed picture.
    """
    codec_parameters = video.frame_index.codec_parameters
    original = Track(
        codec_parameters.decoder,
        bytes.fromhex(codec_parameters.extradata),
        codec_parameters.width,
        codec_parameters.height,
    )
    if original.codec not in ("h264", "hevc"):
        return original
    if original not in _edited_tracks:
        _edited_tracks[original] = _edit_sequence(original, video)
    if (track := _edited_tracks[original]) is None:
        raise UnsupportedStreamError("the sequence parameter set cannot be edited")
    return track


def remux_clip(video: VideoFileSource, frame_indices: np.ndarray, padding_frame_count: int = 0) -> EncodedClip:
    """Return the packets for the distinct, ascending `frame_indices` of a whole video that `has_nvdec_format`.

    Each group of pictures ends at its last required packet, and unreferenced pictures are omitted unless requested.
    `padding_frame_count` copies of a key frame are appended, and the last of them is requested after `frame_indices`.

    Raises:
        UnsupportedStreamError: DALI's decoder could return wrong frames.
        OSError: The file cannot be read.
    """
    frame_index, track = video.frame_index, get_track(video)
    parse = create_parser(track.codec, bytes.fromhex(frame_index.codec_parameters.extradata))
    requested = set(frame_indices.tolist())
    packets: list[Packet] = []
    included_frames, key_packets = [], []
    for first, last in find_packet_runs(frame_index, frame_indices):
        run_frames = frame_index.packet_frames[first : last + 1].tolist()
        if min(run_frames, default=-1) < 0:
            raise UnsupportedStreamError("a packet has no frame")
        for index, (frame, packet) in enumerate(zip(run_frames, _read_packets(video, first, last), strict=True)):
            picture = parse(packet, index == 0)
            if index == 0 and not picture.is_entry_point:
                raise UnsupportedStreamError("a key frame is not an entry point")
            if index == 0 and not picture.is_broken_link:
                key_packets.append(picture.data)
            # Frames shown before the entry point are predicted from the previous group of pictures.
            if frame >= run_frames[0] and (picture.is_reference or frame in requested):
                packets.append(picture.data)
                included_frames.append(frame)
    if not requested.issubset(included_frames):
        raise UnsupportedStreamError("a requested frame has no packet of its own after an entry point")
    display_order = np.sort(included_frames)
    ranks = display_order.searchsorted(included_frames)
    if (np.arange(len(ranks)) - ranks).max() > MAX_REORDER_DISTANCE:
        raise UnsupportedStreamError("frames are reordered over too many packets")
    requested_ranks = display_order.searchsorted(frame_indices)
    if padding_frame_count:
        packets += [
            min(key_packets, key=len) if key_packets else _read_first_key_packet(video, parse)
        ] * padding_frame_count
        ranks = np.append(ranks, np.arange(len(ranks), len(packets)))
        requested_ranks = np.append(requested_ranks, len(packets) - 1)
    data = np.frombuffer(write_mp4(track, packets, ranks), np.uint8)
    return EncodedClip(data, requested_ranks.astype(np.int32))


def find_packet_runs(frame_index: FrameIndex, frame_indices: np.ndarray) -> list[tuple[int, int]]:
    """Return the disjoint ranges of packets, as first and last index, that ascending `frame_indices` depend on."""
    frames = frame_index.frames[frame_indices]
    runs: list[tuple[int, int]] = []
    for first, last in sorted(zip(frames["key_packet"].tolist(), frames["packet"].tolist(), strict=True)):
        if runs and first <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(runs[-1][1], last)
        else:
            runs.append((first, last))
    return runs


def _read_first_key_packet(video: VideoFileSource, parse: PacketParser) -> Packet:
    packet_index = int(video.frame_index.frames["key_packet"][0])
    (packet,) = _read_packets(video, packet_index, packet_index)
    picture = parse(packet, True)
    if picture.is_broken_link or not picture.is_entry_point:
        raise UnsupportedStreamError("the stream does not start with an IDR picture")
    return picture.data


def _read_packets(video: VideoFileSource, first: int, last: int) -> Iterator[memoryview]:
    rows = video.frame_index.packets[first : last + 1]
    starts, ends = rows["offset"].tolist(), (rows["offset"] + rows["size"]).tolist()
    breaks = [index for index in range(1, len(rows)) if not 0 <= starts[index] - ends[index - 1] <= MAX_READ_GAP]
    descriptor = os.open(video.path, os.O_RDONLY)
    try:
        for low, high in zip([0, *breaks], [*breaks, len(rows)], strict=True):
            base, size = starts[low], ends[high - 1] - starts[low]
            block = memoryview(os.pread(descriptor, size, base))
            if len(block) < size:
                raise UnsupportedStreamError("the file is shorter than when it was indexed")
            yield from (block[starts[index] - base : ends[index] - base] for index in range(low, high))
    finally:
        os.close(descriptor)


def _edit_sequence(track: Track, video: VideoFileSource) -> Track | None:
    """Apply `_SEQUENCE_EDITS`, and decode a key frame to learn the coded size and to verify the result."""
    frames = video.frame_index.frames
    key_frames = frames[frames["key_packet"] == frames["packet"]]
    if not len(key_frames):
        raise UnsupportedStreamError("no key frame is shown")
    (packet,) = _read_packets(video, int(key_frames[0]["packet"]), int(key_frames[0]["packet"]))
    picture = create_parser(track.codec, track.extradata)(packet, True)
    source = io.BytesIO(write_mp4(track, [picture.data], np.zeros(1, int)))
    try:
        with av.open(source, format="mp4") as container, av.open(io.BytesIO(), "w", format="null") as output:
            edited = output.add_stream_from_template(container.streams.video[0])
            BitStreamFilterContext(f"{track.codec}_metadata={_SEQUENCE_EDITS}", container.streams.video[0], edited)
            extradata = replace_parameter_sets(track.codec, track.extradata, edited.codec_context.extradata or b"")
        decoder = av.CodecContext.create(track.codec, "r")
        decoder.extradata, decoder.thread_count = extradata, 1
        decoded = [*decoder.decode(av.Packet(bytes(picture.data))), *decoder.decode(None)]
    except av.FFmpegError:
        return None
    if len(decoded) != 1 or not isinstance(frame := decoded[0], av.VideoFrame):
        return None
    luma = get_plane_bytes(frame, 0)
    visible = luma[: track.height, : luma.shape[1] // frame.width * track.width]
    if compute_plane_checksum(visible) != key_frames[0]["checksum"]:
        return None
    return Track(track.codec, extradata, frame.width, frame.height)
