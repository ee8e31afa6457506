"""Decodes an open connection into windows."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import av
from av.format import Flags

from fastvar.inference.sliding_window import StreamWindow, WindowStream
from fastvar.live.connection import Connection
from fastvar.structures.timeline import TimelineSettings
from fastvar.video.container import iter_packets
from fastvar.video.correction.timestamps import MAX_STREAM_GAP_SECONDS
from fastvar.video.forward.clock import LOOKAHEAD_FRAMES, FrameClock, StreamFormat
from fastvar.video.forward.decoder import PacketTiming, SequentialDecoder, get_packet_timing

MAX_LAG_SECONDS = 10.0  # by which decoding may trail a real-time source
_MAX_CLOCK_DRIFT = 1e-3  # between a source's clock and this machine's
_REAL_TIME_LOOKAHEAD_FRAMES = 2
_MAX_DECODER_DELAY_PACKETS = 256


class ConnectionDecoder:
    """Turns the packets of `connection` into the windows of `settings`, with times from its first frame.

    Attributes:
        start_time: The value of `time.monotonic` that corresponds to the first frame, once there is one.
        corrupt_count: The number of frames that were dropped because they did not decode.
    """

    def __init__(self, connection: Connection, settings: TimelineSettings) -> None:
        self._connection, self._decoder = connection, SequentialDecoder(connection.stream)
        container, stream, is_real_time = connection
        stream_format = StreamFormat.from_stream(container, stream)
        # FFmpeg assumes 25 frames a second for Motion JPEG and raw streams.
        has_no_timestamps = container.format.flags & Flags.no_timestamps.value or container.format.name == "jpeg_pipe"
        self._uses_arrival_time = bool(is_real_time and has_no_timestamps)
        if is_real_time:
            time_base = 1.0 if self._uses_arrival_time else stream_format.time_base
            stream_format = replace(stream_format, time_base=time_base, max_gap_seconds=MAX_STREAM_GAP_SECONDS)
        self._clock = FrameClock(stream_format, _REAL_TIME_LOOKAHEAD_FRAMES if is_real_time else LOOKAHEAD_FRAMES)
        self._stream = WindowStream(settings.window_seconds, settings.step_seconds, stream_format, None, is_real_time)
        self._timings: dict[int, PacketTiming] = {}
        self._packet_count = 0
        self._min_lag = self._latest_timestamp = 0.0
        self.start_time: float | None = None
        self.corrupt_count = 0

    def iter_windows(self, should_stop: Callable[[], bool]) -> Iterator[StreamWindow]:
        """Yield windows until the stream ends or `should_stop()`. Raises TimeoutError if decoding falls behind."""
        incomplete_packet = None
        for packet in iter_packets(self._connection.container, self._connection.stream):
            if should_stop():
                return
            if incomplete_packet is not None:  # a flagged packet is a truncation only if it is the last
                yield from self._decode_packet(incomplete_packet)
            incomplete_packet = packet if packet.is_corrupt else None
            if incomplete_packet is None:
                yield from self._decode_packet(packet)
        yield from self._decode_packet(None)

    def flush_windows(self) -> Iterator[StreamWindow]:
        """Yield the last windows, after the stream has ended or failed. It does not use the connection."""
        for timestamp, frame in self._clock.flush_frames():
            yield from self._stream.add_frame(timestamp, frame)
        if self.start_time is not None:
            yield from self._stream.flush_windows(self._clock.compute_end_seconds())

    def _decode_packet(self, packet: av.Packet | None) -> Iterator[StreamWindow]:
        if packet is not None:
            timing = get_packet_timing(packet, self._packet_count)
            if self._uses_arrival_time:
                timing = PacketTiming(timing.number, time.monotonic(), time.monotonic(), 0)
            self._timings[timing.number] = timing
            self._timings.pop(timing.number - _MAX_DECODER_DELAY_PACKETS, None)
            self._packet_count += 1
        frames = self._decoder.decode_packet(packet, self._packet_count - 1)
        self.corrupt_count += len(self._decoder.corrupt_packets)
        self._decoder.corrupt_packets.clear()
        for decoded_frame, packet_index in frames:
            if packet_index in self._timings:
                for timestamp, frame in self._clock.add_frame(decoded_frame, self._timings[packet_index]):
                    self._validate_lag(timestamp)
                    yield from self._stream.add_frame(timestamp, frame)

    def _validate_lag(self, timestamp: float) -> None:
        if self.start_time is None:
            self.start_time = time.monotonic()
        lag = time.monotonic() - self.start_time - timestamp
        self._min_lag = min(lag, self._min_lag + _MAX_CLOCK_DRIFT * (timestamp - self._latest_timestamp))
        self._latest_timestamp = timestamp
        if self._connection.is_real_time and lag - self._min_lag > MAX_LAG_SECONDS:
            raise TimeoutError(f"receiving and decoding fell {MAX_LAG_SECONDS:g} s behind; use a smaller stream")
