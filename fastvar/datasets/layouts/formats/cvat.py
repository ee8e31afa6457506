"""CVAT's XML exports ("CVAT for video" and "CVAT for images") of a job, a task or a project."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from fastvar.config.conversion import AUTO
from fastvar.datasets.layouts.annotations import Annotations, parse_split_name, read_prefix, read_xml
from fastvar.datasets.layouts.columns import NONE
from fastvar.datasets.layouts.formats.base import LabelFile, LabelFormat
from fastvar.structures.samples import Problem
from fastvar.utils.errors import UserError

_Span = tuple[str, int, int]  # a label, and its [first, stop) frames


@dataclass
class _Task:
    video: str
    split: str
    first_frame: int
    step: int
    offset: int  # a project numbers the frames of a subset's tasks consecutively


def can_read(path: Path) -> bool:
    """Return whether `path` starts like an export."""
    return path.suffix.lower() == ".xml" and bool(re.search(r"<annotations>.*<meta>", read_prefix(path), re.S))


def read_annotations(file: LabelFile) -> Annotations:
    """Read each visible stretch of a track, and each run of frames with one tag, as a clip."""
    root, attribute = read_xml(file.path), file.config.columns.label
    tasks, annotations = _read_tasks(root, file), Annotations("CVAT export", [])
    has_tags = root.find("image/tag") is not None
    spans: dict[str, list[_Span]] = defaultdict(list)
    for element in root.findall("track") + root.findall("image"):
        task_id = element.get("task_id", next(iter(tasks)))
        if element.tag == "track":
            spans[task_id] += _iterate_track(element, tasks[task_id].step, attribute)
        else:
            frame, children = int(element.attrib["id"]), element.findall("tag" if has_tags else "*")
            labels = {_get_label(child, child, attribute) for child in children}
            spans[task_id] += [(label, frame, frame + tasks[task_id].step) for label in labels]
    if not any(label for task_spans in spans.values() for label, _, _ in task_spans) and attribute != AUTO:
        names = sorted({element.attrib["name"] for element in root.iterfind(".//attribute[@name]")})
        raise UserError(f"{file.path}: data.columns.label is {attribute!r}, but its attributes are {names}")
    for task_id, task in tasks.items():
        origin = f"{file.path}, task {task_id}"
        merged = _merge_single_frames([span for span in spans[task_id] if span[0]], task.step)
        for label, first, stop in merged:
            frames: tuple[int, int] | None = (first - task.offset, stop - task.offset)
            if stop - first == task.step:
                if not (has_tags and len(merged) == 1 and first - task.offset == task.first_frame):
                    reason = f"ignored {label!r}, which is only on frame {first - task.offset}"
                    annotations.warnings.append(Problem(origin, reason))
                    continue
                frames = None  # a video's only tag, on its first frame, classifies all of it
            annotations.samples.append(
                file.create_sample(task.video, origin, task.split, class_name=label, frames=frames)
            )
    return annotations


def _read_tasks(root: Element, file: LabelFile) -> dict[str, _Task]:
    """Return the tasks by id. One that names no video is matched by the name of the file or of its directory."""
    tasks, offsets = {}, defaultdict[str, int](int)
    for task in root.findall("meta/project/tasks/task") or root.findall("meta/task") or root.findall("meta/job"):
        subset, first_frame = task.findtext("subset") or "", int(task.findtext("start_frame") or 0)
        step = int((task.findtext("frame_filter") or "step=1").partition("=")[2])
        source = task.findtext("source") or root.findtext("meta/source")
        names = filter(None, (task.findtext("name"), file.path.stem, file.directory.name))
        video = source or next((name for name in names if file.resolver.find_clip(name)), file.path.stem)
        split = "" if file.config.columns.split == NONE else parse_split_name(subset)
        tasks[task.findtext("id") or ""] = _Task(video, split, first_frame, step, offsets[subset])
        offsets[subset] += first_frame + step * int(task.findtext("size") or 0)
    if not tasks:
        raise UserError(f"{file.path} describes no task. Export it again as 'CVAT for video 1.1'")
    return tasks


def _get_label(owner: Element, shape: Element, attribute: str) -> str:
    """Return the label of the track or tag `owner`, or the value of the `attribute` of its `shape`."""
    if attribute == AUTO:
        return owner.attrib["label"]
    values = (child.text or "" for child in shape.findall("attribute") if child.get("name") == attribute)
    return next(values, "").replace("__undefined__", "")


def _iterate_track(track: Element, step: int, attribute: str) -> Iterator[_Span]:
    label, first, frame = "", 0, 0
    for shape in sorted(track.findall("*[@frame]"), key=lambda shape: int(shape.attrib["frame"])):
        frame = int(shape.attrib["frame"])
        if (next_label := "" if shape.get("outside") == "1" else _get_label(track, shape, attribute)) != label:
            yield label, first, frame
            label, first = next_label, frame
    yield label, first, frame + step


def _merge_single_frames(spans: list[_Span], step: int) -> list[_Span]:
    """Return the distinct `spans` in order of time, with consecutive single frames of one label joined."""
    runs: list[_Span] = []
    for label, first, stop in sorted({span for span in spans if span[2] - span[1] == step}):
        is_continuation = runs and runs[-1][0] == label and runs[-1][2] == first
        runs.append((label, runs.pop()[1] if is_continuation else first, stop))
    return sorted({*runs, *(span for span in spans if span[2] - span[1] > step)}, key=lambda span: (*span[1:], span[0]))


FORMAT = LabelFormat(can_read, read_annotations, is_partial=True, is_tool_export=True)
