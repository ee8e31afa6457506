"""The data set summary of `fastvar scan`."""

import json
from collections import Counter
from collections.abc import Iterable
from statistics import median

from fastvar.datasets.validation import DatasetScan, load_metadata
from fastvar.structures.samples import SPLITS, Sample
from fastvar.utils.console import escape_text
from fastvar.video.frame_index import VideoMetadata

_MAX_LISTED_VALUES = 6


def format_scan_json(scan: DatasetScan) -> str:
    """Return `scan` as one JSON object that lists every video and problem."""
    problems = [
        {"path": problem.path, "reason": problem.reason, "skipped": skipped}
        for problems, skipped in ((scan.skipped, True), (scan.warnings, False))
        for problem in problems
    ]
    videos = [
        _create_record(sample, annotated_split, scan.video_indexes[sample.path])
        for sample, annotated_split in zip(scan.samples, scan.annotated_splits, strict=True)
    ]
    return json.dumps({"layout": scan.description, "classes": scan.classes, "videos": videos, "problems": problems})


def _create_record(sample: Sample, annotated_split: str, index: VideoMetadata) -> dict[str, object]:
    assert sample.metadata
    record: dict[str, object] = {
        "path": str(sample.path),
        "label": sample.class_name or None,
        "split": annotated_split or sample.split or None,
        "role": sample.split or None,
        "group": sample.group,
        "frames": sample.metadata.frame_count,
        "seconds": round(sample.metadata.duration_seconds, 3),
        "width": index.width,
        "height": index.height,
        "codec": index.codec,
        "decoder": index.decoder,
    }
    if sample.seconds:
        record["start"], record["end"] = sample.seconds
    return record


def format_scan_text(scan: DatasetScan) -> str:
    """Return the statistics, class table and problems of `scan` as lines of text."""
    lines = [f"Layout    {scan.description}"]
    if samples := scan.samples:
        indexes, metadata = [scan.video_indexes[sample.path] for sample in samples], load_metadata(samples)
        size_mb = sum(scan.video_indexes[path].size_bytes for path in {sample.path for sample in samples}) / 1e6
        group_count = len({sample.group for sample in samples})
        lines += [
            f"Videos    {len(samples):,} in {len(scan.classes)} classes and {group_count:,} groups, {size_mb:,.1f} MB",
            f"Frames    {_format_range([clip.frame_count for clip in metadata], '.0f')}",
            f"Seconds   {_format_range([clip.duration_seconds for clip in metadata], '.1f')}",
            f"Sizes     {_format_counts(f'{index.width}×{index.height}' for index in indexes)}",
            f"Codecs    {_format_counts(index.codec for index in indexes)}",
            f"Decoders  {_format_counts(index.decoder for index in indexes)}; without a GPU, always pyav",
            "",
            *_format_class_table(scan),
        ]
    for title, problems in (("Skipped", scan.skipped), ("Warnings", scan.warnings)):
        if problems:
            lines += [
                "",
                f"{title} ({len(problems)})",
                *(f"  {problem.path}: {problem.reason}" for problem in problems),
            ]
    if not (scan.skipped or scan.warnings):
        lines += ["", "No problems."]
    return "\n".join(map(escape_text, lines))


def _format_class_table(scan: DatasetScan) -> list[str]:
    counts = Counter((sample.class_name, sample.split) for sample in scan.samples)
    splits = [*SPLITS] + ([""] if any(not split for _, split in counts) else [])
    labels = scan.classes + ([""] if any(not label for label, _ in counts) else [])
    rows = [["Class", *(split or "unused" for split in splits)]]
    rows += [[label or "(unlabelled)", *(f"{counts[label, split]:,}" for split in splits)] for label in labels]
    rows += [["All", *(f"{sum(counts[label, split] for label in labels):,}" for split in splits)]]
    width = max(len(row[0]) for row in rows)
    return [row[0].ljust(width) + "".join(cell.rjust(9) for cell in row[1:]) for row in rows]


def _format_range(values: list[float], format_spec: str) -> str:
    return f"{min(values):{format_spec}} to {max(values):{format_spec}}, median {median(values):{format_spec}}"


def _format_counts(values: Iterable[str]) -> str:
    counts = Counter(values)
    suffix = f", and {len(counts) - _MAX_LISTED_VALUES} others" if len(counts) > _MAX_LISTED_VALUES else ""
    return ", ".join(f"{value} ({count:,})" for value, count in counts.most_common(_MAX_LISTED_VALUES)) + suffix
