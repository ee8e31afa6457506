"""Deinterlaces decoded frames and converts them to RGB."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from fastvar.utils.errors import VideoError
from fastvar.video.correction.levels import LevelRange, map_levels
from fastvar.video.frame_batch import BT601, CHROMA_SUBSAMPLING, LUMA_COEFFICIENTS, UPRIGHT, Orientation

_YCGCO, _BT2020 = 8, 9  # FFmpeg's color space numbers
_SWSCALE_COLOR_SPACES = (0, 1, 2, 4, 5, 6, 7, _BT2020)
_YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]], np.float32)
_FULL_COLOR_RANGE = 2  # AVCOL_RANGE_JPEG


def has_full_range(frame: av.VideoFrame) -> bool:
    """Return whether the YUV samples of `frame` use all values, and not those from 16 to 235."""
    return frame.color_range == _FULL_COLOR_RANGE or frame.format.name.startswith("yuvj")


class PixelFormat(NamedTuple):
    """The size and the encoding of a stored frame. `name` and `color_space` are FFmpeg's."""

    width: int
    height: int
    name: str
    color_space: int
    full_range: bool

    @property
    def is_planar(self) -> bool:
        """Whether the planes are used without conversion."""
        return self.name in CHROMA_SUBSAMPLING and self.color_space in LUMA_COEFFICIENTS


def get_pixel_format(frame: av.VideoFrame) -> PixelFormat:
    """Return the format of `frame`."""
    return PixelFormat(frame.width, frame.height, frame.format.name, int(frame.colorspace), has_full_range(frame))


def get_orientation(frame: av.VideoFrame) -> Orientation:
    """Return what makes `frame` upright, according to its display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)


def deinterlace_planes(planes: np.ndarray) -> None:
    """Replace the bottom field of the integer `planes` [..., H, W] by the mean of the adjacent rows, in place.

    It reads no other frame, so a frame is the same under random access.
    """
    top, bottom = planes[..., ::2, :], planes[..., 1::2, :]
    above, below = top[..., :-1, :], top[..., 1:, :]
    bottom[..., : above.shape[-2], :] = (above | below) - ((above ^ below) >> 1)  # rounds up, without overflow
    bottom[..., above.shape[-2] :, :] = top[..., -1:, :]


def deinterlace_frame(frame: av.VideoFrame) -> None:
    """Apply `deinterlace_planes` to `frame`. Where its samples are not plain integers, rows are repeated instead."""
    frame.make_writable()  # the decoder may predict other frames from its buffers
    layout = frame.format
    bits = layout.components[0].bits
    is_integer = not layout.has_palette and (bits == 8 or (8 < bits <= 16 and layout.is_planar))
    dtype = np.dtype("u1" if bits <= 8 else ">u2" if layout.is_big_endian else "<u2")
    for plane in frame.planes[: 1 if layout.has_palette else None]:
        rows = np.ndarray((plane.height, abs(plane.line_size)), np.uint8, memoryview(plane))
        if is_integer:
            deinterlace_planes(rows.view(dtype))
        else:
            rows[1::2] = rows[:-1:2]


@cache
def get_sensor_format(pixel_format: str) -> str | None:
    """Return the 16-bit format in which to measure `pixel_format`, or None if it is one of ordinary video."""
    components = [component for component in av.VideoFormat(pixel_format).components if not component.is_alpha]
    if len(components) == 1 and components[0].bits > 8:
        return "gray16le"
    return "rgb48le" if components[0].bits > 12 else None


class FrameConverter:
    """Converts decoded frames to arrays of `width` × `height` pixels. One thread may use it at a time."""

    def __init__(self, width: int, height: int) -> None:
        self._width, self._height, self._reformatter = width, height, VideoReformatter()

    def convert_to_rgb(self, frame: av.VideoFrame, level_range: LevelRange | None = None) -> np.ndarray:
        """Return uint8 [H, W, 3]. A `level_range` refers to the result of `convert_to_samples`."""
        if level_range:
            return map_levels(self.convert_to_samples(frame), level_range)
        if frame.colorspace != _YCGCO or len(frame.planes) < 3:
            return self._reformat(frame, "rgb24")
        planes = self._reformat(frame, "yuv444p").astype(np.float32)
        black_level, ranges = (0, [255, 255, 255]) if has_full_range(frame) else (16, [219, 224, 224])
        ycgco = (np.moveaxis(planes, 0, -1) - [black_level, 128, 128]) * 255 / ranges
        return (ycgco @ _YCGCO_TO_RGB.T).round().clip(0, 255).astype(np.uint8)

    def convert_to_upright(
        self, frame: av.VideoFrame, orientation: Orientation, level_range: LevelRange | None, path: Path | None
    ) -> np.ndarray:
        """Return the result of `convert_to_rgb` with `orientation` applied. Raises VideoError for `path`."""
        try:
            return orientation.orient_frame(self.convert_to_rgb(frame, level_range))
        except av.FFmpegError as error:
            raise VideoError(path, f"its frames cannot be converted to RGB ({error.strerror})") from error

    def convert_to_samples(self, frame: av.VideoFrame) -> np.ndarray:
        """Return uint16 [H, W, 1 or 3]."""
        return np.atleast_3d(self._reformat(frame, get_sensor_format(frame.format.name) or "gray16le"))

    def _reformat(self, frame: av.VideoFrame, pixel_format: str) -> np.ndarray:
        color_space = frame.colorspace
        if color_space not in _SWSCALE_COLOR_SPACES:  # those after BT.2020 are wide-gamut, and it is the nearest
            frame.colorspace = _BT2020 if color_space > _BT2020 else BT601
        try:
            return self._reformatter.reformat(frame, self._width, self._height, pixel_format, threads=1).to_ndarray()
        finally:
            frame.colorspace = color_space
