"""One interface to the frames of a file, a frame directory, an array, or an interval of any of them."""

import copy
import hashlib
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fastvar.structures.samples import DEFAULT_FPS
from fastvar.utils.errors import UserError, VideoError
from fastvar.video.correction.levels import LevelRange, map_levels
from fastvar.video.correction.timestamps import is_held_duration
from fastvar.video.frame_batch import BT601, IDENTITY_COLOR_MATRIX, FrameBatch, allocate_planes, get_yuv_to_rgb_matrix
from fastvar.video.frame_directory import (
    count_frames,
    has_wide_samples,
    list_frames,
    open_image,
    read_upright_size,
    read_wide_samples,
)
from fastvar.video.index_cache import get_file_cache_key, index_videos

MAX_FRAME_SECONDS = 1.0


class VideoSource:
    """Upright RGB frames by index. It keeps no file open between calls, and threads may share it.

    A subclass sets `timestamps`, `end_seconds`, `width` and `height`, and implements `_iter_rgb_frames`.
    """

    timestamps: np.ndarray  # float64 [N], in seconds from the first frame of the full video
    end_seconds: float  # when the last frame disappears
    width: int
    height: int
    pixel_aspect = 1.0  # width / height of a pixel
    path: Path | None = None
    frame_offset = 0  # the index of frame 0 in the full video
    warning = ""  # describes a defect that leaves the video usable
    # By index in the full video, what was derived from each frame that overlapping windows share.
    frame_caches: dict[int, dict] | None = None
    _full_video: "VideoSource | None" = None

    def __len__(self) -> int:
        return len(self.timestamps)

    @property
    def full_video(self) -> "VideoSource":
        """The video that this one is a slice of, or itself."""
        return self if self._full_video is None else self._full_video

    @property
    def cache_key(self) -> str | None:
        """Identifies these frames in a cache. None for frames that are not on disk."""
        key = self._full_video_key
        return key if key is None or self._full_video is None else f"{key}|{self.frame_offset}+{len(self)}"

    @property
    def aspect_ratio(self) -> float:
        """Display width / display height."""
        return self.width * self.pixel_aspect / self.height

    @property
    def is_still(self) -> bool:
        """Whether this is one held frame of a longer video, as in a pause of a screen recording."""
        if len(self) > 1 or len(self.full_video) == 1:
            return False
        return is_held_duration(self.end_seconds - self.timestamps[0], self.full_video.timestamps, self.frame_offset)

    @cached_property
    def clamped_timestamps(self) -> np.ndarray:
        """`timestamps` with intervals clamped to `MAX_FRAME_SECONDS`, so that pauses do not dominate resampled flow."""
        return np.diff(self.timestamps, prepend=0).clip(max=MAX_FRAME_SECONDS).cumsum()

    def slice_frames(self, start: int, stop: int) -> Self:
        """Return a source for the frames [start, stop), without decoding them."""
        sliced = copy.copy(self)
        vars(sliced).pop("clamped_timestamps", None)
        sliced.timestamps, sliced.frame_offset = self.timestamps[start:stop], self.frame_offset + start
        sliced.end_seconds = float(self.timestamps[stop]) if stop < len(self) else self.end_seconds
        sliced._full_video = self.full_video
        return sliced

    def read_frames(self, indices: Iterable[int] | None = None) -> Tensor:
        """Return uint8 RGB [N, H, W, 3]. `indices` may repeat and be unsorted; None reads every frame."""
        unique_indices, inverse_indices = np.unique(self._validate_indices(indices), return_inverse=True)
        frames = np.empty((len(unique_indices), self.height, self.width, 3), np.uint8)
        for output, frame in zip(frames, self._iter_rgb_frames(unique_indices + self.frame_offset), strict=True):
            output[...] = frame
        is_in_order = np.array_equal(inverse_indices, range(len(unique_indices)))
        return torch.from_numpy(frames if is_in_order else frames[inverse_indices])

    def iter_frames(self, indices: Iterable[int] | None = None) -> Iterator[tuple[float, Tensor]]:
        """Yield the timestamp in seconds and the uint8 RGB [H, W, 3] of each distinct index, in increasing order."""
        unique_indices = np.unique(self._validate_indices(indices))
        frames = self._iter_rgb_frames(unique_indices + self.frame_offset)
        for timestamp, frame in zip(self.timestamps[unique_indices], frames, strict=True):
            yield float(timestamp), torch.from_numpy(np.array(frame, order="C"))

    def decode_frames(self, indices: Sequence[int]) -> FrameBatch:
        """Return the frames at the strictly increasing `indices`, in the pixel format that is cheapest to decode."""
        return FrameBatch((self.read_frames(indices).contiguous().numpy(),), IDENTITY_COLOR_MATRIX)

    def iter_windows(self, requests: Sequence[tuple[int, int, Sequence[int]]]) -> Iterator[Self]:
        """Return `slice_frames(start, stop)` for each of the increasing `requests`, sharing the decoding among them.

        A request is (start, stop, indices), where `indices` are the frames that will be read, relative to `start`.
        """
        return (self.slice_frames(start, stop) for start, stop, _ in requests)

    @property
    def _full_video_key(self) -> str | None:
        return None

    def _iter_rgb_frames(self, absolute_indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield uint8 [H, W, 3] for the strictly increasing `absolute_indices` into the full video."""
        raise NotImplementedError

    def _validate_indices(self, indices: Iterable[int] | None) -> np.ndarray:
        frame_count = len(self)
        indices = range(frame_count) if indices is None else [operator.index(index) for index in indices]
        for index in indices:
            if not 0 <= index < frame_count:
                raise VideoError(self.path, f"frame index {index} is out of range: expected 0 <= index < {frame_count}")
        return np.array(indices, np.int64)


class ArraySource(VideoSource):
    """RGB `frames` in memory, uint8 [N, H, W, 3], at `fps` frames a second."""

    def __init__(self, frames: Tensor | np.ndarray, fps: float = DEFAULT_FPS) -> None:
        self.array = frames.cpu().numpy() if isinstance(frames, Tensor) else np.asarray(frames)
        shape = self.array.shape
        if self.array.dtype != np.uint8 or len(shape) != 4 or shape[3] != 3 or 0 in shape:
            raise UserError(f"frames must be uint8 RGB of shape [N, H, W, 3], not {self.array.dtype} {list(shape)}")
        self.timestamps, self.end_seconds = np.arange(shape[0]) / fps, shape[0] / fps
        self.height, self.width = shape[1:3]

    def _iter_rgb_frames(self, absolute_indices: np.ndarray) -> Iterator[np.ndarray]:
        return (self.array[index] for index in absolute_indices)


class FrameDirectorySource(VideoSource):
    """The numbered images in the directory `path`, at `fps`. With only flow images, it has a length but no frames."""

    path: Path

    def __init__(self, path: Path, fps: float = DEFAULT_FPS) -> None:
        self.path, self.fps = path, fps
        self.frame_names, flow_names = list_frames(path)
        frame_count = count_frames(self.frame_names, flow_names)
        self.timestamps, self.end_seconds = np.arange(frame_count) / fps, frame_count / fps
        self.width, self.height = read_upright_size(path / (self.frame_names or flow_names)[0])
        self._level_range = self._load_level_range()

    def _load_level_range(self) -> LevelRange | None:
        """Only a directory of images with more than 8 bits per sample needs its index."""
        if not self.frame_names or self.frame_names[0].lower().endswith((".jpg", ".jpeg")):
            return None
        with open_image(self.path / self.frame_names[0]) as image:
            if not has_wide_samples(image):
                return None
        if isinstance(metadata := index_videos([self.path])[self.path], VideoError):
            raise metadata
        return metadata.level_range

    def decode_frames(self, indices: Sequence[int]) -> FrameBatch:
        """Return the frames at the increasing `indices`, as YUV planes if all are 4:2:0 JPEG files."""
        from fastvar.video.native_decoder import decode_jpegs

        planes = allocate_planes(len(indices), self.width, self.height, "yuvj420p")
        with suppress(OSError, IndexError):  # the Pillow path reports the error
            images = [(self.path / self.frame_names[self.frame_offset + index]).read_bytes() for index in indices]
            if decode_jpegs(images, planes):
                return FrameBatch(planes, get_yuv_to_rgb_matrix(BT601, full_range=True))
        return super().decode_frames(indices)

    @cached_property
    def _full_video_key(self) -> str:
        # Overwriting a file does not change the modification time of its directory.
        file_keys = "".join(get_file_cache_key(self.path / name) for name in self.frame_names)
        key = f"{get_file_cache_key(self.path)}|{hashlib.sha256(os.fsencode(file_keys)).hexdigest()}"
        return f"{key}|{float(self.fps)}|{self._level_range}" if self.fps != DEFAULT_FPS or self._level_range else key

    def _iter_rgb_frames(self, absolute_indices: np.ndarray) -> Iterator[np.ndarray]:
        from PIL import Image, ImageOps

        if not self.frame_names:
            raise VideoError(self.path, "contains flow images but no RGB frames")
        size = self.width, self.height
        for index in absolute_indices:
            path = self.path / self.frame_names[index]
            with open_image(path) as image:
                if self._level_range or image.mode[0] in "IF":  # `convert` would clip the samples
                    samples, exif = read_wide_samples(path, image), image.getexif()
                    image = Image.fromarray(map_levels(samples, self._level_range))
                    image.getexif().update(exif)
                ImageOps.exif_transpose(image, in_place=True)
                rgb = image if image.mode == "RGB" else image.convert("RGB")
                frame = np.asarray(rgb if rgb.size == size else rgb.resize(size, Image.Resampling.BILINEAR))
            yield frame
