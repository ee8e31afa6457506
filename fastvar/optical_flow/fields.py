"""Produces flow fields as records: from a directory's flow images, else from the disk cache, else from the solver.

A solved field and its cached copy are identical, so a model's input does not depend on what was cached.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastvar.config.data import DataConfig
from fastvar.ops.flow.flow_codec import compress_fields, decompress_fields
from fastvar.ops.flow.flow_records import build_records
from fastvar.ops.tvl1.solver import TVL1
from fastvar.optical_flow.batch_solver import IndexPair, SolverRequest, submit_request
from fastvar.optical_flow.gray_frames import ResizeMethod, read_gray_frames
from fastvar.optical_flow.imported import list_flow_images, read_flow_images
from fastvar.optical_flow.jpeg_codec import decode_field, encode_field
from fastvar.optical_flow.resampling import compute_field_spans, count_timesteps_between
from fastvar.utils.disk_cache import DiskCache
from fastvar.utils.errors import VideoError
from fastvar.video.source import VideoSource

# Cache key prefixes. Change one with any change to its frames' preparation, the solver's results or its codec.
JPEG_VERSION = "1"
LOSSLESS_VERSION = "lossless-1"

# Pixels of flow in one block. On the CPU, fewer keep an interrupted process from waiting for a long solver call.
BLOCK_PIXELS = {"cuda": 64 * 340 * 256, "cpu": 16 * 340 * 256}


@dataclass(frozen=True)
class FieldFormat:
    """Everything but the video that a record depends on. `size` is (width, height); the rest follows `DataConfig`."""

    size: tuple[int, int]
    bound: float
    fps: float = 0.0
    is_lossless: bool = False
    has_speed_map: bool = False

    @classmethod
    def from_config(cls, config: DataConfig, aspect_ratio: float) -> Self:
        """Return the format that `config` gives to a video whose width / height is `aspect_ratio`."""
        width, height = config.compute_resized_size(aspect_ratio)
        return cls((width, height), config.flow_bound, config.flow_rate, config.flow_lossless, config.uses_motion_crop)

    @property
    def resize_method(self) -> ResizeMethod:
        """How frames are resized for the solver. Stored models and cached fields depend on this rule."""
        return "luma" if self.is_lossless else "pillow" if self.fps else "opencv"


class RecordBlock(NamedTuple):
    """The records of several fields in one tensor."""

    spans: list[IndexPair]
    records: Tensor  # uint8 [len(spans), record length], on the CPU or on the solver's device
    is_on_disk: bool  # reading these fields again will not need the solver


def get_spans(video: VideoSource, field_indices: Sequence[int], fps: float) -> list[IndexPair]:
    """Return the two frame indices of each of `field_indices`, for the fields of `video` at `fps`."""
    spans = compute_field_spans(video, fps)
    for index in field_indices:
        if not 0 <= index < len(spans):
            raise VideoError(video.path, f"field index {index} is out of range: expected 0 <= index < {len(spans)}")
    return [(earlier, later) for earlier, later in spans[list(field_indices)].tolist()]


def read_records(
    video: VideoSource, spans: Sequence[IndexPair], field_format: FieldFormat, device: torch.device
) -> Iterator[RecordBlock]:
    """Yield blocks that hold each distinct span once. `device` solves the fields that are not on disk."""
    spans = sorted(set(spans))
    size, bound, fps = field_format.size, field_format.bound, field_format.fps
    if images := list_flow_images(video):
        for chunk in _split_spans(spans, field_format, device):
            fields = read_flow_images(video, images, [span[0] for span in chunk], size, bound, fps)
            yield _build_block(chunk, fields, field_format, is_on_disk=True)
        return
    cache = _FieldCache(video, field_format, device)
    cached = cache.read_entries(spans)
    for chunk in _split_spans(list(cached), field_format, device):
        fields = _decode_fields([cached[span] for span in chunk], field_format)
        yield _build_block(chunk, fields, field_format, is_on_disk=True)
    yield from _solve_spans(video, [span for span in spans if span not in cached], field_format, device, cache)


def fill_disk_cache(
    video: VideoSource, spans: Sequence[IndexPair], field_format: FieldFormat, device: torch.device
) -> bool:
    """Solve and cache what `read_records` would have to solve. Return False if the cache is full."""
    if list_flow_images(video):
        return True
    cache = _FieldCache(video, field_format, device)
    missing = sorted(set(spans) - cache.read_entries(spans).keys())
    return all(block.is_on_disk for block in _solve_spans(video, missing, field_format, device, cache))


class _FieldCache:
    """The encoded fields of one video in one format. A video that is not on disk has at most `frame_caches`."""

    def __init__(self, video: VideoSource, field_format: FieldFormat, device: torch.device) -> None:
        self._disk_cache, self._frame_offset, self._fps = DiskCache("flow"), video.frame_offset, float(field_format.fps)
        self._frame_caches, self._format = video.frame_caches, field_format
        version = LOSSLESS_VERSION if field_format.is_lossless else JPEG_VERSION
        (width, height), video_key = field_format.size, video.full_video.cache_key
        # The solver amplifies rounding, so each instruction set and the GPU keep their own results.
        code_path, bound = TVL1.get_code_path(device), float(field_format.bound)
        self._prefix = video_key and f"{version}|{video_key}|{width}x{height}|{bound}|{code_path}"

    def read_entries(self, spans: Sequence[IndexPair]) -> dict[IndexPair, bytes]:
        if self._prefix:
            values = self._disk_cache.get_many([self._get_key(span) for span in spans])
        elif (caches := self._frame_caches) is not None:
            values = [caches[self._frame_offset + first].get((self._format, last - first)) for first, last in spans]
        else:
            return {}
        return {span: value for span, value in zip(spans, values, strict=True) if value}

    def write_entries(self, spans: Sequence[IndexPair], values: Sequence[bytes]) -> bool:
        if (caches := self._frame_caches) is not None:
            for (first, last), value in zip(spans, values, strict=True):
                caches[self._frame_offset + first][self._format, last - first] = value
        return bool(self._prefix) and self._disk_cache.put_many(
            dict(zip(map(self._get_key, spans), values, strict=True))
        )

    def _get_key(self, span: IndexPair) -> str:
        """Frame indices refer to the full video, so that all its slices share the cache."""
        suffix = f"+{span[1] - span[0]}@{self._fps}" if self._fps or span[0] == span[1] else ""
        return f"{self._prefix}|{self._frame_offset + span[0]}{suffix}"


def _solve_spans(
    video: VideoSource, spans: list[IndexPair], field_format: FieldFormat, device: torch.device, cache: _FieldCache
) -> Iterator[RecordBlock]:
    """Decode the frames of the increasing `spans` in one pass, then solve, encode and cache a block at a time."""
    if not spans:
        return
    frame_indices = np.unique(spans)
    frames = _read_solver_frames(video, frame_indices.tolist(), field_format)
    chunks, requests = _split_spans(spans, field_format, device), []
    try:
        for chunk in chunks:
            pairs = np.searchsorted(frame_indices, chunk)
            request = SolverRequest(
                frames[pairs.min() : pairs.max() + 1],
                pairs - pairs.min(),
                np.array([count_timesteps_between(video, *span, field_format.fps) for span in chunk]),
                field_format.bound,
                builds_records=field_format.is_lossless,
                has_speed_map=field_format.has_speed_map,
            )
            requests.append(submit_request(request, device))
        for chunk, request in zip(chunks, requests, strict=True):
            fields = request.result.result()
            encoded = compress_fields(fields) if field_format.is_lossless else [encode_field(field) for field in fields]
            is_on_disk = cache.write_entries(chunk, encoded)
            if request.records is not None:
                yield RecordBlock(chunk, request.records, is_on_disk)
            else:
                yield _build_block(chunk, _decode_fields(encoded, field_format), field_format, is_on_disk)
    finally:
        for request in requests:
            request.result.cancel()


def _read_solver_frames(video: VideoSource, indices: list[int], field_format: FieldFormat) -> np.ndarray:
    """Return `read_gray_frames` for `indices`, resizing only the frames that `video.frame_caches` lacks."""
    key = field_format.size, field_format.resize_method
    if video.frame_caches is None:
        return read_gray_frames(video, indices, *key)
    caches = {index: video.frame_caches[video.frame_offset + index] for index in indices}
    if missing := [index for index in indices if key not in caches[index]]:
        for index, frame in zip(missing, read_gray_frames(video, missing, *key), strict=True):
            caches[index][key] = frame
    return np.stack([cache[key] for cache in caches.values()])


def _split_spans(spans: list[IndexPair], field_format: FieldFormat, device: torch.device) -> list[list[IndexPair]]:
    length = max(1, BLOCK_PIXELS[device.type] // (field_format.size[0] * field_format.size[1]))
    return [spans[start : start + length] for start in range(0, len(spans), length)]


def _decode_fields(encoded: list[bytes], field_format: FieldFormat) -> np.ndarray:
    if field_format.is_lossless:
        return decompress_fields(encoded, field_format.size)
    return np.stack([decode_field(value, field_format.size) for value in encoded])


def _build_block(
    spans: list[IndexPair], fields: np.ndarray, field_format: FieldFormat, is_on_disk: bool
) -> RecordBlock:
    return RecordBlock(spans, build_records(torch.from_numpy(fields), field_format.has_speed_map), is_on_disk)
