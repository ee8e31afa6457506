"""Reads arbitrary frames of an indexed file, decoding only from the key frames that they depend on.

Every frame is verified against the checksum that the sequential decode stored in the index. If seeking produces a
different frame, as it can after a key frame that is not a clean entry point, the file is decoded from its start.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, product
from pathlib import Path
from typing import Self

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from fastvar.utils.errors import VideoError
from fastvar.video.container import compute_plane_checksum, get_plane_bytes, iter_packets, open_container_stream
from fastvar.video.correction.pixels import FrameConverter, deinterlace_frame, deinterlace_planes
from fastvar.video.frame_batch import FrameBatch, allocate_planes, get_yuv_to_rgb_matrix
from fastvar.video.frame_index import FrameIndex, VideoMetadata
from fastvar.video.index_cache import load_file_index
from fastvar.video.native_decoder import decode_file_frames
from fastvar.video.source import VideoSource

_MIN_SEEK_PACKETS = 8  # decoding through a shorter gap is faster than seeking
_MAX_REORDER_PACKETS = 64  # the longest delay between a packet and its frame
_SEEK_MARGINS = (0, 16, 256)  # packets before the target, tried in turn


class VideoFileSource(VideoSource):
    """The frames of a video file.

    Args:
        path: The file.
        file_key: The result of `get_file_cache_key(path)`.
        file_index: The result of `index_video(path)`. By default it is read from the cache, or computed.
    """

    path: Path

    def __init__(self, path: Path, file_key: str, file_index: tuple[VideoMetadata, FrameIndex] | None = None) -> None:
        self.path, self._file_key = path, file_key
        self.metadata, self.frame_index = file_index or load_file_index(path, file_key)
        self.timestamps, self.end_seconds = self.frame_index.frames["timestamp"], self.metadata.duration_seconds
        self.width, self.height = self.metadata.width, self.metadata.height
        self.pixel_aspect, self.warning = self.metadata.pixel_aspect, self.metadata.warning
        self.buffered_frames: dict[int, av.VideoFrame] = {}  # already decoded, by index in the full video

    def iter_windows(self, requests: Sequence[tuple[int, int, Sequence[int]]]) -> Iterator[Self]:
        """Decode the frames of all `requests` in one pass, and buffer each until the last window that reads it."""
        window_indices = [np.unique(indices) + self.frame_offset + start for start, _, indices in requests]
        all_indices = np.unique(np.concatenate(window_indices or [np.empty(0, int)]))
        indexed_frames = zip(all_indices.tolist(), self._iter_av_frames(all_indices), strict=True)
        last_request = {index: request for request, indices in enumerate(window_indices) for index in indices.tolist()}
        buffered: dict[int, av.VideoFrame] = {}
        for request, ((start, stop, _), indices) in enumerate(zip(requests, window_indices, strict=True)):
            buffered = {index: frame for index, frame in buffered.items() if last_request[index] >= request}
            while indices[-1] not in buffered:
                buffered.update([next(indexed_frames)])
            window = self.slice_frames(start, stop)
            window.buffered_frames = buffered
            yield window

    def decode_frames(self, indices: Sequence[int]) -> FrameBatch:
        """Return the frames at the increasing `indices`, as YUV planes if the file has them."""
        codec = self.frame_index.codec_parameters
        if not codec.is_planar:
            return super().decode_frames(indices)
        absolute_indices = np.add(indices, self.frame_offset)
        planes = allocate_planes(len(indices), codec.width, codec.height, codec.pixel_format)
        if self.buffered_frames or not decode_file_frames(self.path, self.frame_index, absolute_indices, planes):
            for row, frame in enumerate(self._iter_av_frames(absolute_indices)):
                for plane_index, plane in enumerate(planes):
                    plane[row, ..., 0] = get_plane_bytes(frame, plane_index)
        elif codec.is_interlaced:
            for plane in planes:
                deinterlace_planes(plane[..., 0])
        return FrameBatch(planes, get_yuv_to_rgb_matrix(codec.color_space, codec.full_range), codec.orientation)

    @property
    def _full_video_key(self) -> str:
        """A corrected video has its own key, since caches may hold what was derived from its uncorrected frames."""
        corrections = (
            self.metadata.is_retimed,
            self.frame_index.codec_parameters.is_interlaced,
            self.metadata.level_range,
        )
        return f"{self._file_key}|{corrections}" if any(corrections) else self._file_key

    def _iter_rgb_frames(self, absolute_indices: np.ndarray) -> Iterator[np.ndarray]:
        codec = self.frame_index.codec_parameters
        converter = FrameConverter(codec.width, codec.height)
        for frame in self._iter_av_frames(absolute_indices):
            yield converter.convert_to_upright(frame, codec.orientation, self.metadata.level_range, self.path)

    def _iter_av_frames(self, absolute_indices: np.ndarray) -> Iterator[av.VideoFrame]:
        if all(index in self.buffered_frames for index in absolute_indices.tolist()):
            yield from (self.buffered_frames[index] for index in absolute_indices.tolist())
            return
        decoded_count = 0
        for can_seek in (True, False):
            for frame in self._iter_verified_frames(absolute_indices[decoded_count:], can_seek):
                decoded_count += 1
                if self.frame_index.codec_parameters.is_interlaced:
                    deinterlace_frame(frame)
                yield frame
            if decoded_count == len(absolute_indices):
                return
        failed_index = absolute_indices[decoded_count]
        raise VideoError(self.path, f"frame {failed_index} no longer decodes as it did when the file was indexed")

    def _iter_verified_frames(self, absolute_indices: np.ndarray, can_seek: bool) -> Iterator[av.VideoFrame]:
        """Stop at the first frame whose checksum differs from the index."""
        with open_container_stream(self.path) as (container, stream):
            frames, current_packet = _decode_packets(stream, iter_packets(container, stream), 0), -1
            for _, key_packet, target_packet, expected_checksum in self.frame_index.frames[absolute_indices].tolist():
                if can_seek and key_packet > current_packet + _MIN_SEEK_PACKETS:
                    if current_packet < 0:
                        next(frames, None)  # the first packet may hold headers that all others need
                    frames = self._seek_packet(container, stream, key_packet)
                for frame in frames:
                    current_packet = target_packet if frame.pts is None else frame.pts
                    is_target = current_packet == target_packet
                    if is_target and compute_plane_checksum(get_plane_bytes(frame, 0)) == expected_checksum:
                        yield frame
                        break
                    if current_packet > target_packet + _MAX_REORDER_PACKETS:
                        return
                else:
                    return

    def _seek_packet(self, container: InputContainer, stream: av.VideoStream, index: int) -> Iterator[av.VideoFrame]:
        """Return the frames from packet `index` on. Seeking is inexact in a container that has no index."""
        target_position, _, target_size, _ = self.frame_index.packets[index].tolist()
        # A search by timestamp fails where the clock restarts, and the formats that allow this can seek by position.
        columns = ("timestamp", "position") if container.format.flags & Flags.ts_discont.value else ("timestamp",)
        for column, margin in product(columns, _SEEK_MARGINS):
            with suppress(av.FFmpegError):
                target = int(self.frame_index.packets[column][max(0, index - margin)])
                container.seek(target, stream=stream, unsupported_byte_offset=column == "position")
                packets = iter_packets(container, stream)
                for packet in packets:
                    position = -1 if packet.pos is None else packet.pos
                    if (position, packet.size) == (target_position, target_size):
                        return _decode_packets(stream, chain([packet], packets), index)
                    if position > target_position >= 0:
                        break
        return iter(())


def _decode_packets(stream: av.VideoStream, packets: Iterator[av.Packet], start_index: int) -> Iterator[av.VideoFrame]:
    """Yield frames whose `pts` is the index of their packet. Errors are ignored, since the checksums detect them."""
    with suppress(av.InvalidDataError):
        for index, packet in enumerate(packets, start_index):
            packet.pts = index
            with suppress(av.FFmpegError):
                yield from stream.codec_context.decode(packet)
    with suppress(av.FFmpegError):
        yield from stream.codec_context.decode(None)
