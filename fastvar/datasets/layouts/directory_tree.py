"""Discovery of the videos, frame directories and annotation files under a directory."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from fastvar.structures.samples import Problem
from fastvar.video.frame_directory import IMAGE_NAME_PATTERN

_VIDEO_FORMATS = """
    264 265 3g2 3gp 3gpp asf avi dav divx dv f4v flv gif h264 h265 hevc ivf m1v m2t m2ts m2v m4v mjpeg mjpg mkv mod mov
    mp4 mpeg mpg mts mxf nut ogm ogv qt rm rmvb tod ts vob webm wmv y4m
"""
VIDEO_SUFFIXES = frozenset(f".{name}" for name in _VIDEO_FORMATS.split())
LIST_SUFFIXES = frozenset({".csv", ".eaf", ".json", ".jsonl", ".list", ".lst", ".tsv", ".txt", ".xml"})
_ARCHIVE_SUFFIXES = frozenset({".7z", ".gz", ".rar", ".tar", ".tgz", ".zip"})
_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})

PathParts = tuple[str, ...]  # a path relative to the root; much faster than Path for 100,000 files


@dataclass
class DirectoryTree:
    """The relevant files under `root`, by type, in sorted depth-first order."""

    root: Path
    videos: list[PathParts] = field(default_factory=list)
    frame_directories: list[PathParts] = field(default_factory=list)
    single_image_directories: list[PathParts] = field(default_factory=list)
    lists: list[PathParts] = field(default_factory=list)
    archives: list[PathParts] = field(default_factory=list)
    unreadable: list[Problem] = field(default_factory=list)

    @property
    def has_clips(self) -> bool:
        """Whether there is any video or frame directory."""
        return bool(self.videos or self.frame_directories)

    def get_path(self, parts: PathParts) -> Path:
        """Return the path of `parts` under the root."""
        return self.root.joinpath("/".join(parts))


def get_suffix(name: str) -> str:
    """Return the lowercase suffix of the file `name` with its dot, or ""."""
    dot_index = name.rfind(".")
    return name[dot_index:].lower() if dot_index > 0 else ""


def get_stem(name: str) -> str:
    """Return the file `name` without a video suffix. Other suffixes are retained."""
    return name.rpartition(".")[0] if get_suffix(name) in VIDEO_SUFFIXES else name


def is_video(path: str | Path) -> bool:
    """Return whether `path` has a video suffix and is not hidden."""
    name = Path(path).name
    return not name.startswith(".") and get_suffix(name) in VIDEO_SUFFIXES


def scan_directory(root: Path) -> DirectoryTree:
    """Scan `root` recursively, except hidden and system directories. Raise OSError if it is unreadable."""
    tree = DirectoryTree(root)
    _visit_directory(tree, str(root), (), frozenset())
    # One numbered image is a clip beside other frame directories, and elsewhere more likely a figure or a cover.
    parents = {parts[:-1] for parts in tree.frame_directories} - set(tree.frame_directories)
    single_frames = [parts for parts in tree.single_image_directories if parts[:-1] in parents]
    tree.frame_directories = sorted(tree.frame_directories + single_frames)
    return tree


def _visit_directory(
    tree: DirectoryTree, directory: str, parts: PathParts, ancestors: frozenset[tuple[int, int]]
) -> None:
    try:
        status = os.stat(directory)  # noqa: PTH116
        if (inode_key := (status.st_dev, status.st_ino)) in ancestors:
            return  # a symbolic link to an ancestor
        with os.scandir(directory) as scan:
            children = sorted((child.name, child.is_dir()) for child in scan if child.name[0] != ".")
    except OSError as error:
        if not parts:
            raise
        tree.unreadable.append(Problem(directory, f"cannot read this directory: {error.strerror}"))
        return
    initial_clip_count, image_count = len(tree.videos) + len(tree.frame_directories), 0
    for name, is_directory in children:
        if is_directory:
            if name not in _SYSTEM_DIRECTORIES:
                _visit_directory(tree, f"{directory}/{name}", (*parts, name), ancestors | {inode_key})
        elif (suffix := get_suffix(name)) in VIDEO_SUFFIXES:
            tree.videos.append((*parts, name))
        elif suffix in LIST_SUFFIXES:
            tree.lists.append((*parts, name))
        elif suffix in _ARCHIVE_SUFFIXES:
            tree.archives.append((*parts, name))
        elif image_count < 2 and IMAGE_NAME_PATTERN.fullmatch(name):
            image_count += 1
    if parts and image_count and len(tree.videos) + len(tree.frame_directories) == initial_clip_count:
        (tree.frame_directories if image_count > 1 else tree.single_image_directories).append(parts)
