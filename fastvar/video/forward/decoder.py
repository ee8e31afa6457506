"""Decodes the packets of a video stream in stored order, for the indexer and for live sources."""

import math
from typing import NamedTuple

import av
from av.video.frame import PictureType


class PacketTiming(NamedTuple):
    """The times of a packet in its stream's time base, NaN where missing. `number` counts packets in stored order."""

    number: int
    pts: float
    dts: float
    duration: int


def get_packet_timing(packet: av.Packet, index: int) -> PacketTiming:
    """Return the times of `packet`, which has `index` in stored order."""
    pts, dts = (math.nan if timestamp is None else timestamp for timestamp in (packet.pts, packet.dts))
    return PacketTiming(index, pts, dts, packet.duration or 0)


class SequentialDecoder:
    """Decodes `stream`, and omits the frames that are corrupt or depend on packets before the first key frame.

    Attributes:
        first_key_packet: The index of the first key frame's packet, once it is known.
        corrupt_packets: The indices of the packets since then that did not decode.
    """

    def __init__(self, stream: av.VideoStream) -> None:
        self.decoder = stream.codec_context
        self.first_key_packet: int | None = None
        self.corrupt_packets: list[int] = []
        self._has_output = False

    def decode_packet(self, packet: av.Packet | None, index: int) -> list[tuple[av.VideoFrame, int]]:
        """Return the next frames in display order, each with its packet's index. A `packet` of None flushes."""
        if packet is not None:
            packet.pts = index  # the decoder copies it to the frame, which identifies the frame's packet
            if self.first_key_packet is None and packet.is_keyframe:
                self.first_key_packet = index
        try:
            frames = self.decoder.decode(packet)
        except av.FFmpegError:
            self._record_corruption(index)
            return []
        results = []
        for frame in frames:
            frame_packet = index if frame.pts is None else frame.pts
            if frame.key_frame and not self._has_references(frame_packet):  # the container did not flag it
                self.first_key_packet = frame_packet
            is_leading = self.first_key_packet and not self._has_output and frame_packet > self.first_key_packet
            if is_leading and frame.pict_type == PictureType.B:
                continue  # displayed before the first key frame, and predicted from a missing frame
            if frame.is_corrupt:
                self._record_corruption(frame_packet)
            elif self._has_references(frame_packet):
                self._has_output = True
                results.append((frame, frame_packet))
        return results

    def _has_references(self, packet_index: int) -> bool:
        """Packets before the first key frame refer to frames that the stream does not contain."""
        return self.first_key_packet is not None and packet_index >= self.first_key_packet

    def _record_corruption(self, packet_index: int) -> None:
        if self._has_references(packet_index):
            self.corrupt_packets.append(packet_index)
