import multiprocessing
import os
import shutil
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastvar.utils.disk_cache import DiskCache
from fastvar.utils.errors import UserError

ignore_fork_warning = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path / "cache"))
    return DiskCache("test")


def make_value(key):
    return key.encode() * 2000


def write_entries(prefix, indices):
    for index in indices:
        assert DiskCache("test").put_many({key: make_value(key) for key in (f"{prefix}{index}a", f"{prefix}{index}b")})


@given(st.dictionaries(st.text(st.characters()), st.binary()))
def test_get_many_returns_the_stored_values(values):
    assert DiskCache("any").put_many(values)
    assert DiskCache("any").get_many(list(values)) == list(values.values())
    assert not any(DiskCache("another").get_many(list(values)))


def test_full_cache_keeps_its_entries_and_stops_growing(cache, monkeypatch, capsys):
    monkeypatch.setenv("FASTVAR_CACHE_GB", "0.0001")
    is_stored = [cache.put_many({str(index): bytes(10_000)}) for index in range(20)]
    assert is_stored[0] and not is_stored[-1]
    assert [cache.get(str(index)) is not None for index in range(20)] == is_stored
    assert cache.path.stat().st_size < 110_000
    assert capsys.readouterr().err.count("is full") == 1


def test_default_capacity_is_a_fraction_of_free_disk_space(cache, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=300_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert not cache.put_many({"large": bytes(150_000)})
    assert cache.put_many({"small": bytes(50_000)})


@pytest.mark.parametrize("size", ["lots", "-1", "nan"])
def test_invalid_capacity_raises_user_error(cache, monkeypatch, size):
    monkeypatch.setenv("FASTVAR_CACHE_GB", size)
    with pytest.raises(UserError, match="FASTVAR_CACHE_GB"):
        cache.put_many({"key": b"value"})


def test_unwritable_cache_only_misses(cache, tmp_path, capsys):
    (tmp_path / "cache").touch()
    assert not cache.put_many({"key": b"value"})
    assert cache.get("key") is None
    assert "without the cache" in capsys.readouterr().err


def test_corrupt_value_is_a_miss(cache):
    cache.put_many({"key": b"value"})
    with sqlite3.connect(cache.path) as database:
        database.execute("UPDATE entries SET value = x'00'")
    database.close()
    assert cache.get("key") is None


def test_corrupt_database_is_reset(cache):
    cache.put_many({"key": b"value"})
    cache.path.write_bytes(b"junk" * 3000)
    assert cache.get("key") is None
    assert cache.put_many({"key": b"again"})
    assert cache.get("key") == b"again"


@ignore_fork_warning
def test_processes_and_threads_write_concurrently(cache):
    processes = [
        multiprocessing.get_context("fork").Process(target=write_entries, args=(name, range(30))) for name in "pq"
    ]
    for process in processes:
        process.start()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_entries, "rs", [range(30)] * 2))
    for process in processes:
        process.join()
    keys = [f"{name}{index}a" for name in "pqrs" for index in range(30)]
    assert cache.get_many(keys) == [make_value(key) for key in keys]


@ignore_fork_warning
def test_killed_writer_leaves_complete_transactions(cache):
    for name in "pqr":
        process = multiprocessing.get_context("fork").Process(target=write_entries, args=(name, count()))
        process.start()
        while process.is_alive() and cache.get(f"{name}3a") is None:
            time.sleep(0.001)
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        index = next(index for index in count() if cache.get(f"{name}{index}a") is None)
        assert index > 3
        assert cache.get_many([f"{name}{index - 1}b", f"{name}{index}b"]) == [make_value(f"{name}{index - 1}b"), None]


def test_put_many_splits_large_inputs_into_statements():
    values = {f"many {index}": b"%d" % index for index in range(700)}
    assert DiskCache("many").put_many(values)
    assert DiskCache("many").get_many(["many 5", "absent", *values]) == [b"5", None, *values.values()]
