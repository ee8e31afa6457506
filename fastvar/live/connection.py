"""Opens one address, and nothing that its data or its server refers to."""

import io
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import av
from av.container import InputContainer

from fastvar.live.address import Address
from fastvar.live.byte_stream import open_byte_stream
from fastvar.live.http_client import request_url
from fastvar.utils.errors import VideoError
from fastvar.video.container import open_container_stream

TIMEOUT_SECONDS = 10.0  # without data, after which a connection counts as lost
_MIN_RTSP_VERSION = (63, 16)  # of libavformat: the oldest known to apply the protocol whitelist to redirects


class SilenceError(VideoError):
    """A source sent nothing for `TIMEOUT_SECONDS`."""


class Connection(NamedTuple):
    """An open source. One that `is_real_time` sends at its own rate, and does not wait for its reader."""

    container: InputContainer
    stream: av.VideoStream
    is_real_time: bool


@contextmanager
def open_connection(address: Address) -> Iterator[Connection]:
    """Yield the connection to `address`. A failure, also in the block, becomes a VideoError without credentials."""
    try:
        with ExitStack() as stack:
            yield _OPENERS[address.kind](address, stack)
    except (OSError, HTTPException, UnicodeError) as error:
        reason = (error.strerror or str(error)) if isinstance(error, OSError) else "the connection is broken"
        raise VideoError(address.name, reason) from None
    except VideoError as error:
        cause = error.__cause__
        if isinstance(cause, av.ExitError | av.error.TimeoutError):
            raise SilenceError(address.name, f"no video for {TIMEOUT_SECONDS:g} s") from None
        if isinstance(cause, av.HTTPError):  # FFmpeg reports an RTSP status as that of HTTP
            raise VideoError(address.name, str(cause.strerror)) from None
        raise VideoError(address.name, error.reason) from None


def _open_container(address: Address, stack: ExitStack, source: Any, is_real_time: bool, **options: Any) -> Connection:
    return Connection(*stack.enter_context(open_container_stream(address.name, source, **options)), is_real_time)


def _open_local_data(address: Address, stack: ExitStack) -> Connection:
    is_stdin = address.kind == "stdin"
    if is_stdin and os.isatty(0):
        raise VideoError(address.name, "standard input is a terminal; pipe a video into it")
    file: Any = stack.enter_context(io.FileIO(0, closefd=False) if is_stdin else io.FileIO(address.location))
    if not file.seekable():
        file = stack.enter_context(open_byte_stream(file.read, address.name))
    return _open_container(address, stack, file, False)


def _open_device(address: Address, stack: ExitStack) -> Connection:
    options = {"format_whitelist": "video4linux2,v4l2"}
    return _open_container(
        address, stack, address.location, True, format_name="v4l2", options=options, timeout=TIMEOUT_SECONDS
    )


def _open_http(address: Address, stack: ExitStack) -> Connection:
    """FFmpeg's own client would follow any redirect, and by default verifies no certificate."""
    response = stack.enter_context(request_url(address.location, TIMEOUT_SECONDS))
    is_real_time = response.length is None or response.headers.get_content_maintype() == "multipart"

    def read_bytes(count: int) -> bytes:
        if not (data := response.read1(count)) and response.length:
            raise ConnectionError("the connection closed before the end of the file")
        return data

    return _open_container(
        address, stack, stack.enter_context(open_byte_stream(read_bytes, address.name)), is_real_time
    )


def _open_rtsp(address: Address, stack: ExitStack) -> Connection:
    """The whitelist omits rtsp, which stops redirects, and rtp, so no address in a session description is used."""
    if av.library_versions["libavformat"] < _MIN_RTSP_VERSION:
        raise VideoError(address.name, "this FFmpeg may follow RTSP redirects; install the wheel of av 19.2 or later")
    options = {"protocol_whitelist": "tcp", "format_whitelist": "rtsp,mpegts"}
    options |= {"rtsp_transport": "tcp", "allowed_media_types": "video+data"}
    try:
        return _open_container(
            address, stack, address.location, True, format_name="rtsp", options=options, timeout=TIMEOUT_SECONDS
        )
    except VideoError as error:
        if isinstance(error.__cause__, av.ArgumentError):
            raise ConnectionError(
                "its reply is invalid, or redirects to another address, which is not opened"
            ) from None
        raise


def _open_udp(address: Address, stack: ExitStack) -> Connection:
    """Given a unicast host, FFmpeg would still listen on every interface."""
    options = {"protocol_whitelist": "udp", "overrun_nonfatal": "1"}
    if host := urlsplit(address.location).hostname:
        local_address = str(socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)[0][4][0])
        if not ipaddress.ip_address(local_address).is_multicast:
            options["localaddr"] = local_address
    return _open_container(address, stack, address.location, True, options=options, timeout=TIMEOUT_SECONDS)


_OPENERS = {
    "stdin": _open_local_data,
    "file": _open_local_data,
    "device": _open_device,
    "http": _open_http,
    "https": _open_http,
    "rtsp": _open_rtsp,
    "udp": _open_udp,
}
