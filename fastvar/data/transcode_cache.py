"""A disk cache of downscaled frames for training, in chunks that decode independently.

A frame that is not cached is transcoded on demand by the same codec, so a model's input does not depend on the cache.
"""

import struct
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby, islice
from typing import cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from fastvar.config.data import DataConfig
from fastvar.structures.samples import Sample
from fastvar.utils.disk_cache import DiskCache
from fastvar.video.container import get_plane_bytes
from fastvar.video.factory import open_video
from fastvar.video.frame_batch import BT601, FrameBatch, allocate_planes, get_yuv_to_rgb_matrix
from fastvar.video.native_decoder import decode_packets
from fastvar.video.source import VideoSource

CACHE_VERSION = 1  # increment it with any change to the chunks
# A key frame and one predicted from it decode about as fast as a key frame alone, in 60% of the bytes per frame.
# Longer chunks save little more and decode slower.
FRAMES_PER_CHUNK = 2
CODEC = "mpeg2video"
ENCODER_OPTIONS = {"qmin": "4", "qmax": "4", "bf": "0", "intra_vlc": "1"}
MAX_SIDE = 4094  # MPEG-2's limit
CHUNKS_PER_WRITE = 128
_LENGTH_PREFIX = struct.Struct("<I")


class TranscodedVideo(VideoSource):
    """The frames of `source`, downscaled to at most the size that `config` resizes them to."""

    def __init__(self, source: VideoSource, config: DataConfig) -> None:
        self.source, self.path, self.timestamps = source, source.path, source.timestamps
        self.end_seconds = source.end_seconds
        size = config.compute_resized_size(source.aspect_ratio) if config.scales else config.crop_size
        width, height = min(size[0], source.width, MAX_SIDE), min(size[1], source.height, MAX_SIDE)
        self.width, self.height = width + width % 2, height + height % 2
        self._cache = DiskCache("frames")
        self._key_prefix = f"{CACHE_VERSION}|{av.__version__}|{source.full_video.cache_key}|{self.width}x{self.height}|"

    @property
    def aspect_ratio(self) -> float:
        """That of the original, since downscaling may change the pixel aspect ratio."""
        return self.source.aspect_ratio

    def decode_frames(self, indices: Sequence[int]) -> FrameBatch:
        """Return the frames at the distinct, ascending `indices`, as YUV 4:2:0 planes."""
        frames = [divmod(self.source.frame_offset + index, FRAMES_PER_CHUNK) for index in indices]
        chunks = self._load_chunks(sorted({chunk_index for chunk_index, _ in frames}))
        packets: list[bytes] = []
        first_packets = {}
        for chunk_index, chunk in chunks.items():
            first_packets[chunk_index] = len(packets)
            packets += _split_packets(chunk)
        key_packets = np.array([first_packets[chunk_index] for chunk_index, _ in frames], np.int32)
        frame_packets = key_packets + np.array([offset for _, offset in frames], np.int32)
        planes = allocate_planes(len(frames), self.width, self.height, "yuv420p")
        if not decode_packets(CODEC, packets, key_packets, frame_packets, planes):
            _decode_with_pyav(packets, frame_packets, planes)
        return FrameBatch(planes, get_yuv_to_rgb_matrix(BT601, False))

    def fill_cache(self) -> bool:
        """Transcode all missing chunks in one pass over the source. Return False if the cache is full."""
        offset = self.source.frame_offset
        first, last = offset // FRAMES_PER_CHUNK, (offset + len(self) - 1) // FRAMES_PER_CHUNK
        missing_indices = []
        for start in range(first, last + 1, CHUNKS_PER_WRITE):
            chunk_indices = range(start, min(start + CHUNKS_PER_WRITE, last + 1))
            missing_indices += [index for index, chunk in self._read_cached_chunks(chunk_indices).items() if not chunk]
        transcoded = self._transcode_chunks(missing_indices)
        while batch := dict(islice(transcoded, CHUNKS_PER_WRITE)):
            if not self._write_chunks(batch):
                return False
        return True

    def _load_chunks(self, chunk_indices: list[int]) -> dict[int, bytes]:
        chunks = self._read_cached_chunks(chunk_indices)
        transcoded = dict(self._transcode_chunks([chunk_index for chunk_index, chunk in chunks.items() if not chunk]))
        if transcoded and self._write_chunks(transcoded):  # the cache has capacity, so fill it for later epochs
            self.fill_cache()
        return chunks | transcoded

    def _read_cached_chunks(self, chunk_indices: Sequence[int]) -> dict[int, bytes]:
        """Empty bytes denote a missing chunk."""
        values = self._cache.get_many([f"{self._key_prefix}{chunk_index}" for chunk_index in chunk_indices])
        return {chunk_index: chunk or b"" for chunk_index, chunk in zip(chunk_indices, values, strict=True)}

    def _write_chunks(self, chunks: dict[int, bytes]) -> bool:
        return self._cache.put_many({f"{self._key_prefix}{index}": chunk for index, chunk in chunks.items()})

    def _transcode_chunks(self, chunk_indices: list[int]) -> Iterator[tuple[int, bytes]]:
        if not chunk_indices:
            return
        full_video, scaler = self.source.full_video, VideoReformatter()
        frame_indices = [index * FRAMES_PER_CHUNK + step for index in chunk_indices for step in range(FRAMES_PER_CHUNK)]
        frame_indices = [index for index in frame_indices if index < len(full_video)]
        frames = zip(frame_indices, full_video.iter_frames(frame_indices), strict=True)
        for chunk_index, chunk_frames in groupby(frames, lambda pair: pair[0] // FRAMES_PER_CHUNK):
            yield chunk_index, _encode_chunk([self._scale_frame(rgb.numpy(), scaler) for _, (_, rgb) in chunk_frames])

    def _scale_frame(self, rgb: np.ndarray, scaler: VideoReformatter) -> av.VideoFrame:
        frame = av.VideoFrame.from_numpy_buffer(rgb, "rgb24")
        return scaler.reformat(
            frame, self.width, self.height, "yuv420p", dst_colorspace="ITU601", dst_color_range="MPEG", threads=1
        )


def open_transcoded_video(sample: Sample, config: DataConfig) -> TranscodedVideo:
    """Open the transcoded frames of `sample` for `config`. Raises VideoError."""
    return TranscodedVideo(open_video(sample), config)


def _encode_chunk(frames: list[av.VideoFrame]) -> bytes:
    """Each chunk has a new encoder, so that its bytes do not depend on other chunks."""
    encoder = cast(av.VideoCodecContext, av.CodecContext.create(CODEC, "w"))
    encoder.width, encoder.height, encoder.pix_fmt = frames[0].width, frames[0].height, "yuv420p"
    encoder.time_base, encoder.thread_count, encoder.options = Fraction(1, 25), 1, dict(ENCODER_OPTIONS)
    packets = []
    for pts, frame in enumerate(frames):
        frame.pts = pts
        packets += encoder.encode(frame)
    return b"".join(_LENGTH_PREFIX.pack(packet.size) + bytes(packet) for packet in packets + encoder.encode(None))


def _split_packets(chunk: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(chunk):
        start = end + _LENGTH_PREFIX.size
        end = start + _LENGTH_PREFIX.unpack_from(chunk, end)[0]
        yield chunk[start:end]


def _decode_with_pyav(packets: list[bytes], frame_packets: np.ndarray, planes: tuple[np.ndarray, ...]) -> None:
    decoder = av.CodecContext.create(CODEC, "r")
    decoder.thread_count = 1
    frames = [frame for packet in [*map(av.Packet, packets), None] for frame in decoder.decode(packet)]
    for row, packet_index in enumerate(frame_packets):
        for plane_index, plane in enumerate(planes):
            plane[row, ..., 0] = get_plane_bytes(frames[packet_index], plane_index)
