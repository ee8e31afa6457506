"""Samples the fields, crop boxes and gains of flow clips."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cache
from random import Random

import numpy as np

from fastvar.config.data import DataConfig
from fastvar.data.samplers import ClipPlan, list_test_views, list_training_views, make_plan, sample_clip_indices
from fastvar.ops.flow.flow_render import pack_plans
from fastvar.optical_flow.resampling import compute_field_spans, count_required_fields
from fastvar.video.source import VideoSource

# Columns of a sample's uniform random numbers. One for each segment follows.
_VIEW, _FLIP, _TEMPO, _GAIN, _INTERVAL, _SEGMENTS = range(6)


@dataclass(frozen=True)
class FlowClipPlans:
    """The plans of B videos, each with V views of N stacks of L fields."""

    field_indices: np.ndarray  # int64 [B, N, L]
    sizes: np.ndarray  # int64 [B, 2]: field width and height
    boxes: np.ndarray  # float64 [B, V, 4], as in `View`
    gains: np.ndarray  # float64 [B], the factor on the flow vectors

    def select_rows(self, rows: Sequence[int]) -> "FlowClipPlans":
        """Return the plans of the videos at `rows`."""
        return FlowClipPlans(*(array[list(rows)] for array in (self.field_indices, self.sizes, self.boxes, self.gains)))

    def pack(self, offsets: np.ndarray) -> np.ndarray:
        """Return the input of `flow_render`, int64 [B·V, N, L + 7], given the records' `offsets` [B, N, L]."""
        sizes, gains = self.sizes[:, None, None], self.gains[:, None, None]
        packed = pack_plans(offsets[:, None], sizes, self.boxes[:, :, None], gains)
        return packed.reshape(-1, *packed.shape[2:])


def draw_uniforms(seed: int, epoch: int, sample_indices: np.ndarray, count: int) -> np.ndarray:
    """Return float64 [samples, count] in [0, 1). A row depends only on `seed`, `epoch` and its sample index."""
    key = np.uint64(Random(f"flow plan {seed} {epoch}").getrandbits(64))
    sample_keys = _mix_splitmix64(key, sample_indices)
    return (_mix_splitmix64(sample_keys[:, None], np.arange(count)) >> np.uint64(11)) * 2.0**-53


def _mix_splitmix64(state: np.ndarray | np.uint64, positions: np.ndarray) -> np.ndarray:
    """Return the outputs at `positions` of the SplitMix64 generator that starts from `state`."""
    bits = state + (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


class FlowClipSampler:
    """The `ClipSampler` whose plans index flow fields. It also samples whole batches, with array operations.

    `field_counts` [B] and `sizes` [B, 2] (width, height) describe the flow of each video in a batch.
    """

    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._get_test_indices = cache(
            lambda count: np.reshape(sample_clip_indices(count, config), (-1, config.flow_length))
        )
        self._get_test_boxes = cache(lambda size: np.array([astuple(view) for view in list_test_views(size, config)]))
        self._get_training_boxes = cache(
            lambda size: np.array([astuple(view) for view in list_training_views(size, config)])
        )

    def sample_clip(self, source: VideoSource, random: Random | None = None) -> ClipPlan:
        """See `ClipSampler.sample_clip`. Only `sample_training_clips` applies the tempo and speed jitter."""
        field_count = count_required_fields(source, self._config.flow_rate)
        return make_plan(field_count, source.aspect_ratio, self._config, random)

    def list_frame_indices(self, source: VideoSource, plan: ClipPlan) -> list[int]:
        """See `ClipSampler.list_frame_indices`."""
        return compute_field_spans(source, self._config.flow_rate)[plan.indices].ravel().tolist()

    def sample_test_clips(self, field_counts: np.ndarray, sizes: np.ndarray) -> FlowClipPlans:
        """Return the plans of the test protocol, which are those of `make_plan`."""
        field_indices = np.stack([self._get_test_indices(count) for count in field_counts.tolist()])
        boxes = np.stack([self._get_test_boxes((width, height)) for width, height in sizes.tolist()])
        return FlowClipPlans(field_indices, sizes, boxes, np.ones(len(sizes)))

    def sample_training_clips(
        self, field_counts: np.ndarray, sizes: np.ndarray, seed: int, epoch: int, sample_indices: np.ndarray
    ) -> FlowClipPlans:
        """Return random plans. Each is a function of `seed`, `epoch`, its sample index and its video alone."""
        uniforms = draw_uniforms(seed, epoch, sample_indices, _SEGMENTS + self._config.segments)
        field_indices = self._draw_field_indices(field_counts[:, None], uniforms)
        gains = _draw_factors(self._config.speed_jitter, uniforms[:, _GAIN])
        return FlowClipPlans(field_indices, sizes, self._draw_boxes(sizes, uniforms)[:, None], gains)

    def _draw_field_indices(self, counts: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        config = self._config
        max_tempos = np.maximum(1, (counts - 1) / max(1, config.flow_length - 1))
        tempos = np.minimum(_draw_factors(config.tempo_jitter, uniforms[:, _TEMPO, None]), max_tempos)
        steps = np.rint(np.arange(config.flow_length) * tempos).astype(np.int64)
        start_counts = np.maximum(1, counts - steps[:, -1:])
        draw_starts = self._draw_segment_starts if config.sampling == "segments" else self._draw_interval_starts
        return np.minimum(draw_starts(start_counts, uniforms)[:, :, None] + steps[:, None], counts[:, None] - 1)

    def _draw_segment_starts(self, start_counts: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        segments, fractions = np.arange(self._config.segments), uniforms[:, _SEGMENTS:]
        bounds = np.arange(len(segments) + 1) * start_counts // len(segments)
        distinct_starts = bounds[:, :-1] + _draw_integers(np.diff(bounds), fractions)
        repeated_starts = ((segments + fractions) * start_counts / len(segments)).astype(np.int64)
        return np.where(start_counts >= len(segments), distinct_starts, repeated_starts)

    def _draw_interval_starts(self, start_counts: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        (min_interval, max_interval), gap_count = self._config.interval, self._config.segments - 1
        intervals = min_interval + _draw_integers(max_interval - min_interval + 1, uniforms[:, _INTERVAL, None])
        intervals = np.minimum(intervals, np.maximum(1, (start_counts - 1) // max(1, gap_count)))
        first_starts = _draw_integers(np.maximum(1, start_counts - gap_count * intervals), uniforms[:, _SEGMENTS, None])
        return np.minimum(first_starts + np.arange(gap_count + 1) * intervals, start_counts - 1)

    def _draw_boxes(self, sizes: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        boxes, size_keys = np.empty((len(sizes), 4)), sizes[:, 0] << 32 | sizes[:, 1]
        for key in np.unique(size_keys).tolist():
            choices, has_size = self._get_training_boxes(divmod(key, 1 << 32)), size_keys == key
            boxes[has_size] = choices[_draw_integers(len(choices), uniforms[has_size, _VIEW])]
        is_flipped = (uniforms[:, _FLIP, None] < 0.5) & self._config.flip
        return np.where(is_flipped, boxes[:, [2, 1, 0, 3]], boxes)


def _draw_integers(counts: np.ndarray | int, uniforms: np.ndarray) -> np.ndarray:
    """Return integers in [0, counts)."""
    return (counts * uniforms).astype(np.int64)


def _draw_factors(jitter: float, uniforms: np.ndarray) -> np.ndarray:
    """A factor is as likely as its inverse, so that fast and slow classes stay centered where they were."""
    return (1 + jitter) ** (2 * uniforms - 1)
