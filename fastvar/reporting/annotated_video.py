"""A copy of a video with its timeline's labels as captions."""

from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastvar.structures.samples import DEFAULT_FPS, Sample
from fastvar.structures.timeline import Segment
from fastvar.utils.console import escape_text
from fastvar.utils.errors import UserError
from fastvar.utils.files import replace_atomically
from fastvar.video.encoder import open_video_writer, select_playback_encoder
from fastvar.video.factory import open_video


def write_annotated_video(
    source: Path, segments: Sequence[Segment], output_path: Path, directory_fps: float = DEFAULT_FPS
) -> None:
    """Write the video `source` to `output_path`, captioned with the labels of `segments`.

    The output is upright and without audio, with square pixels and the source's timestamps, which for a frame
    directory follow from `directory_fps`.
    """
    video = open_video(Sample(source, fps=directory_fps))
    size = _round_to_even(video.width * video.pixel_aspect), _round_to_even(video.height)
    font, starts = _load_font(max(10, min(size) // 14)), [segment.start for segment in segments]
    fps = len(video) / segments[-1].end
    try:
        with (
            replace_atomically(output_path) as temporary_path,
            open_video_writer(temporary_path, size, fps, *select_playback_encoder(), variable_rate=True) as write_frame,
        ):
            for seconds, pixels in video.iter_frames():
                image = Image.fromarray(pixels.numpy()).resize(size, Image.Resampling.BILINEAR)
                _draw_caption(image, segments[max(0, bisect_right(starts, seconds) - 1)], font)
                write_frame(np.asarray(image), seconds)
    except av.FFmpegError as error:
        raise UserError(f"cannot write {output_path}: {error.strerror}") from error


def _round_to_even(side: float) -> int:
    return 2 * max(1, round(side / 2))


def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load matplotlib's font, since Pillow's default covers little beyond ASCII."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def _draw_caption(image: Image.Image, segment: Segment, font: ImageFont.FreeTypeFont) -> None:
    if segment.label is None:
        return
    text, margin = f"{escape_text(segment.label)}  {segment.confidence:.0%}", font.size / 3
    draw = ImageDraw.Draw(image)
    _, _, right, bottom = draw.textbbox((margin, margin), text, font)
    draw.rectangle((0, 0, right + margin, bottom + margin), "black")
    draw.text((margin, margin), text, "white", font)
