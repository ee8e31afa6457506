"""The records that describe a clip and a data set."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

BACKGROUND = "background"  # the class of the unlabeled gaps in long recordings
DEFAULT_FPS = 25.0  # of frames that have no timestamps
DEFAULT_SPLIT_NUMBER = 1  # of `--split`
SPLITS = ("train", "val", "test")
TIMESTAMP_RESOLUTION_SECONDS = 1e-3  # the coarsest time base of a container
TIMESTAMP_TOLERANCE_SECONDS = 6e-4  # the rounding error at that resolution, plus a margin

ClipKey = tuple[object, ...]


@dataclass(frozen=True, slots=True)
class ClipMetadata:
    """The properties of a clip that indexing its video yields."""

    frame_count: int
    duration_seconds: float
    aspect_ratio: float  # display width / display height
    digest: str  # of the whole video; equal only for the same frames and timestamps
    fingerprint: str  # of the whole video; see `structures.fingerprints`
    start_fraction: float  # of the whole video's duration
    end_fraction: float


@dataclass(frozen=True, slots=True)
class Sample:
    """One clip: a video file, a frame directory, or an interval of either.

    Only the five positional fields take part in equality and hashing.
    """

    path: Path
    label: int = -1  # index into the class names; -1 if unknown
    group: str = ""  # source group; its clips are never divided between splits
    seconds: tuple[float, float] | None = None  # [start, end), relative to the first frame
    frames: tuple[int, int] | None = None  # [first, stop) frame indices, as an alternative to `seconds`
    _: KW_ONLY
    fps: float = field(default=DEFAULT_FPS, compare=False)  # of a frame directory; a file has timestamps
    class_name: str = field(default="", compare=False)  # empty if unlabeled
    split: str = field(default="", compare=False)  # one of SPLITS, or empty
    origin: str = field(default="", compare=False)  # the annotation file and line that list the clip
    error_message: str = field(default="", compare=False)  # why `path` could not be resolved
    metadata: ClipMetadata | None = field(default=None, compare=False)  # None until the video is indexed


@dataclass(frozen=True, slots=True)
class Problem:
    """An error or a warning about the file or directory `path`."""

    path: str
    reason: str


@dataclass
class Dataset:
    """Class names, and the readable samples of each split."""

    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    test: list[Sample]
    skipped: list[Problem] = field(default_factory=list)  # unusable files, excluded from the splits
    warnings: list[Problem] = field(default_factory=list)  # such as a leak between annotated splits
    description: str = ""  # the detected layout and the split method
    leaked: list[Problem] = field(default_factory=list)  # test clips excluded because training saw them
    # Every labeled clip with its annotated split, by `get_clip_name`. It is not stored with the splits.
    inputs: dict[str, Sample] = field(default_factory=dict, compare=False, repr=False)


def get_clip_key(sample: Sample) -> ClipKey:
    """Return the path and interval of `sample`, which address its row in a data set or a scores file."""
    return sample.path, sample.seconds, sample.frames


def get_clip_name(sample: Sample, root: Path) -> str:
    """Return the path of `sample` relative to `root`, and its interval. The name survives moving the data set."""
    name, interval = str(sample.path).removeprefix(f"{root}/"), sample.seconds or sample.frames
    return f"{name} {list(interval)}" if interval else name


def get_content_key(sample: Sample) -> ClipKey:
    """Return a key that is equal for samples with the same decoded video and interval, whatever their paths.

    For a `sample` without metadata, the path replaces the digest.
    """
    return sample.metadata.digest if sample.metadata else sample.path, sample.seconds, sample.frames


def parse_sample(path: str, label: int, group: str, seconds: Any, frames: Any, **fields: Any) -> Sample:
    """Return a sample from JSON values. `seconds` and `frames` are pairs or None; `fields` are keyword fields."""
    return Sample(Path(path), label, group, seconds and tuple(seconds), frames and tuple(frames), **fields)
