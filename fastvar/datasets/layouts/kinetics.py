"""Path resolution for Kinetics tables, which list YouTube ids and times instead of files."""

import math
from dataclasses import replace

from fastvar.datasets.layouts.path_resolution import PathResolver
from fastvar.structures.samples import Sample
from fastvar.utils.errors import VideoError
from fastvar.video.index_cache import index_videos

_REPLACEMENT_DIRECTORY = "replacement"  # of the CVD Foundation's download, with sound copies of corrupt clips
_TRIM_TOLERANCE_SECONDS = 2.0  # a clip trimmed at key frames may be this much longer than its interval


def resolve_youtube_ids(samples: list[Sample], resolver: PathResolver, list_split: str) -> list[Sample]:
    """Return `samples` with the YouTube id in `path` replaced by its file. Only untrimmed videos keep `seconds`.

    `list_split` is the split of the samples that name none.
    """
    resolved = []
    for sample in samples:
        youtube_id, (start, end) = str(sample.path), sample.seconds or (0, math.inf)
        name = f"{youtube_id}_{start:06.0f}_{end:06.0f}"
        split = sample.split or list_split
        trimmed = resolver.find_clip(name, split, _REPLACEMENT_DIRECTORY)
        path, error_message = (
            trimmed or resolver.find_clip(youtube_id, split) or (resolver.root / f"{name}.mp4", "not found")
        )
        seconds = None if trimmed else sample.seconds
        resolved.append(replace(sample, path=path, group=youtube_id, seconds=seconds, error_message=error_message))
    indexes = index_videos(sample.path for sample in resolved if sample.seconds and not sample.error_message)

    def is_trimmed(sample: Sample) -> bool:
        index = indexes.get(sample.path)
        if not sample.seconds or index is None or isinstance(index, VideoError):
            return False
        return index.duration_seconds <= sample.seconds[1] - sample.seconds[0] + _TRIM_TOLERANCE_SECONDS

    return [replace(sample, seconds=None) if is_trimmed(sample) else sample for sample in resolved]
