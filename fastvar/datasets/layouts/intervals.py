"""The time intervals of a table's rows."""

import math
import re
import unicodedata
from dataclasses import dataclass
from itertools import pairwise

from fastvar.config.conversion import AUTO
from fastvar.config.data import DataConfig
from fastvar.datasets.layouts.columns import NONE, Table, get_cell, parse_time_header, split_header
from fastvar.structures.samples import DEFAULT_FPS, Sample
from fastvar.utils.errors import UserError
from fastvar.video.frame_index import VideoMetadata
from fastvar.video.index_cache import index_videos

Interval = tuple[tuple[float, float] | None, tuple[int, int] | None]  # a sample's `seconds` and `frames`

OPEN_STOP_FRAME = 2**62  # the stop of a clip that lasts until its video ends
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+) ?(s|secs?|seconds)?")
_PAIR = re.compile(r"[\[(]?(\d[\d:.]*)(?: ?[-\u2013,;] ?| to | )(\d[\d:.]*)[\])]?")
_BOUND_WORDS = {"start", "starting", "begin", "beginning", "onset", "end", "ending", "stop", "finish"}
_PAIR_WORDS = {"time", "times", "timestamp", "timestamps", "segment", "interval", "range", "span", "frames", "seconds"}
_METADATA_WORDS = {
    "width",
    "height",
    "fps",
    "id",
    "index",
    "count",
    "duration",
    "length",
    "size",
    "w",
    "h",
    "year",
    "fold",
}
_UNIT_WORDS = {"ms": {"ms", "msec", "millis", "milliseconds"}, "frames": {"frame", "frames"}}
_COARSE_UNIT_WORDS = {"min", "mins", "minute", "minutes", "hour", "hours"}
_RANGE_HINT = (
    "Set data.columns.start and data.columns.end (or data.columns.duration), with data.time_unit unless they are in "
    "seconds; or data.columns.start=none to use whole videos"
)


@dataclass(frozen=True)
class IntervalColumns:
    """The indices of a start and an end column, which are equal if one cell holds both."""

    start: int
    end: int
    unit: str  # "seconds", "ms", "frames", or "" for seconds that neither a header nor the user states
    is_duration: bool = False  # `end` holds the length


def find_interval_columns(table: Table, config: DataConfig) -> list[IntervalColumns]:
    """Return the pairs of time columns in `table`, one for each unit. Raise UserError for half of a pair."""
    columns, stated_unit = config.columns, "" if config.time_unit == AUTO else config.time_unit
    if columns.start == NONE:
        return []
    detected: dict[str, dict[str, int]] = {"start": {}, "end": {}}
    for index, header in enumerate(table.header):
        if parsed := parse_time_header(header):
            detected[parsed[0]].setdefault(parsed[1], index)
    start, end, duration = (table.find_column(name, columns) for name in ("start", "end", "duration"))
    if (start, end, duration) == (None, None, None):
        units = [u for u in (stated_unit, "seconds", "", "ms", "frames") if all(u in d for d in detected.values())]
        if units:
            units = units[:1] if stated_unit else list(dict.fromkeys(units))
            return [IntervalColumns(detected["start"][u], detected["end"][u], stated_unit or u) for u in units]
    start = next(iter(detected["start"].values()), None) if start is None else start
    end = next((index for index in (duration, end, *detected["end"].values()) if index is not None), None)
    if start is None or end is None:
        if any(index is not None and table.get_values(index) for index in (start, end)):
            _validate_time_headers(table, [index for index in range(len(table.header)) if index not in (start, end)])
            raise table.create_error(f"a clip interval needs both a start and an end column. {_RANGE_HINT}")
        return []
    unit = stated_unit or _infer_unit(table, start, end)
    return [IntervalColumns(start, end, unit, duration is not None)]


def _infer_unit(table: Table, start: int, end: int) -> str:
    units = set()
    for header in (table.header[start], table.header[end]):
        words, parsed = split_header(header), parse_time_header(header)
        if words & _COARSE_UNIT_WORDS:
            raise table.create_error(f"{header!r} has no known unit. Convert it, or set data.time_unit")
        units.add(parsed[1] if parsed else next((unit for unit, names in _UNIT_WORDS.items() if words & names), ""))
    if units == {"", "seconds"}:
        return "seconds"
    if len(units) > 1:
        raise table.create_error("the start and the end have different units. Convert one, or set data.time_unit")
    return units.pop()


def parse_interval(cells: list[str], pairs: list[IntervalColumns], origin: str, has_decimal_comma: bool) -> Interval:
    """Return the interval in the first of `pairs` that the row `cells`, at `origin`, fills in."""
    for pair in pairs:
        start_cell, end_cell = get_cell(cells, pair.start), get_cell(cells, pair.end)
        if not (start_cell or end_cell):
            continue
        if pair.start == pair.end:
            if not (match := _PAIR.fullmatch(start_cell)):
                raise UserError(f"{origin}: {start_cell!r} is not an interval such as 5-7.5 or [5, 7.5]")
            start_cell, end_cell = match.groups()
        if not start_cell:
            raise UserError(f"{origin}: the clip has an end but no start. Write 0 for the beginning")
        start = parse_time(start_cell, origin, has_decimal_comma, pair.unit)
        end = parse_time(end_cell, origin, has_decimal_comma, pair.unit) if end_cell else math.inf
        if (end := end + start if pair.is_duration else end) <= start:
            raise UserError(f"{origin}: the clip ends ({end_cell}) no later than it starts ({start_cell})")
        if pair.unit == "frames":
            return None, (int(start), int(min(end, OPEN_STOP_FRAME)))
        return (start / 1000, end / 1000) if pair.unit == "ms" else (start, end), None
    return None, None


def parse_time(cell: str, origin: str, has_decimal_comma: bool, unit: str = "") -> float:
    """Return the number in `cell`, at `origin`. Unless `unit` is "ms" or "frames", it may be `m:ss` or `h:mm:ss`."""
    text = unicodedata.normalize("NFKC", cell).lower().removesuffix(unit if unit in _UNIT_WORDS else "").strip()
    if re.fullmatch(r"[1-9]\d{0,2}([,. ])\d{3}(\1\d{3})*", text) and (unit == "frames" or " " in text):
        text = re.sub(r"\D", "", text)
    elif re.fullmatch(rf"[1-9]\d{{0,2}}{'[,.]' if unit == 'ms' else ','}\d{{3}}", text) and (
        "." in text if has_decimal_comma else "," in text
    ):
        integer, decimal = re.sub(r"\D", "", text), text.replace(",", ".")
        raise UserError(f"{origin}: {cell!r} could be {integer} or {decimal}; write one")
    text = re.sub(r"[,. ](?=\d{3}[,.]\d+$)", "", text)  # 1,250.5 and 1.250,5
    if not (match := _TIME.fullmatch(text.replace(",", "."))):
        raise UserError(f"{origin}: {cell!r} is not a time. Write seconds (83.5), m:ss (1:23.5) or h:mm:ss")
    hours, minutes, seconds = (float(part or 0) for part in match.groups()[:3])
    if unit in _UNIT_WORDS and (match[2] or match[4] or (unit == "frames" and seconds % 1)):
        raise UserError(f"{origin}: {cell!r} is not a number of {unit}. Correct it, or set data.time_unit=seconds")
    return 3600 * hours + 60 * minutes + seconds


def validate_seconds(table: Table, samples: list[Sample], fps: float) -> None:
    """Raise UserError if `samples`, whose unit `table` does not state, lie too far outside their videos for seconds.

    `fps` is the rate of frame directories.
    """
    timed = [sample for sample in samples if sample.seconds and sample.seconds[1] < math.inf]
    clips = [
        (s, s.seconds[1], video)
        for s, video in zip(timed, _index_samples(timed, fps), strict=True)
        if video and s.seconds
    ]
    overruns = [(sample, end, video) for sample, end, video in clips if end > 2 * video.duration_seconds + 1]
    if 4 * len(overruns) > len(clips):
        sample, end, video = overruns[0]
        unit = "frames" if all(end <= 1.1 * video.frame_count + 1 for _, end, video in clips) else "ms"
        raise table.create_error(
            f"read as seconds, {len(overruns)} of {len(clips)} clips end long after their videos: {sample.origin} "
            f"ends at {end:g}, and its video lasts {video.duration_seconds:g} s ({video.frame_count} frames). "
            f"Set data.time_unit={unit} if that is the unit, or else data.time_unit=seconds"
        )


def validate_unused_columns(table: Table, unused: list[int], samples: list[Sample]) -> None:
    """Raise UserError if the columns `unused` seem to hold intervals of `samples`, which has one item for each row."""
    _validate_time_headers(table, unused)
    for first, second in pairwise(unused):
        if second == first + 1 and _has_interval_values(table, first, second, samples):
            raise _create_range_error(table, [first, second])


def _validate_time_headers(table: Table, unused: list[int]) -> None:
    if indices := [index for index in unused if has_time_header(table, index)]:
        raise _create_range_error(table, indices)


def _create_range_error(table: Table, indices: list[int]) -> UserError:
    names = " and ".join(repr(table.header[index] or index + 1) for index in indices[:2])
    return table.create_error(f"{names} may hold a time range, but with no known unit or meaning. {_RANGE_HINT}")


def has_time_header(table: Table, index: int) -> bool:
    """Return whether the header of the column `index` suggests a bound or an interval, and its cells agree."""
    header, values = table.header[index], table.get_values(index)
    words = split_header(header)
    if not values or "date" in words or not any(map(str.isdigit, values[0])):
        return False
    is_bound = (
        words & _BOUND_WORDS
        or (words & {"first", "last"} and "frame" in words)
        or parse_time_header(header)
        or header.lower().startswith("start")
    )
    return bool(is_bound or (words & _PAIR_WORDS and all(map(_PAIR.search, values))))


def _has_interval_values(table: Table, first: int, second: int, samples: list[Sample]) -> bool:
    """Return whether every row has two increasing times in the columns `first` and `second` that fit in its video."""
    if (split_header(table.header[first]) | split_header(table.header[second])) & _METADATA_WORDS:
        return False
    pairs = [IntervalColumns(first, second, "")]
    try:
        intervals = [parse_interval(cells, pairs, "", table.has_decimal_comma)[0] for _, cells in table.rows]
    except UserError:
        return False
    clips = [
        (*interval, video)
        for interval, video in zip(intervals, _index_samples(samples) if any(intervals) else [], strict=False)
        if interval and video and interval[1] < math.inf
    ]
    if all(
        abs(end - video.frame_count) <= 1 or abs(end / video.duration_seconds - 1) < 0.02 for _, end, video in clips
    ):
        return False  # the videos' lengths
    return all(end <= max(video.duration_seconds, video.frame_count) + 1 for _, end, video in clips) or all(
        start + 200 <= end <= 1000 * video.duration_seconds + 1000 for start, end, video in clips
    )


def _index_samples(samples: list[Sample], fps: float = DEFAULT_FPS) -> list[VideoMetadata | None]:
    results = index_videos((sample.path for sample in samples if not sample.error_message), fps)
    return [result if isinstance(result := results.get(s.path), VideoMetadata) else None for s in samples]
