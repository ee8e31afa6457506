"""Indexes videos in parallel, and caches each result until its file changes."""

import hashlib
import json
import os
import platform
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastvar.structures.samples import DEFAULT_FPS, Sample
from fastvar.utils.console import print_notice
from fastvar.utils.disk_cache import DiskCache
from fastvar.utils.errors import VideoError
from fastvar.utils.thread_pool import get_cpu_count
from fastvar.video.correction.timestamps import find_interval_frames
from fastvar.video.frame_directory import count_frames, list_frames
from fastvar.video.frame_index import FLOW_CODEC, FRAMES_CODEC, FrameIndex, VideoMetadata

if TYPE_CHECKING:
    from fastvar.video.indexer import FrameListener

FORMAT_VERSION = 6
MEMORY_CACHE_BYTES = 128 << 20
MIN_PARALLEL_BYTES = 50 << 20  # of video; decoding less does not amortize the start of worker processes
PROGRESS_INTERVAL_SECONDS = 15
SAVE_BATCH_SIZE = 64  # videos


class _IndexResult(NamedTuple):
    metadata: VideoMetadata | str  # or the error message of an unusable video
    frame_index: FrameIndex | None = None
    is_cacheable: bool = True  # valid until the path's cache key changes


def get_file_cache_key(path: Path) -> str:
    """Return a string that changes whenever the file at `path`, or the list of files in that directory, does."""
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise VideoError(path, getattr(error, "strerror", None) or str(error)) from error
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise VideoError(path, "is neither a video file nor a directory of frames")
    return f"{path.absolute()}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"


def _get_index_key(path: Path) -> str:
    """Overwriting a frame does not change its directory's modification time, so the key covers every file's."""
    key = get_file_cache_key(path)
    if not path.is_dir():
        return key
    names = chain(*list_frames(path))
    file_keys = "".join(get_file_cache_key(path / name) for name in names)
    return f"{key}|{hashlib.sha256(os.fsencode(file_keys)).hexdigest()}"


def index_videos(paths: Iterable[Path], directory_fps: float = DEFAULT_FPS) -> dict[Path, VideoMetadata | VideoError]:
    """Return the metadata or the error of each video file or frame directory, in the order of `paths`.

    A frame directory has `directory_fps` frames a second.
    """
    paths = list(dict.fromkeys(paths))
    results: dict[Path, VideoMetadata | VideoError] = {}
    keys = {}
    for path in paths:
        try:
            keys[path] = _get_index_key(path)
        except VideoError as error:
            results[path] = error
    for path, entry in zip(keys, _open_metadata_cache().get_many(list(keys.values())), strict=True):
        if entry:
            results[path] = _wrap_error(path, _parse_metadata(entry))
    computed = _index_paths([path for path in paths if path not in results])
    while batch := list(islice(computed, SAVE_BATCH_SIZE)):
        _save_results({keys[path]: result for path, result in batch})
        results |= {path: _wrap_error(path, result.metadata) for path, result in batch}
    return {path: _apply_frame_rate(results[path], directory_fps) for path in paths}


def _apply_frame_rate(result: VideoMetadata | VideoError, fps: float) -> VideoMetadata | VideoError:
    """A frame directory is indexed at `DEFAULT_FPS`. Its digest must change with its timestamps."""
    if fps == DEFAULT_FPS or isinstance(result, VideoError) or result.codec not in (FRAMES_CODEC, FLOW_CODEC):
        return result
    digest = hashlib.sha256(f"{result.digest}|{float(fps)}".encode()).hexdigest()[:32]
    return replace(result, duration_seconds=result.frame_count / fps, digest=digest)


@dataclass
class _MemoryCache:
    """The file indexes that this process has used. It is cleared when it exceeds `MEMORY_CACHE_BYTES`."""

    entries: dict[str, tuple[VideoMetadata, FrameIndex]] = field(default_factory=dict)
    size_bytes: int = 0

    def add_entry(self, file_key: str, metadata: VideoMetadata, frame_index: FrameIndex) -> None:
        if self.size_bytes > MEMORY_CACHE_BYTES:
            self.entries, self.size_bytes = {}, 0
        self.entries[file_key] = metadata, frame_index
        self.size_bytes += frame_index.frames.nbytes + frame_index.packets.nbytes + 2000


_memory_cache = _MemoryCache()


def load_file_index(
    path: Path, file_key: str, on_frame: "FrameListener | None" = None
) -> tuple[VideoMetadata, FrameIndex]:
    """Return the index of the video file `path`, whose cache key is `file_key`.

    It is computed on a cache miss, and only then does `on_frame` receive the frames.
    """
    if entry := _memory_cache.entries.get(file_key):
        return entry
    metadata_entry, tables_entry = _open_metadata_cache().get(file_key), _open_tables_cache().get(file_key)
    if metadata_entry and tables_entry:
        result = _IndexResult(_parse_metadata(metadata_entry), FrameIndex.from_bytes(tables_entry))
    else:
        _report_large_input([path])
        result = _index_path(path, on_frame)
        _save_results({file_key: result})
    metadata, frame_index, _ = result
    if isinstance(metadata, str) or frame_index is None:
        raise VideoError(path, str(metadata))
    _memory_cache.add_entry(file_key, metadata, frame_index)
    return metadata, frame_index


def count_sample_frames(sample: Sample) -> int:
    """Return `len(open_video(sample))`, or raise its VideoError, without importing torch."""
    if sample.path.is_dir():
        frame_count = count_frames(*list_frames(sample.path))
        timestamps, end_seconds = np.arange(frame_count) / sample.fps, frame_count / sample.fps
    else:
        metadata, frame_index = load_file_index(sample.path, get_file_cache_key(sample.path))
        timestamps, end_seconds = frame_index.frames["timestamp"], metadata.duration_seconds
    start, stop = compute_frame_range(sample, timestamps, end_seconds)
    return stop - start


def compute_frame_range(sample: Sample, timestamps: np.ndarray, end_seconds: float) -> tuple[int, int]:
    """Return the frame indices [start, stop) of `sample`, given its video's `timestamps` [N] and `end_seconds`."""
    frame_count = len(timestamps)
    start, stop = sample.frames or (0, frame_count)
    interval_text = f"from index {start} to {stop}"
    if sample.seconds:
        start, stop = find_interval_frames(timestamps, end_seconds, *sample.seconds)
        interval_text = f"from {sample.seconds[0]:g} s to {sample.seconds[1]:g} s"
    if not 0 <= start < min(stop, frame_count):
        raise VideoError(
            sample.path, f"has no frame {interval_text}: it has {frame_count} frames, up to {end_seconds:.2f} s"
        )
    return start, min(stop, frame_count)


def _open_metadata_cache() -> DiskCache:
    return DiskCache(f"index-{_get_cache_version()}")


def _open_tables_cache() -> DiskCache:
    """Frame checksums are valid only for one build of the decoders, and one PyAV version can link several."""
    import av

    build_digest = hashlib.sha256(repr(sorted(av.library_versions.items())).encode()).hexdigest()[:8]
    return DiskCache(f"tables-{_get_cache_version()}-{build_digest}")


@cache
def _get_cache_version() -> str:
    return f"{FORMAT_VERSION}-av{version('av')}-{platform.machine()}"


def _save_results(results: dict[str, _IndexResult]) -> None:
    results = {key: result for key, result in results.items() if result.is_cacheable}
    if not results:
        return
    tables_entries = {key: result.frame_index.to_bytes() for key, result in results.items() if result.frame_index}
    metadata_entries = {key: json.dumps(result.metadata, default=asdict).encode() for key, result in results.items()}
    _open_tables_cache().put_many(tables_entries)
    _open_metadata_cache().put_many(metadata_entries)


def _parse_metadata(entry: bytes) -> VideoMetadata | str:
    value = json.loads(entry)
    if isinstance(value, str):
        return value
    return VideoMetadata(**value | {"level_range": value["level_range"] and tuple(value["level_range"])})


def _wrap_error(path: Path, metadata: VideoMetadata | str) -> VideoMetadata | VideoError:
    return VideoError(path, metadata) if isinstance(metadata, str) else metadata


def _index_paths(paths: list[Path]) -> Iterator[tuple[Path, _IndexResult]]:
    is_large, process_count = _report_large_input(paths), min(len(paths), get_cpu_count())
    if is_large and process_count > 1:
        # Processes, as every frame passes through Python. Unlike multiprocessing, joblib does not rerun `__main__`.
        from joblib import Parallel, delayed

        parallel = Parallel(process_count, return_as="generator", idle_worker_timeout=2)
        results = parallel(delayed(_index_path)(path.absolute()) for path in paths)
    else:
        results = map(_index_path, paths)
    last_report_time = time.monotonic()
    for indexed_count, (path, result) in enumerate(zip(paths, results, strict=True), 1):
        if time.monotonic() - last_report_time > PROGRESS_INTERVAL_SECONDS and indexed_count < len(paths):
            print_notice(f"Indexed {indexed_count:,} of {len(paths):,} videos")
            last_report_time = time.monotonic()
        yield path, result


def _report_large_input(paths: list[Path]) -> bool:
    """Print a notice and return True if the total size of `paths` exceeds `MIN_PARALLEL_BYTES`."""
    total_bytes = 0
    for path in paths:
        with suppress(OSError):  # indexing reports it
            total_bytes += path.stat().st_size
    if is_large := total_bytes > MIN_PARALLEL_BYTES:
        print_notice(f"Indexing {paths[0] if len(paths) == 1 else f'{len(paths):,} videos'}; this is done only once")
    return is_large


def _index_path(path: Path, on_frame: "FrameListener | None" = None) -> _IndexResult:
    from fastvar.video.indexer import index_frame_directory, index_video

    try:
        if path.is_dir():
            return _IndexResult(index_frame_directory(path))
        return _IndexResult(*index_video(path, on_frame=on_frame))
    except VideoError as error:
        # Disk and memory errors may be transient, and repairing an image does not change its directory's cache key.
        is_transient = isinstance(error.__cause__, OSError | MemoryError) or path.is_dir()
        return _IndexResult(error.reason, is_cacheable=not is_transient)
    except OSError as error:
        return _IndexResult(error.strerror or str(error), is_cacheable=False)
