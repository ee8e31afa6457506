"""Reading of a data set's label files, of any format, into one list."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from fastvar.config.conversion import AUTO
from fastvar.config.data import DataConfig
from fastvar.datasets.layouts.annotations import Annotations, infer_list_split, parse_split_name
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.intervals import OPEN_STOP_FRAME
from fastvar.datasets.layouts.labels import clear_placeholder_labels, resolve_numeric_labels
from fastvar.datasets.layouts.path_resolution import PathResolver
from fastvar.structures.samples import Sample, get_clip_key
from fastvar.utils.errors import UserError

_MAX_NAMED_FILES = 4


def read_label_files(formats: dict[Path, LabelFormat], resolver: PathResolver, config: DataConfig) -> Annotations:
    """Read each file in `formats` with its format and the settings `config`, and find its videos with `resolver`."""
    annotations, paths = Annotations("", []), list(formats)
    names = ", ".join(path.name for path in paths[:_MAX_NAMED_FILES])
    names += f" and {len(paths) - _MAX_NAMED_FILES} more" if len(paths) > _MAX_NAMED_FILES else ""
    for path, label_format in formats.items():
        try:
            part = label_format.read_annotations(LabelFile(path, resolver, config))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:  # unexpected JSON or XML
            raise UserError(f"{path} has a missing or malformed field ({error!r}). Export it again") from error
        # A single list is the whole data set, and a recording's name is no split.
        split = infer_list_split(path) if len(paths) > 1 and not label_format.is_partial else ""
        annotations.samples += [replace(s, split=split) if split and not s.split else s for s in part.samples]
        annotations.classes = annotations.classes or part.classes
        annotations.warnings += part.warnings
        annotations.layout = annotations.layout or f"{part.layout} {names}"
    if config.label_fps:
        annotations.samples = [_convert_frames(sample, config.label_fps) for sample in annotations.samples]
    if formats[paths[0]].is_tool_export:
        samples = _remove_repeats(_resolve_by_name(annotations.samples, resolver))
        annotations.samples = _clear_role_groups(samples) if config.columns.group == AUTO else samples
    if all(sample.error_message == "not found" for sample in annotations.samples):
        message = "not found; set data.root to the directory of the videos"
        annotations.samples = [replace(sample, error_message=message) for sample in annotations.samples]
    annotations.samples = _infer_directory_splits(annotations.samples, len(resolver.root.parts))
    return resolve_numeric_labels(clear_placeholder_labels(annotations, paths), paths, resolver.root)


def _convert_frames(sample: Sample, fps: float) -> Sample:
    if not sample.frames:
        return sample
    first, stop = sample.frames
    return replace(sample, seconds=(first / fps, math.inf if stop == OPEN_STOP_FRAME else stop / fps), frames=None)


def _resolve_by_name(samples: list[Sample], resolver: PathResolver) -> list[Sample]:
    """Find the videos that have moved since they were labeled, if no other listed video has the same name."""
    name_counts = Counter(path.name for path in {sample.path for sample in samples})
    resolved = {
        path: resolver.find_clip(path.name)
        for path in {sample.path for sample in samples if sample.error_message}
        if name_counts[path.name] == 1
    }
    return [
        replace(sample, path=match[0], error_message=match[1]) if (match := resolved.get(sample.path)) else sample
        for sample in samples
    ]


def _remove_repeats(samples: list[Sample]) -> list[Sample]:
    """Keep one sample of an event that two exports or tiers share."""
    unique: dict[object, Sample] = {}
    for sample in samples:
        unique.setdefault((get_clip_key(sample), sample.class_name, sample.split, sample.group), sample)
    return list(unique.values())


def _clear_role_groups(samples: list[Sample]) -> list[Sample]:
    """Clear the subjects that are in every recording, such as "mother", since they would join all into one group."""
    recordings = defaultdict(set)
    for sample in samples:
        recordings[sample.group].add(sample.path)
    recording_count = len({sample.path for sample in samples})
    return [replace(s, group="") if len(recordings[s.group]) == recording_count else s for s in samples]


def _infer_directory_splits(samples: list[Sample], depth: int) -> list[Sample]:
    """Take missing splits from the directories at `depth`, such as `train` and `test`, unless those are classes."""
    splits = []
    for sample in samples:
        splits.append(parse_split_name("".join(sample.path.parts[:-1][depth : depth + 1])))
        if sample.split or not (splits[-1] or sample.error_message) or parse_split_name(sample.class_name):
            return samples
    if "train" not in splits:
        return samples
    return [replace(sample, split=split) for sample, split in zip(samples, splits, strict=True)]
