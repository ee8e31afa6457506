"""A key-value cache on disk: one SQLite file for each name, shared by threads and processes.

Storage errors never propagate. An entry that cannot be read is a miss, and one that cannot be written is dropped.
"""

import hashlib
import math
import os
import shutil
import sqlite3
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from fastvar.utils.console import print_notice_once
from fastvar.utils.errors import UserError
from fastvar.utils.files import get_cache_directory

FORMAT_VERSION = 1
DEFAULT_CAPACITY_FRACTION = 1 / 3  # of the disk space that would be free without the caches
LOCK_TIMEOUT_SECONDS = 30
ROWS_PER_STATEMENT = 256  # older SQLite versions allow 999 parameters

Row = TypeVar("Row")

# A rollback journal, because a write-ahead log is unsafe on the network disks that often hold home directories.
# Without syncing it still survives a killed process, and the checksums detect corruption by a power failure.
SCHEMA = """
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, checksum INTEGER, value BLOB);
"""


class DiskCache:
    """Bytes by string key. It is cheap to create, since all instances with one `name` share a connection."""

    def __init__(self, name: str) -> None:
        self.path = get_cache_directory() / "stores" / f"{name}.v{FORMAT_VERSION}.sqlite"

    def get(self, key: str) -> bytes | None:
        """Return the value of `key`, or None on a miss."""
        return self.get_many([key])[0]

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        """Return the value of each of `keys`, or None for a miss."""
        digests = [_hash_key(key) for key in keys]
        rows: dict[bytes, tuple[int, object]] = {}
        with self._open_transaction("DEFERRED") as database:
            if database:
                for chunk in _split_rows(digests):
                    query = f"SELECT key, checksum, value FROM entries WHERE key IN ({','.join('?' * len(chunk))})"
                    rows |= {key: (checksum, value) for key, checksum, value in database.execute(query, chunk)}
        return [_verify_row(digest, rows.get(digest)) for digest in digests]

    def put_many(self, values: Mapping[str, bytes]) -> bool:
        """Store all `values` or none. Return False if they were not stored, as when the cache is full."""
        values_by_digest = {_hash_key(key): value for key, value in values.items()}
        rows = [(digest, _compute_checksum(digest, value), value) for digest, value in values_by_digest.items()]
        is_stored = False
        with self._open_transaction("IMMEDIATE") as database:
            if database and self._has_capacity(sum(map(len, values.values()))):
                for chunk in _split_rows(rows):
                    statement = f"INSERT OR REPLACE INTO entries VALUES {','.join(['(?,?,?)'] * len(chunk))}"
                    database.execute(statement, [column for row in chunk for column in row])
                database.commit()
                is_stored = True
        return is_stored

    def _has_capacity(self, size_bytes: int) -> bool:
        used_bytes = sum(file.stat().st_size for file in self.path.parent.glob("*.sqlite"))
        capacity_bytes = _compute_capacity_bytes(self.path.parent, used_bytes)
        if used_bytes + size_bytes > capacity_bytes:
            print_notice_once(
                f"The cache in {self.path.parent} is full, so the rest is computed when needed. "
                "FASTVAR_CACHE_GB sets its size and FASTVAR_CACHE its directory."
            )
        return used_bytes + size_bytes <= capacity_bytes

    @contextmanager
    def _open_transaction(self, mode: str) -> Iterator[sqlite3.Connection | None]:
        """Yield None if the database cannot be opened. A disk or file error ends the block without propagating."""
        connection = _connections.setdefault((os.getpid(), self.path), _Connection(self.path))
        with connection.lock:
            database = None
            with connection.suppress_errors():
                database = connection.begin_transaction(mode)
            with connection.suppress_errors():
                try:
                    yield database
                finally:
                    if database:
                        database.rollback()


class _Connection:
    """One process's connection to one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.Lock()
        self.database: sqlite3.Connection | None = None

    def begin_transaction(self, mode: str) -> sqlite3.Connection:
        if self.database is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.database = sqlite3.connect(
                self.path, LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self.database.executescript(SCHEMA)
        self.database.execute(f"BEGIN {mode}")
        return self.database

    @contextmanager
    def suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if self.database:
                self.database.close()
                self.database = None
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                print_notice_once(f"The cache {self.path} was damaged and has been reset.")
                with suppress(OSError):
                    self.path.unlink()
            else:
                print_notice_once(
                    f"Continuing without the cache {self.path}: {error}. FASTVAR_CACHE sets its directory."
                )


# Keyed by process id too, since a connection must not be used across a fork.
_connections: dict[tuple[int, Path], _Connection] = {}


def _compute_capacity_bytes(directory: Path, used_bytes: int) -> float:
    """Return the limit on the total size of the cache files in `directory`."""
    gigabytes = os.environ.get("FASTVAR_CACHE_GB")
    if not gigabytes:
        return DEFAULT_CAPACITY_FRACTION * (shutil.disk_usage(directory).free + used_bytes)
    with suppress(ValueError):
        if 0 <= float(gigabytes) < math.inf:
            return float(gigabytes) * 1e9
    raise UserError(f"FASTVAR_CACHE_GB must be a number of gigabytes, such as 50 or 0.5, not {gigabytes!r}")


def _split_rows(rows: list[Row]) -> list[list[Row]]:
    """One statement for many rows releases the GIL once, where a statement for each would contend for it each time."""
    return [rows[start : start + ROWS_PER_STATEMENT] for start in range(0, len(rows), ROWS_PER_STATEMENT)]


def _hash_key(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=16).digest()


def _compute_checksum(digest: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(digest))


def _verify_row(digest: bytes, row: tuple[int, object] | None) -> bytes | None:
    if row is None or not isinstance(row[1], bytes):
        return None
    return row[1] if row[0] == _compute_checksum(digest, row[1]) else None
