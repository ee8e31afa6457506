"""Presents bytes that can only be read forward as a file that FFmpeg can demultiplex."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from fastvar.utils.console import print_notice

_BOX_HEADER_BYTES = 8
_MAX_HEAD_BYTES = 1 << 20
_COPY_CHUNK_BYTES = 1 << 16
_SMALL_BOX_TYPES = (b"ftyp", b"free", b"skip", b"wide", b"uuid")  # these may precede an MP4 file's index and media


class ForwardFile:
    """A file that cannot seek. `read_bytes(count)` returns what is available, and b"" only at the end."""

    def __init__(self, read_bytes: Callable[[int], bytes]) -> None:
        self._read_bytes, self._head = read_bytes, b""

    def read(self, count: int) -> bytes:
        """Return up to `count` bytes, without waiting for more than one."""
        data, self._head = self._head[:count], self._head[count:]
        return data or self._read_bytes(count)

    def peek_bytes(self, start: int, stop: int) -> bytes:
        """Return the bytes [start, stop) from the current position, and leave them to be read."""
        while len(self._head) < stop and (data := self._read_bytes(stop - len(self._head))):
            self._head += data
        return self._head[start:stop]


@contextmanager
def open_byte_stream(read_bytes: Callable[[int], bytes], name: str) -> Iterator[ForwardFile | IO[bytes]]:
    """Yield a file with the bytes of the source `name`. An MP4 file whose index is last is first copied to disk."""
    file = ForwardFile(read_bytes)
    if not _has_trailing_index(file):
        yield file
        return
    print_notice(f"{name}: this MP4 file has its index at the end, so all of it is received before it is decoded")
    with tempfile.TemporaryFile() as copy:
        while data := file.read(_COPY_CHUNK_BYTES):
            copy.write(data)
        copy.seek(0)
        yield copy


def _has_trailing_index(file: ForwardFile) -> bool:
    position = 0
    while position < _MAX_HEAD_BYTES:
        header = file.peek_bytes(position, position + _BOX_HEADER_BYTES)
        if header[4:] not in _SMALL_BOX_TYPES:
            return header[4:] == b"mdat"
        position += max(int.from_bytes(header[:4], "big"), _BOX_HEADER_BYTES)
    return True
