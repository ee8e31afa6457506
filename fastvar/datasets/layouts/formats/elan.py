"""ELAN's annotation files (`.eaf`), one for each recording."""

from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from fastvar.config.conversion import AUTO
from fastvar.datasets.layouts.annotations import Annotations, read_xml
from fastvar.datasets.layouts.columns import DEFAULT_COLUMNS, NONE, Table
from fastvar.datasets.layouts.directory_tree import is_video
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.datasets.layouts.formats.csv_table import has_columns
from fastvar.structures.samples import Problem
from fastvar.utils.errors import UserError


def read_annotations(file: LabelFile) -> Annotations:
    """Read the annotations of the selected tiers, on the first linked video. A tier's participant is its group."""
    root, annotations = read_xml(file.path), Annotations("ELAN annotations", [])
    video, origin_seconds = find_video(root, file)
    times = {slot.get("TIME_SLOT_ID"): slot.get("TIME_VALUE") for slot in root.iter("TIME_SLOT")}
    by_id = {element.get("ANNOTATION_ID"): element for element in root.iterfind("TIER/ANNOTATION/*")}
    tiers = {tier.attrib["TIER_ID"]: tier for tier in root.iter("TIER") if tier.find("ANNOTATION") is not None}
    for name in select_tiers(list(tiers), file):
        group = "" if file.config.columns.group == NONE else tiers[name].get("PARTICIPANT", "").casefold()
        for element in tiers[name].iterfind("ANNOTATION/*"):
            origin, aligned = f"{file.path}, annotation {element.get('ANNOTATION_ID')}", element
            for _ in by_id:  # a dependent annotation has the times of the one that it refers to
                if aligned.tag != "REF_ANNOTATION":
                    break
                aligned = by_id[aligned.get("ANNOTATION_REF")]
            start, end = (times[aligned.attrib[key]] for key in ("TIME_SLOT_REF1", "TIME_SLOT_REF2"))
            if start is None or end is None or int(end) <= int(start):
                annotations.warnings.append(Problem(origin, "ignored: it is not aligned with an interval"))
                continue
            seconds = (int(start) / 1000 + origin_seconds, int(end) / 1000 + origin_seconds)
            label = (element.findtext("ANNOTATION_VALUE") or "").strip()
            annotations.samples.append(
                file.create_sample(video, origin, class_name=label, group=group, seconds=seconds)
            )
    return annotations


def find_video(root: Element, file: LabelFile) -> tuple[str, float]:
    """Return the path of the video of `file`, whose XML is `root`, and its time in seconds at the annotations' 0."""
    for media in root.iter("MEDIA_DESCRIPTOR"):
        urls = [url.removeprefix("file://") for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL") if (url := media.get(key))]
        if urls and is_video(urls[0]):
            paths = [path.removeprefix("file:") for url in urls for path in (unquote(url), url)]
            existing = (path for path in paths if not file.create_sample(path, "").error_message)
            return next(existing, paths[0]), int(media.get("TIME_ORIGIN", 0)) / 1000
    return file.path.stem, 0.0


def select_tiers(names: list[str], file: LabelFile) -> list[str]:
    """Return the `names` that match `data.columns.label`, or else the only tier, or one named for labels."""
    pattern = file.config.columns.label
    if pattern != AUTO:
        selected = [name for name in names if name == pattern or fnmatchcase(name.casefold(), pattern.casefold())]
    elif len(selected := names) > 1:
        selected = [name for name in names if has_columns(Table(file.path, [name]), DEFAULT_COLUMNS, "label")]
    if names and (not selected or (pattern == AUTO and len(selected) > 1)):
        raise UserError(
            f"{file.path}: set data.columns.label to the tier with the classes, or to a pattern such as 'hand*' for "
            f"several. Its tiers are {', '.join(map(repr, names))}"
        )
    return selected


def can_read(path: Path) -> bool:
    """Return whether `path` has the suffix of an annotation file."""
    return path.suffix.lower() == ".eaf"


FORMAT = LabelFormat(can_read, read_annotations, is_partial=True, is_tool_export=True)
