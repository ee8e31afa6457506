"""Selects the frames or flow fields of a clip, and its crops. All functions are pure and do no I/O."""

from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import Protocol

from fastvar.config.data import DataConfig
from fastvar.structures.crop_box import CropBox
from fastvar.video.source import VideoSource

# Crop positions, in quarters of the margins that the crop leaves: corners, center, edge midpoints, then quarters.
CROP_OFFSETS = [(0, 0), (4, 0), (0, 4), (4, 4), (2, 2), (0, 2), (4, 2), (2, 4), (2, 0), (1, 1), (3, 1), (1, 3), (3, 3)]
CENTER_OFFSET = CROP_OFFSETS[4]


@dataclass(frozen=True, slots=True)
class ClipPlan:
    """What to read from one video.

    Attributes:
        indices: The frame or flow field indices, segment by segment. A short video repeats some.
        views: The crops, each of which gives one clip.
        size: The width and height, in pixels, of the resized frame that the views refer to.
    """

    indices: list[int]
    views: list[CropBox]
    size: tuple[int, int]


class ClipSampler(Protocol):
    """Plans the clips of one stream. It reads only a source's timestamps and aspect ratio."""

    def sample_clip(self, source: VideoSource, random: Random | None = None) -> ClipPlan:
        """Return a training plan drawn from `random`, or the test plan. Raises VideoError if `source` is too short."""

    def list_frame_indices(self, source: VideoSource, plan: ClipPlan) -> list[int]:
        """Return the indices of the frames of `source` that `plan` reads, possibly with repeats."""


@dataclass(frozen=True)
class RgbClipSampler:
    """The `ClipSampler` whose plans index frames."""

    config: DataConfig

    def sample_clip(self, source: VideoSource, random: Random | None = None) -> ClipPlan:
        """See `ClipSampler.sample_clip`."""
        return make_plan(len(source), source.aspect_ratio, self.config, random)

    def list_frame_indices(self, source: VideoSource, plan: ClipPlan) -> list[int]:
        """See `ClipSampler.list_frame_indices`."""
        return plan.indices


def count_views(config: DataConfig, training: bool = False) -> int:
    """Return the number of views in a plan. Without `config.flip`, 10 test views are the 5 unflipped crops."""
    return 1 if training or config.test_views == 1 else 10 if config.flip else 5


def get_clips_shape(config: DataConfig, training: bool = False) -> tuple[int, int, int, int, int]:
    """Return the shape of one video's clips in memory order: (views, N, H, W, C)."""
    width, height = config.crop_size
    return count_views(config, training), config.get_segment_count(training), height, width, config.channels


def deduplicate_indices(plan: ClipPlan) -> tuple[list[int], list[int]]:
    """Return the distinct indices of `plan` in ascending order, and for each of its indices the row among those."""
    rows = {index: row for row, index in enumerate(sorted(set(plan.indices)))}
    return list(rows), [rows[index] for index in plan.indices]


def make_plan(timestep_count: int, aspect_ratio: float, config: DataConfig, random: Random | None = None) -> ClipPlan:
    """Plan a clip of `timestep_count` frames or fields with `aspect_ratio`. Without `random`, it is the test plan."""
    size = config.compute_resized_size(aspect_ratio)
    views = [_sample_training_view(size, config, random)] if random else list_test_views(size, config)
    return ClipPlan(sample_clip_indices(timestep_count, config, random), views, size)


def shuffle_sample_indices(sample_count: int, seed: int, epoch: int) -> list[int]:
    """Return the permutation of `range(sample_count)` for `seed` and `epoch`."""
    return Random(f"order {seed} {epoch}").sample(range(sample_count), sample_count)


def list_epoch_batches(
    sample_count: int, batch_size: int, rank: int, world_size: int, order_key: tuple[int, int] | None
) -> list[list[int]]:
    """Return this rank's sample indices in each batch. `order_key` is (seed, epoch) to shuffle them, or None."""
    order = shuffle_sample_indices(sample_count, *order_key) if order_key else list(range(sample_count))
    batches = [order[first : first + batch_size] for first in range(0, sample_count, batch_size)]
    return [batch[-(-len(batch) * rank // world_size) : -(-len(batch) * (rank + 1) // world_size)] for batch in batches]


def create_sample_random(seed: int, epoch: int, sample_index: int) -> Random:
    """Return the generator for the augmentation of sample `sample_index` in `epoch`."""
    return Random(f"plan {seed} {epoch} {sample_index}")


def sample_clip_indices(timestep_count: int, config: DataConfig, random: Random | None = None) -> list[int]:
    """Return `ClipPlan.indices` for `timestep_count` frames or fields: from `random`, or those of the test plan."""
    sample_starts = _sample_segment_starts if config.sampling == "segments" else _sample_interval_starts
    starts = sample_starts(max(1, timestep_count - config.timesteps_per_segment + 1), config, random)
    return [min(start + step, timestep_count - 1) for start in starts for step in range(config.timesteps_per_segment)]


def _sample_segment_starts(start_count: int, config: DataConfig, random: Random | None) -> list[int]:
    segment_count = config.get_segment_count(random is not None)
    if random is None:
        return [(2 * i + 1) * start_count // (2 * segment_count) for i in range(segment_count)]
    if start_count >= segment_count:
        bounds = [i * start_count // segment_count for i in range(segment_count + 1)]
        return [random.randrange(first, end) for first, end in pairwise(bounds)]
    return [int((i + random.random()) * start_count / segment_count) for i in range(segment_count)]


def _sample_interval_starts(start_count: int, config: DataConfig, random: Random | None) -> list[int]:
    segment_count = config.get_segment_count(random is not None)
    gap_count = segment_count - 1
    first, interval = 0, max(1, start_count // segment_count)
    if random:
        interval = min(random.randint(*config.interval), max(1, (start_count - 1) // max(1, gap_count)))
        first = random.randint(0, max(0, start_count - 1 - gap_count * interval))
    return [min(first + i * interval, start_count - 1) for i in range(segment_count)]


def list_training_views(size: tuple[int, int], config: DataConfig) -> list[CropBox]:
    """Return the equally likely, unflipped training crops of a frame of `size`."""
    if not config.scales:
        return [CropBox()]
    region = _get_view_region(size, config)
    return [
        _create_crop_box(region, shape, offset)
        for shape in _list_crop_shapes(region, config)
        for offset in CROP_OFFSETS
    ]


def _sample_training_view(size: tuple[int, int], config: DataConfig, random: Random) -> CropBox:
    view = CropBox()
    if config.scales:
        region = _get_view_region(size, config)
        view = _create_crop_box(region, random.choice(_list_crop_shapes(region, config)), random.choice(CROP_OFFSETS))
    return view.flip_horizontally() if config.flip and random.random() < 0.5 else view


def _get_view_region(size: tuple[int, int], config: DataConfig) -> tuple[int, int]:
    """With `focus`, views refer to a region of the crop's aspect ratio, whose position depends on the flow."""
    return config.compute_resized_size(config.crop_size[0] / config.crop_size[1]) if config.uses_motion_crop else size


def _list_crop_shapes(size: tuple[int, int], config: DataConfig) -> list[tuple[int, int]]:
    (width, height), (w, h) = size, config.crop_size
    widths = _list_crop_sides(min(width, height * w // h), w, config.scales)
    heights = _list_crop_sides(min(height, width * h // w), h, config.scales)
    return [(w, h) for i, w in enumerate(widths) for j, h in enumerate(heights) if abs(i - j) <= 1]


def _list_crop_sides(max_side: int, crop: int, scales: tuple[float, ...]) -> list[int]:
    sides = [max(1, int(max_side * scale)) for scale in scales]
    return [crop if abs(side - crop) < 3 else side for side in sides]


def list_test_views(size: tuple[int, int], config: DataConfig) -> list[CropBox]:
    """Return the test crops of a frame of `size`."""
    if not config.scales:
        return [CropBox()]
    size = _get_view_region(size, config)
    if config.test_views == 1:
        return [_create_crop_box(size, config.crop_size, CENTER_OFFSET)]
    boxes = [_create_crop_box(size, config.crop_size, offset) for offset in CROP_OFFSETS[:5]]
    # If training does not flip, a mirrored clip may belong to another class.
    return [view for box in boxes for view in (box, box.flip_horizontally())] if config.flip else boxes


def _create_crop_box(size: tuple[int, int], shape: tuple[int, int], offset: tuple[int, int]) -> CropBox:
    (width, height), (w, h) = size, shape
    x, y = offset[0] * ((width - w) // 4), offset[1] * ((height - h) // 4)
    return CropBox(x / width, y / height, (x + w) / width, (y + h) / height)
