"""ActivityNet's JSON, which other temporal localization sets share: segments in seconds, by video id."""

import re
from pathlib import Path
from typing import Any

from fastvar.datasets.layouts.annotations import Annotations, parse_json, read_prefix, read_text
from fastvar.datasets.layouts.columns import NONE
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.formats.csv_table import parse_split_cell
from fastvar.datasets.layouts.kinetics import resolve_youtube_ids
from fastvar.structures.samples import Problem, Sample

_SIGNATURE = re.compile(r'"taxonomy"\s*:\s*\[|"annotations".*"segment"|"database".*"annotations"', re.DOTALL)


def can_read(path: Path) -> bool:
    """Return whether `path` starts like such a file. ActivityNet's own starts with a long `taxonomy`."""
    text = read_prefix(path).lstrip() if path.suffix.lower() == ".json" else ""
    return text.startswith("{") and bool(_SIGNATURE.search(text))


def read_annotations(file: LabelFile) -> Annotations:
    """Read the videos in `database`, or at the top level. A video's file is named `ID` or `v_ID`."""
    content = parse_json(read_text(file.path), str(file.path))
    annotations, youtube_samples = Annotations("ActivityNet list", []), []
    for name, video in content.get("database", content).items():
        origin = f"{file.path}, video {name}"
        split = parse_split_cell(video.get("subset", ""), origin) if file.config.columns.split != NONE else ""
        segments: Any = video.get("annotations") or []
        if isinstance(segments, dict):  # Kinetics has one segment for each video, which may be trimmed to it
            seconds, label = _get_seconds(segments), segments["label"]
            youtube_samples.append(Sample(Path(name), seconds=seconds, class_name=label, split=split, origin=origin))
            continue
        listed_path = f"v_{name}" if file.resolver.find_clip(f"v_{name}") else name
        if not segments:
            annotations.samples.append(file.create_sample(listed_path, origin, split))
        for segment in segments:
            start, end = _get_seconds(segment)
            if not start < end:  # the published files have a few
                annotations.warnings.append(Problem(origin, f"ignored the empty segment {segment['segment']}"))
                continue
            label = "" if segment["label"] is None else str(segment["label"])
            annotations.samples.append(
                file.create_sample(listed_path, origin, split, class_name=label, seconds=(start, end))
            )
    annotations.samples += resolve_youtube_ids(youtube_samples, file.resolver, file.split)
    return annotations


def _get_seconds(segment: dict[str, Any]) -> tuple[float, float]:
    start, end = map(float, segment["segment"])
    return max(start, 0.0), end


FORMAT = LabelFormat(can_read, read_annotations)
