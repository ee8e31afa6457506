"""Detection of a data set's layout."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from fastvar.config.conversion import AUTO
from fastvar.config.data import ColumnsConfig, DataConfig
from fastvar.datasets.layouts import hmdb51, ucf101
from fastvar.datasets.layouts.annotations import (
    EVAL_SPLIT,
    Annotations,
    get_list_family,
    has_list_name,
    infer_list_split,
    is_shard_name,
    parse_split_name,
)
from fastvar.datasets.layouts.class_directories import read_class_directories
from fastvar.datasets.layouts.columns import NONE
from fastvar.datasets.layouts.csv_parser import preview_table
from fastvar.datasets.layouts.directory_tree import LIST_SUFFIXES, DirectoryTree, get_stem, is_video, scan_directory
from fastvar.datasets.layouts.formats import csv_table, json_records
from fastvar.datasets.layouts.formats.base import LabelFormat
from fastvar.datasets.layouts.formats.registry import FORMATS, detect_format, select_format
from fastvar.datasets.layouts.label_files import read_label_files
from fastvar.datasets.layouts.labels import canonicalize_classes
from fastvar.datasets.layouts.path_resolution import ANNOTATION_DIRECTORY, PathResolver, find_dataset_root
from fastvar.structures.samples import DEFAULT_SPLIT_NUMBER, Problem, Sample
from fastvar.utils.errors import UserError

_OFFICIAL_READERS = (ucf101, hmdb51)
_MAX_LIST_DEPTH = 3
_SPLIT_NUMBER = re.compile(r"(?:split|fold)_?0?(\d)(?!\d)", re.IGNORECASE)


def read_layout(
    path: str | Path, split: int = DEFAULT_SPLIT_NUMBER, config: DataConfig | None = None, *, with_siblings: bool = True
) -> Annotations:
    """Read the annotations of a data set, without validating its videos.

    Args:
        path: A data set directory or an annotation file.
        split: The number of an official split.
        config: Supplies `root`, `columns` and `time_unit`.
        with_siblings: Whether a file such as `train.csv` also loads `val.csv` and `test.csv`.
    """
    path = Path(path).expanduser()
    # Caches are keyed by path, so directories are canonicalized. A symbolic link to a list retains its name.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a directory of labelled videos, or a list of them")
    config = config or DataConfig()
    annotations = (
        _read_directory(path, split, config) if path.is_dir() else _read_file(path, split, config, with_siblings)
    )
    if not annotations.samples:
        raise UserError("; ".join([f"{path} lists no videos", *(item.reason for item in annotations.warnings[:1])]))
    return canonicalize_classes(replace(annotations, samples=_resolve_eval_split(annotations.samples)))


def _resolve_eval_split(samples: list[Sample]) -> list[Sample]:
    """`eval` is the test split, as on the Hugging Face hub, unless there is a test split and no val split."""
    splits = {sample.split for sample in samples}
    split = "val" if "test" in splits and "val" not in splits else "test"
    return [replace(sample, split=split) if sample.split == EVAL_SPLIT else sample for sample in samples]


def _read_file(path: Path, split: int, config: DataConfig, with_siblings: bool) -> Annotations:
    if is_video(path):
        raise UserError(f"{path} is one video. Give a directory of class subdirectories, or a list of videos")
    if path.suffix.lower() not in LIST_SUFFIXES:
        raise UserError(f"{path} is not a list that fastvar reads. Unpack an archive; save a spreadsheet as CSV")
    resolver = _create_root_resolver(config) or PathResolver(find_dataset_root(path))
    for reader in _OFFICIAL_READERS:
        if (match := reader.LIST_NAME.fullmatch(path.name)) and _has_official_lists(path.parent, reader):
            return reader.read_official_split(path.parent, split if split != 1 else int(match[1]), resolver)
    if (number := _SPLIT_NUMBER.search(path.name)) and split not in (1, int(number[1])):
        path = path.with_name(f"{path.name[: number.start(1)]}{split}{path.name[number.end(1) :]}")
        if not path.exists():
            raise UserError(f"--split {split}: {path} does not exist")
    formats = {path: select_format(path, config.columns)}
    if with_siblings and infer_list_split(path) == "train" and not formats[path].is_partial:
        family = get_list_family(path)
        siblings = (file for file in sorted(path.parent.iterdir()) if file != path and get_list_family(file) == family)
        formats |= {file: select_format(file, config.columns) for file in siblings}
    return replace(read_label_files(formats, resolver, config), has_numbered_splits=bool(number) and split != 1)


def _create_root_resolver(config: DataConfig) -> PathResolver | None:
    if config.root and not Path(config.root).is_dir():
        raise UserError(f"data.root is {config.root}, which is not a directory")
    return PathResolver(Path(config.root), is_explicit=True) if config.root else None


def _read_directory(directory: Path, split: int, config: DataConfig) -> Annotations:
    tree = scan_directory(directory)
    list_paths = _find_list_candidates(tree)
    resolver = _create_root_resolver(config) or (
        PathResolver(directory, tree)
        if tree.has_clips or not list_paths
        else PathResolver(find_dataset_root(list_paths[0]))
    )
    annotations = _read_official_lists(list_paths, tree, split, resolver)
    list_paths = _filter_lists_by_location(list_paths, tree)
    if annotations is None and (formats := _find_label_files(list_paths, tree, split, config)):
        annotations = read_label_files(formats, resolver, config)
        path, label_format = next(iter(formats.items()))
        annotations.has_numbered_splits = bool(_SPLIT_NUMBER.search(path.name)) and not label_format.is_partial
        _warn_about_unlisted_videos(annotations, resolver.tree)
    if annotations is None:
        annotations = read_class_directories(tree)
        if config.columns.label != NONE and (table_path := _find_unread_table(list_paths, annotations, config)):
            # Its reader names the columns and the setting that is missing.
            return read_label_files({table_path: select_format(table_path, config.columns)}, resolver, config)
        if (
            config.root
            or config.time_unit != AUTO
            or config.columns not in (ColumnsConfig(), ColumnsConfig(label=NONE))
        ):
            raise UserError(
                f"found no label file in {directory} that data.root, data.columns and data.time_unit apply to. "
                "Give the file in place of its directory"
            )
        if not tree.has_clips:
            hint = (
                f"Unpack {tree.get_path(tree.archives[0])} first" if tree.archives else "Expected CLASS/VIDEO.mp4 in it"
            )
            raise UserError(f"found no videos in {directory}. {hint}")
    annotations.warnings += tree.unreadable
    return annotations


def _find_label_files(
    list_paths: list[Path], tree: DirectoryTree, split: int, config: DataConfig
) -> dict[Path, LabelFormat]:
    """Return the lists among `list_paths`, or else the files in `tree` of a format that has one for each recording."""
    detected = {path: entry for path in list_paths if (entry := detect_format(path, config.columns))}
    if config.columns.label == NONE:
        detected = {path: entry for path, entry in detected.items() if not entry.is_tool_export}
    if not all(entry.is_partial for entry in detected.values()):
        lists = [path for path, entry in detected.items() if not entry.is_partial or csv_table.can_read(path)]
        return {path: detected[path] for path in _select_lists(lists, split)}
    all_paths = [path for parts in tree.lists if (path := tree.get_path(parts)).is_file()]
    for entry in FORMATS:
        is_enabled = entry.is_partial and not (entry.is_tool_export and config.columns.label == NONE)
        if is_enabled and (paths := list(filter(entry.can_read, all_paths))):
            return dict.fromkeys(paths, entry)
    return {}


def _find_unread_table(list_paths: list[Path], by_directory: Annotations, config: DataConfig) -> Path | None:
    """Return a table of videos among `list_paths` that would be wrong to ignore in favor of `by_directory`."""
    classes = {sample.class_name for sample in by_directory.samples} - {""}
    has_classes = len(classes) > 1 and not all(map(is_shard_name, classes))
    for path in list_paths:
        table = json_records.preview_records(path) if has_list_name(path) else None
        table = table if table and table.header else preview_table(path, config.columns)
        lists_videos = len(table.header) > 1 and csv_table.get_video_cells(table)
        if lists_videos and (not has_classes or csv_table.may_hold_labels(table)):
            return path
    return None


def _find_list_candidates(tree: DirectoryTree) -> list[Path]:
    """Return the text files near the root, except sidecar files that share a video's name."""
    candidates = [parts for parts in tree.lists if len(parts) <= _MAX_LIST_DEPTH]
    stems = {(*parts[:-1], get_stem(parts[-1])) for parts in tree.videos} if candidates else set()
    paths = (tree.get_path(p) for p in candidates if (*p[:-1], get_stem(p[-1].rpartition(".")[0])) not in stems)
    return [path for path in paths if path.is_file()]


def _filter_lists_by_location(list_paths: list[Path], tree: DirectoryTree) -> list[Path]:
    """Return the lists above all videos or in annotation directories, which excludes a run's score files."""
    top_level_names = {parts[0] for parts in tree.videos + tree.frame_directories}

    def may_contain_lists(directory: str) -> bool:
        return bool(
            top_level_names <= {directory} or parse_split_name(directory) or ANNOTATION_DIRECTORY.search(directory)
        )

    return [path for path in list_paths if all(map(may_contain_lists, path.relative_to(tree.root).parts[:-1]))]


def _has_official_lists(directory: Path, reader: ModuleType) -> bool:
    """Distinguish official lists from others with the same names by their sibling files."""
    if reader is ucf101:
        return any(file.name.lower() == "classind.txt" for file in directory.iterdir())
    return not any(directory.glob("*train_split*"))


def _read_official_lists(
    list_paths: list[Path], tree: DirectoryTree, split: int, resolver: PathResolver
) -> Annotations | None:
    for reader in _OFFICIAL_READERS:
        for directory in sorted({path.parent for path in list_paths if reader.LIST_NAME.fullmatch(path.name)}):
            if _has_official_lists(directory, reader):
                return reader.read_official_split(directory, split, resolver)
    # Videos and lists are separate downloads, which are usually extracted to sibling directories.
    for reader in _OFFICIAL_READERS:
        if tree.videos and reader.VIDEO_NAME.fullmatch(get_stem(tree.videos[0][-1])):
            for directory in (
                match for pattern in reader.LIST_DIRECTORY_PATTERNS for match in tree.root.parent.glob(pattern)
            ):
                annotations = reader.read_official_split(directory, split, resolver)
                if sum(not sample.error_message for sample in annotations.samples) > 0.9 * len(annotations.samples):
                    return annotations
    return None


def _select_lists(paths: list[Path], split: int) -> list[Path]:
    """Return the single list, or the single family of train, val and test lists, among `paths`."""
    families = defaultdict(list)
    for path in paths:
        families[get_list_family(path)].append(path)
    names = list(families)
    numbered = [name for name in names if _SPLIT_NUMBER.search(name)]
    if numbered and not (names := [name for name in numbered if int(_SPLIT_NUMBER.findall(name)[0]) == split]):
        raise UserError(f"--split {split}: no list has that number; there is {families[numbered[0]][0]}")
    names = [name for name in names if "train" in map(infer_list_split, families[name])] or names
    for modality in ("flow", "rawframes"):
        names = [name for name in names if modality not in name] or names
    selected = [path for name in names for path in families[name]]
    splits = [infer_list_split(path) for path in selected]
    if len(selected) > 1 and ("" in splits or len(set(splits)) < len(splits)):
        raise UserError(f"several lists could describe the data: {', '.join(map(str, selected[:4]))}. Give one of them")
    return selected


def _warn_about_unlisted_videos(annotations: Annotations, tree: DirectoryTree) -> None:
    """Add a warning if `annotations` omit most of the videos in `tree`."""
    listed = {sample.path for sample in annotations.samples if not sample.error_message}
    if 2 * len(listed) < len(tree.videos):
        reason = f"only {len(listed)} of its {len(tree.videos)} videos are in the {annotations.layout}"
        annotations.warnings.append(Problem(str(tree.root), reason))
