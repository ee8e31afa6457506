"""The `data.*` settings."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fastvar.config.conversion import AUTO
from fastvar.utils.errors import UserError

MODALITIES = ("rgb", "flow")
LAYOUT_SETTINGS = ("root", "columns", "time_unit", "label_fps")  # these determine how label files are read


@dataclass(frozen=True)
class ColumnsConfig:
    """The columns of a table. Each is a header, a number from 1, `auto` for the usual headers, or `none`."""

    path: str = AUTO  # the table column with the video: a header, or a number from 1
    label: str = AUTO  # the column with the class; `none` takes the classes from the directories
    start: str = AUTO  # the column with a clip's start; `none` for whole videos
    end: str = AUTO  # the column with a clip's end
    duration: str = "none"  # the column with a clip's length, for a table that has no end
    group: str = AUTO  # the column with a clip's source group, such as its subject, or `none`
    split: str = AUTO  # the column with train, val or test, or `none`


@dataclass
class DataConfig:
    """How a data set is split, and how a stream's clips are sampled, decoded and augmented."""

    root: str | None = None  # the directory that the paths of a label file are relative to; by default, the file's
    columns: ColumnsConfig = ColumnsConfig()
    # the unit of a table's start and end; `auto` is the one in their headers, or else seconds
    time_unit: Literal["auto", "seconds", "ms", "frames"] = "auto"
    label_fps: float = 0.0  # the frame rate at which a label file's frame numbers count; 0 for each video's own

    holdout: float = 0.1  # fraction of the training source groups that is held out for validation
    # `given` uses the data set's split if it has one; the others draw a new one, by source group or by clip
    partition: Literal["given", "groups", "clips"] = "given"
    test_share: float = 0.2  # fraction of the data that goes to the test list, in a split that fastvar draws
    group_pattern: str | None = None  # a regular expression; names in which it captures the same text form a group
    # `true` adds a class made of the unlabeled gaps between clips; a name selects the class that means "nothing"
    background: bool | str = False
    # seconds in a timeline's window, for a table of time ranges; `auto` follows the events' durations, 0 fits none
    window: float | Literal["auto"] = "auto"
    fps: float = 25.0  # frames per second of frame directories; video files have timestamps
    prepared: bool = False  # train RGB streams from downscaled copies of the videos, transcoded on first use
    backend: Literal["auto", "dali", "cpu"] = "auto"  # what decodes and augments RGB clips; `auto` is DALI on a GPU
    # fraction of the training clips that NVDEC decodes; `auto` balances it with the CPU
    nvdec_share: float | Literal["auto"] = "auto"
    workers: int = 0  # decoding threads; 0 derives the count from the CPU cores

    modality: Literal["rgb", "flow"] = "rgb"  # the stream's input: frames, or stacks of optical flow fields
    # `segments` takes a frame from each of N equal parts of a video; `interval` takes frames at a fixed step
    sampling: Literal["segments", "interval"] = "segments"
    segments: int = 16  # N: frames in an RGB clip, or stacks in a flow clip
    interval: tuple[int, int] = (2, 10)  # minimum and maximum step of `interval` sampling in training, in frames
    flow_length: int = 5  # L: flow fields in a stack
    flow_bound: float = 20.0  # displacement at which quantized flow saturates, in pixels
    flow_rate: float = 0.0  # flow fields per second at any frame rate; 0 for one per pair of consecutive frames
    flow_lossless: bool = False  # give the model quantized flow without denseflow's JPEG compression

    resize: tuple[int, int] = (340, 256)  # width and height of a frame before cropping, in pixels
    # preserve the aspect ratio: frames cover the crop, enlarged to a short side of min(`resize`)
    keep_aspect: bool = False
    # model input in pixels: a side, or width and height; `auto` takes the training videos' aspect ratio
    crop: int | tuple[int, int] | Literal["auto"] = 224
    # training crop sides, as fractions of the largest that fits; if empty, whole frames are resized to `crop`
    scales: tuple[float, ...] = (1.0, 0.875, 0.75, 0.66)
    focus: bool = False  # crop each flow stack around its motion; needs `keep_aspect`
    flip: bool = True  # flip half of the training clips horizontally
    tempo_jitter: float = 0.0  # the spacing of a training stack's fields varies by a factor of up to 1 + this
    speed_jitter: float = 0.0  # the length of a training stack's vectors varies by a factor of up to 1 + this
    test_segments: int = 0  # N in evaluation and prediction; 0 for `segments`
    test_views: Literal[1, 10] = 1  # crops per test clip: the center, or four corners and the center with their flips

    def __post_init__(self) -> None:
        if self.root:  # a stored run is also opened from other working directories
            self.root = str(Path(self.root).expanduser().resolve())
        rules = [
            ("label_fps", self.label_fps >= 0, "0 or more"),
            ("holdout", 0 <= self.holdout < 1, "at least 0 and below 1"),
            ("test_share", 0 < self.test_share < 1, "between 0 and 1"),
            ("group_pattern", _is_regular_expression(self.group_pattern or ""), "a valid regular expression"),
            ("nvdec_share", self.nvdec_share == "auto" or 0 <= self.nvdec_share <= 1, "from 0 to 1, or auto"),
            ("fps", 0 < self.fps <= 1e6, "above 0 and at most 1000000"),
            ("window", self.window == "auto" or self.window >= 0, "0 or more, or auto"),
            ("workers", self.workers >= 0, "0 or more"),
            ("segments", self.segments >= 1, "1 or more"),
            ("test_segments", self.test_segments >= 0, "0 or more"),
            ("interval", 1 <= self.interval[0] <= self.interval[1], "MIN,MAX with 1 <= MIN <= MAX"),
            ("flow_length", self.flow_length >= 1, "1 or more"),
            ("flow_bound", self.flow_bound > 0, "above 0"),
            ("flow_rate", 0 <= self.flow_rate <= 1000, "from 0 to 1000"),
            ("tempo_jitter", 0 <= self.tempo_jitter <= 10, "from 0 to 10"),
            ("speed_jitter", 0 <= self.speed_jitter <= 10, "from 0 to 10"),
            ("resize", min(self.resize) >= 1, "a width and a height of 1 or more"),
            ("crop", self.crop == AUTO or min(self.crop_size) >= 1, "1 or more"),
            (
                "crop",
                self.crop == AUTO or not self.scales or self._crop_fits(),
                f"within data.resize {list(self.resize)}",
            ),
            ("scales", all(0 < scale <= 1 for scale in self.scales), "fractions above 0 and at most 1"),
            ("focus", self.keep_aspect or not self.uses_motion_crop, "false without data.keep_aspect"),
            ("test_views", bool(self.scales) or self.test_views == 1, "1 when data.scales is empty"),
        ]
        for name, is_valid, expected in rules:
            if not is_valid:
                raise UserError(f"data.{name} must be {expected}, not {getattr(self, name)}")

    def _crop_fits(self) -> bool:
        if self.keep_aspect:
            return min(self.crop_size) <= min(self.resize)
        return all(side <= max_side for side, max_side in zip(self.crop_size, self.resize, strict=True))

    def compute_resized_size(self, aspect: float) -> tuple[int, int]:
        """Return the width and height, in pixels, that frames of `aspect` (width / height) have before cropping."""
        if not self.keep_aspect:
            return self.resize
        width, height = (round(side * min(self.resize) / min(self.crop_size)) for side in self.crop_size)
        return max(width, round(height * aspect)), max(height, round(width / aspect))

    def get_segment_count(self, training: bool) -> int:
        """Return N, the frames or flow stacks of a clip, for `training` or for evaluation."""
        return self.segments if training else self.test_segments or self.segments

    @property
    def is_flow(self) -> bool:
        """Whether clips are stacks of optical flow, and not frames."""
        return self.modality == "flow"

    @property
    def depends_on_frame_rate(self) -> bool:
        """Whether a clip depends on the times of its frames, and not only on their order."""
        return self.is_flow and self.flow_rate > 0

    @property
    def uses_motion_crop(self) -> bool:
        """Whether `focus` applies."""
        return self.focus and self.is_flow

    @property
    def crop_size(self) -> tuple[int, int]:
        """Width and height in pixels. `crop` must have been resolved."""
        if self.crop == AUTO:
            raise ValueError("data.crop=auto has not been resolved; call resolve_crop")
        return (self.crop, self.crop) if isinstance(self.crop, int) else self.crop

    @property
    def timesteps_per_segment(self) -> int:
        """Consecutive frames or fields that one segment reads."""
        return self.flow_length if self.is_flow else 1

    @property
    def channels(self) -> int:
        """Channels of a frame or a flow stack."""
        return 2 * self.flow_length if self.is_flow else 3


def _is_regular_expression(text: str) -> bool:
    try:
        re.compile(text)
    except re.error:
        return False
    return True


def get_split_options(config: DataConfig) -> dict[str, Any]:
    """Return the settings of `config` that determine the train, val and test lists."""
    return {
        key: getattr(config, key)
        for key in (
            *LAYOUT_SETTINGS,
            "fps",
            "holdout",
            "partition",
            "test_share",
            "group_pattern",
            "background",
            "window",
        )
    }
