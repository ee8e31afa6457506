"""Lists and opens the image files of a frame directory."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastvar.utils.errors import VideoError

if TYPE_CHECKING:
    from PIL.Image import Image

# The groups are the text before the last number, that number and the extension.
IMAGE_NAME_PATTERN = re.compile(r"(?!\.)(.*?)(\d+)\D*\.(jpe?g|png|bmp|webp|tiff?|p[gp]m)", re.IGNORECASE)
FLOW_PREFIX_PATTERN = re.compile(r"(.*[_-])?(flow_?)?([xy])[_-]?", re.IGNORECASE)
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM")
_STRIDED_FLOW_PREFIX_PATTERN = re.compile(r"flow_[xy]_[pm]\d+_")  # denseflow's fields for a step other than 1
_NUMBER_PATTERN = re.compile(r"(\d+)")
_FRACTION_PATTERN = re.compile(r"\d\.(\d+)")
_DECIMAL_PATTERN = re.compile(r"(\d+(?:\.\d+)?)")
_COLOR_PATTERN = re.compile(r"rgb|colou?r", re.IGNORECASE)
_AUXILIARY_PATTERN = re.compile(
    r"(?<![a-z])(depth|disp(arity)?|mask|seg|label|gt|thumb(nail)?)s?(?![a-z])", re.IGNORECASE
)
_CAMERA_PATTERN = re.compile(r"(?<![a-z])(?:cam(?:era)?|view|ch(?:annel)?)[ _-]?(\d+)", re.IGNORECASE)


def list_frames(directory: Path) -> tuple[list[str], list[str]]:
    """Return the file names of the RGB frames and of the x flow images in `directory`, each in numeric order.

    Raises VideoError if there are neither, or several sequences of which none is evidently the color one.
    """
    try:
        names = os.listdir(directory)  # noqa: PTH208 (several times faster, and called for every clip)
    except OSError as error:
        raise VideoError(directory, error.strerror or str(error)) from error
    names_by_prefix = defaultdict(list)
    for match in filter(None, map(IMAGE_NAME_PATTERN.fullmatch, names)):
        names_by_prefix[match[1]].append(match[0])
    frame_names, flow_names = [], []
    for prefix, prefixed_names in names_by_prefix.items():
        if _STRIDED_FLOW_PREFIX_PATTERN.fullmatch(prefix):
            continue
        flow_match = FLOW_PREFIX_PATTERN.fullmatch(prefix)
        if not flow_match:
            frame_names += prefixed_names
        elif flow_match[3] in "xX":
            flow_names += prefixed_names
    if not frame_names and not flow_names:
        raise VideoError(directory, "is a directory with no numbered frames, such as img_00001.jpg")
    return _sort_names(_select_sequence(directory, frame_names)), _sort_names(flow_names)


def count_frames(frame_names: list[str], flow_names: list[str]) -> int:
    """Return the frame count of a directory from the two lists that `list_frames` returns."""
    return len(frame_names) or len(flow_names) + 1


def _sort_names(names: list[str]) -> list[str]:
    """Sort by the numbers in `names`. `1.5` is a decimal, unless a name such as `1.10` shows two separate integers."""
    fractions = _FRACTION_PATTERN.findall("/".join(names))
    is_decimal = bool(fractions) and not any(len(digits) > 1 and digits[-1] == "0" for digits in fractions)
    pattern, parse_number = (_DECIMAL_PATTERN, Decimal) if is_decimal else (_NUMBER_PATTERN, int)

    def get_sort_key(name: str) -> tuple[list, str]:
        parts: list = pattern.split(name.rpartition(".")[0].casefold())
        parts[1::2] = map(parse_number, parts[1::2])
        return parts, name

    return sorted(names, key=get_sort_key)


def _group_names(names: Iterable[str], get_key: Callable[[str], object]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[get_key(name)].append(name)
    return list(groups.values())


def _split_sequences(names: list[str]) -> list[list[str]]:
    """Return the sequences among `names`. They differ before the first number, in a camera's number, or share numbers.

    Other text may vary within a sequence, as in `01_walk.jpg` and `02_run.jpg`.
    """
    text = "/".join(names)
    if len(set(_NUMBER_PATTERN.sub("0", text).split("/"))) == 1 and len(set(_CAMERA_PATTERN.findall(text))) < 2:
        return [names]  # the usual case, without a Python call for each name

    def get_source(name: str) -> object:
        prefix = _NUMBER_PATTERN.split(name, 1)[0].casefold()
        return prefix, *_CAMERA_PATTERN.findall(name), bool(_AUXILIARY_PATTERN.search(name))

    sequences = []
    for group in _group_names(names, get_source):
        has_shared_numbers = len(_group_names(group, lambda name: tuple(_NUMBER_PATTERN.findall(name)))) < len(group)
        sequences += (
            _group_names(group, lambda name: _DECIMAL_PATTERN.sub("0", name)) if has_shared_numbers else [group]
        )
    return sequences


def _select_sequence(directory: Path, names: list[str]) -> list[str]:
    """Return the one sequence of frames among `names`, without stray images, masks, thumbnails and depth maps."""
    sequences = _split_sequences(names)
    preferences: list[Callable[[list[str]], object]] = [
        lambda sequence: len(sequence) > 1,
        lambda sequence: not _AUXILIARY_PATTERN.search(sequence[0]),
        lambda sequence: _COLOR_PATTERN.search(sequence[0]),
        lambda sequence: _is_color_image(directory / min(sequence)),
    ]
    for is_preferred in preferences:
        if len(sequences) > 1:
            sequences = list(filter(is_preferred, sequences)) or sequences
    if len(sequences) > 1:
        first, second, *_ = sorted(map(min, sequences))
        reason = f"has {len(sequences)} sequences of frames, such as those of {first} and {second}"
        raise VideoError(directory, f"{reason}; move each into a directory of its own")
    return sequences[0]


def _is_color_image(path: Path) -> bool:
    with open_image(path) as image:
        return image.mode in ("RGB", "RGBA")


@contextmanager
def open_image(path: Path) -> Iterator["Image"]:
    """Yield the image at `path`. A decoding error in the block becomes a VideoError for its directory."""
    from PIL import Image

    from fastvar.video.container import validate_frame_size

    try:
        with Image.open(path, formats=_IMAGE_FORMATS) as image:
            validate_frame_size(path.parent, *image.size)
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise VideoError(path.parent, f"{path.name} is not a readable image ({error})") from error


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return the (width, height) of the image at `path` after its EXIF orientation is applied."""
    from PIL.ExifTags import Base

    with open_image(path) as image:
        is_transposed = image.format != "TIFF" and image.getexif().get(Base.Orientation, 1) > 4  # Pillow orients TIFF
        return (image.height, image.width) if is_transposed else image.size


def has_wide_samples(image: "Image") -> bool:
    """Return whether `image`, which must not be loaded yet, has more than 8 bits per sample."""
    raw_layout = str(getattr(image, "tile", [])[:1])  # such as RGB;16B, of which Pillow keeps 8 bits
    return image.mode[0] in "IF" or (
        image.format in ("PNG", "TIFF") and image.mode[:3] == "RGB" and ";16" in raw_layout
    )


def read_wide_samples(path: Path, image: "Image") -> np.ndarray:
    """Return the samples [H, W, 1 or 3] of `image`, which `has_wide_samples` and was opened from `path`."""
    if image.mode[0] in "IF":
        samples = np.atleast_3d(np.asarray(image))
        return samples.astype(np.uint16) if image.format == "PPM" else samples  # Pillow widens those to 32 bits
    import av  # Pillow would discard the low bytes of color samples

    decoder = av.CodecContext.create(str(image.format).lower(), "r")
    (frame,) = *decoder.decode(av.Packet(path.read_bytes())), *decoder.decode(None)
    assert isinstance(frame, av.VideoFrame)
    return frame.to_ndarray(format="rgb48le")
