"""Identifies a video by its decoded frames, in the pass that indexes it.

The digest is exact: equal digests imply equal decoded frames and timestamps. It hashes the decoder's input, without
the container, since hashing every pixel would slow indexing by a third and depend on the decoder's build.

The fingerprint is perceptual. It reduces the video to 8 luma thumbnails of 16×16, each averaged over an eighth of the
duration, and keeps their mean (the appearance) apart from their changes (the motion). Copies share both. Other clips
from one fixed camera share the view: the edges of the median frame.
"""

import hashlib
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from fastvar.structures.fingerprints import FINGERPRINT_DTYPE, encode_records
from fastvar.utils.errors import VideoError
from fastvar.video.container import get_plane_bytes
from fastvar.video.frame_batch import CHROMA_SUBSAMPLING, UPRIGHT, Orientation
from fastvar.video.frame_directory import open_image

_THUMBNAIL_SIDE = 16
_TIME_BIN_COUNT = 8
_SAMPLING_GROWTH = 16  # the step between sampled frames grows by one for this many frames, as the length is unknown
_MAX_SAMPLING_STEP = 12
_MIN_READ_ROWS = 160  # rows are skipped in a frame with several times as many
_MIN_BANDS = 48  # groups of adjacent rows that are summed first
_FULL_COLOR_RANGE = 2  # AVCOL_RANGE_JPEG


class ContentHasher:
    """Accumulates the frames of one video, in display order."""

    def __init__(self) -> None:
        self._content = hashlib.sha256()
        self._thumbnails: dict[int, np.ndarray] = {}  # float32 [16, 16], by frame index
        self._chroma: list[float] = []  # mean U and V of the first sampled frame
        self._frame_count = self._next_sampled_index = 0
        self._reformatter = VideoReformatter()

    def add_coded_data(self, data: bytes | memoryview) -> None:
        """Add `data` that the decoder reads: its parameters, or the next packet."""
        self._content.update(data)

    def add_frame(self, frame: av.VideoFrame) -> None:
        """Add the next decoded `frame`, in its stored orientation and pixel format."""
        if not self._count_frame():
            return
        if not self._thumbnails:
            self._content.update(repr((frame.width, frame.height, frame.colorspace, frame.color_range)).encode())
        plane_indices = range(1 if self._chroma else 3)
        if frame.format.name in CHROMA_SUBSAMPLING:
            planes = [get_plane_bytes(frame, index) for index in plane_indices]
        else:  # 16 bits retain the contrast of a sensor with a narrow range
            frame = self._reformatter.reformat(frame, 64, 64, "yuv444p16le", interpolation="AREA", threads=1)
            planes = [get_plane_bytes(frame, index).view("<u2") / np.float32(256) for index in plane_indices]
        self._add_thumbnail(planes, frame.color_range == _FULL_COLOR_RANGE or frame.format.name.startswith("yuvj"))

    def add_image(self, path: Path) -> None:
        """Add the image file `path` as the next frame. It is decoded only if it is sampled."""
        from PIL import ImageOps

        self.add_coded_data(path.read_bytes())
        if not self._count_frame():
            return
        with suppress(VideoError), open_image(path) as image:  # a reader reports the error if it needs this frame
            image.draft("YCbCr", (32, 32))
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):
                planes = [np.asarray(image) / np.float32(257), *np.full((2, 1, 1), 128)]
            else:
                converted = image if image.mode == "YCbCr" else image.convert("RGB").convert("YCbCr")
                planes = list(np.asarray(converted).transpose(2, 0, 1))
            self._add_thumbnail(planes, is_full_range=True)

    def _count_frame(self) -> bool:
        """Count a frame, and return whether the fingerprint samples it."""
        if is_sampled := self._frame_count == self._next_sampled_index:
            self._next_sampled_index += min(1 + self._frame_count // _SAMPLING_GROWTH, _MAX_SAMPLING_STEP)
        self._frame_count += 1
        return is_sampled

    def _add_thumbnail(self, planes: list[np.ndarray], is_full_range: bool) -> None:
        step = max(1, len(planes[0]) // _MIN_READ_ROWS)
        rows = planes[0][step // 2 :: step]
        row_count, band_height = len(rows), max(1, len(rows) // _MIN_BANDS)
        # Integer sums of adjacent rows are several times cheaper than converting every pixel.
        bands = rows[: row_count - row_count % band_height].reshape(-1, band_height, rows.shape[1])
        sums = bands.sum(1, np.uint16 if rows.dtype == np.uint8 else np.float32).astype(np.float32)
        thumbnail = _get_area_weights(row_count, band_height) @ sums @ _get_area_weights(rows.shape[1], 1).T
        self._thumbnails[self._frame_count - 1] = thumbnail * (219 / 255) + 16 if is_full_range else thumbnail
        scale = 224 / 255 if is_full_range else 1
        self._chroma = self._chroma or [128 + (float(plane.mean()) - 128) * scale for plane in planes[1:]]

    def compute_identity(
        self,
        frame_indices: list[int],
        timestamps: np.ndarray,
        duration: float,
        orientation: Orientation = UPRIGHT,
        pixel_aspect: float = 1.0,
    ) -> tuple[str, str]:
        """Return the `digest` and `fingerprint` of `VideoMetadata`.

        Args:
            frame_indices: The added frames that belong to the video, in increasing order.
            timestamps: Theirs, in seconds.
            duration: The time at which the last frame ends, in seconds.
            orientation: What makes the frames upright.
            pixel_aspect: Width / height of a pixel.
        """
        content = self._content.copy()
        content.update(np.array([*frame_indices, *orientation], "<i8").data)
        record = np.zeros((), FINGERPRINT_DTYPE)
        record["content"] = content.digest()[:16]
        record["frame_count"], record["duration"] = len(frame_indices), duration
        if sampled := [row for row, index in enumerate(frame_indices) if index in self._thumbnails]:
            stack = np.stack([self._thumbnails[frame_indices[row]] for row in sampled], axis=-1)
            stack = orientation.orient_frame(stack)
            volume = stack @ _compute_time_weights(timestamps, duration, sampled)
            mean = volume.mean(axis=-1)
            changes = volume - mean[..., None]
            record["color"] = np.round([mean.mean(), *self._chroma]).clip(0, 255)
            record["motion_level"], record["appearance_level"] = changes.std(), mean.std()
            descriptors = {
                "motion": changes - changes.mean(axis=(0, 1)),  # exposure changes and flicker are not motion
                "appearance": mean - mean.mean(),
                "view": _compute_edges(np.median(stack, axis=-1)),
            }
            for name, values in descriptors.items():
                projected = _get_projection(len(record[name]), values.size) @ values.ravel().astype(np.float32)
                record[name] = np.round(127 * projected / max(np.abs(projected).max(), 1e-3))
        content.update(np.round(np.append(timestamps, [duration, pixel_aspect]) * 1e6).astype("<i8").data)
        return content.hexdigest()[:32], encode_records(record)


def _compute_edges(background: np.ndarray) -> np.ndarray:
    """Return the second differences of `background` [16, 16], without the borders and horizons that scenes share."""
    residual = background - background.mean(axis=0) - background.mean(axis=1, keepdims=True)
    edges = np.concatenate([np.diff(residual, 2, axis=axis).ravel() for axis in (0, 1)])
    return edges / (np.abs(edges) + 0.25) ** 0.75  # compressed, so that a few strong edges do not dominate


def _compute_time_weights(timestamps: np.ndarray, duration: float, sampled: list[int]) -> np.ndarray:
    """Return [samples, bins]: the fraction of each time bin that is nearest to each of the frames `sampled`."""
    centers = ((timestamps + np.append(timestamps[1:], duration)) / 2)[sampled]
    edges = np.concatenate([[0], (centers[1:] + centers[:-1]) / 2, [duration]]) * _TIME_BIN_COUNT / duration
    return _compute_overlaps(edges, _TIME_BIN_COUNT).T


@lru_cache(64)
def _get_area_weights(length: int, band_size: int) -> np.ndarray:
    """Return float32 [16, bands], which averages `length` pixels, summed in bands of `band_size`, into 16 cells."""
    overlaps = _compute_overlaps(np.arange(0, length + 1, band_size) * _THUMBNAIL_SIDE / length, _THUMBNAIL_SIDE)
    return (overlaps / overlaps.sum(1, keepdims=True) / band_size).astype(np.float32)


def _compute_overlaps(edges: np.ndarray, cell_count: int) -> np.ndarray:
    """Return [`cell_count`, intervals]: how much of each unit cell the intervals between `edges` cover."""
    return np.diff((edges - np.arange(cell_count)[:, None]).clip(0, 1))


@cache
def _get_projection(output_size: int, input_size: int) -> np.ndarray:
    """Return a float32 matrix of ±1. It comes from a hash function, as NumPy's generators may change."""
    random_bytes = hashlib.shake_128(b"fastvar").digest(output_size * input_size // 8)
    bits = np.unpackbits(np.frombuffer(random_bytes, np.uint8)).reshape(output_size, input_size)
    return bits.astype(np.float32) * 2 - 1
