"""Resolution of the paths in an annotation file to local files."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from fastvar.datasets.layouts.annotations import parse_split_name
from fastvar.datasets.layouts.directory_tree import DirectoryTree, PathParts, get_stem, get_suffix, scan_directory

ANNOTATION_DIRECTORY = re.compile(r"anno|list|split|label|meta|csv", re.IGNORECASE)
MEDIA_DIRECTORIES = frozenset({"clips", "data", "frames", "rawframes", "video", "videos"})
_FLOW_DIRECTORY = re.compile(r"(?<![a-z])flow(?![a-z])", re.IGNORECASE)

ResolvedPath = tuple[Path, str]  # the path, and an error message or ""


def find_dataset_root(list_file: Path) -> Path:
    """Return the directory of `list_file`, or its ancestor above directories such as `annotations`."""
    root = list_file.parent
    for _ in range(2):
        if ANNOTATION_DIRECTORY.search(root.name) and not scan_directory(root).has_clips:
            root = root.parent
    return root


class PathResolver:
    """Resolves a listed path literally, or else to the only matching clip under `root`.

    Matching ignores case, a missing or changed suffix, omitted leading directories and another machine's prefix.
    `run/1.mp4` never matches a missing `walk/1.mp4`. `tree` is the scan of `root`, if the caller has one.
    If `is_explicit`, the user gave `root`, and paths are relative to it and not to their list.
    """

    def __init__(self, root: Path, tree: DirectoryTree | None = None, is_explicit: bool = False) -> None:
        self.root = root
        self._is_explicit = is_explicit
        self._tree = tree

    def resolve_path(self, listed_path: str, list_directory: Path, split: str) -> ResolvedPath:
        """Resolve `listed_path` relative to `list_directory`, or else by `find_clip` with `split`."""
        list_directory = self.root if self._is_explicit else list_directory
        listed_path = listed_path.replace("\\", "/").removeprefix("file://")
        if listed_path.startswith("~/"):
            listed_path = f"{Path.home()}{listed_path[1:]}"
        literal_path = listed_path if listed_path.startswith("/") else f"{list_directory}/{listed_path}"
        if os.path.exists(literal_path):  # noqa: PTH110
            return Path(os.path.normpath(literal_path)), ""
        if resolved := self.find_clip(listed_path, split):
            return resolved
        for base in (list_directory.parent, Path.cwd()):
            if "/" in listed_path and os.path.exists(base / listed_path):  # noqa: PTH110
                return Path(os.path.normpath(base / listed_path)), ""
        return Path(literal_path), "not found"

    def find_clip(self, listed_path: str, split: str = "", preferred_directory: str = "") -> ResolvedPath | None:
        """Return the clip that matches `listed_path`, or None.

        Among several, one under `preferred_directory` is selected, and then one under a directory named for `split`.
        """
        parts = tuple(part for part in listed_path.split("/") if part not in ("", ".", ".."))
        if not parts:
            return None
        directory_key, stem_key = _get_lookup_keys(parts)
        matches = self._clips_by_key.get(directory_key) or self._clips_by_key.get(stem_key, [])
        if len(parts) > 1 and matches:
            matches = self._filter_by_directories(matches, parts[:-1], is_absolute=listed_path.startswith("/"))
        if len(matches) > 1:
            matches = [m for m in matches if preferred_directory in m[:-1]] or matches
        if len(matches) > 1 and split:
            matches = [m for m in matches if split in map(parse_split_name, m[:-1])] or matches
        if len(matches) > 1:  # a video beside its extracted frames, or in two formats
            matches = [m for m in matches if get_suffix(m[-1]) == get_suffix(parts[-1])] or matches
        if len(matches) > 1:
            matches = [m for m in matches if m[-1] == parts[-1]] or matches
        if len(matches) > 1:  # frames beside their optical flow
            matches = [m for m in matches if not _FLOW_DIRECTORY.search(m[0])] or matches
        if len(matches) > 1 and len({self.tree.get_path(m).resolve() for m in matches}) == 1:
            matches = [min(matches, key=lambda m: self.tree.get_path(m).is_symlink())]
        if len(matches) > 1:
            candidates = " or ".join("/".join(match) for match in matches[:2])
            return self.root / listed_path, f"could be {candidates}; specify its directory, or data.root"
        return (self.tree.get_path(matches[0]), "") if matches else None

    @property
    def tree(self) -> DirectoryTree:
        """The scan of the root, computed on first use."""
        self._tree = self._tree or scan_directory(self.root)
        return self._tree

    def _filter_by_directories(
        self, matches: list[PathParts], directories: PathParts, is_absolute: bool
    ) -> list[PathParts]:
        expected = tuple(map(_normalize_name, directories))
        if exact_matches := [m for m in matches if _ends_with(tuple(map(_normalize_name, m[:-1])), expected)]:
            return exact_matches
        if not is_absolute and expected[0] in self._directory_names and expected[0] not in MEDIA_DIRECTORIES:
            return []  # the directory belongs to this data set, so the file is missing
        directories_by_match = {
            m: tuple(name for name in map(_normalize_name, m[:-1]) if name not in MEDIA_DIRECTORIES) for m in matches
        }
        expected = tuple(name for name in expected if name not in MEDIA_DIRECTORIES)
        suffix_matches = [m for m in matches if _ends_with(expected, directories_by_match[m])]
        return [
            m
            for m in suffix_matches
            if len(directories_by_match[m]) == max(len(directories_by_match[other]) for other in suffix_matches)
        ]

    @cached_property
    def _clips_by_key(self) -> dict[PathParts, list[PathParts]]:
        clips = defaultdict(list)
        for parts in self.tree.videos + self.tree.frame_directories:
            for key in set(_get_lookup_keys(parts)):
                clips[key].append(parts)
        return clips

    @cached_property
    def _directory_names(self) -> set[str]:
        return {
            _normalize_name(name) for parts in self.tree.videos + self.tree.frame_directories for name in parts[:-1]
        }


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _get_lookup_keys(parts: PathParts) -> tuple[PathParts, PathParts]:
    """Return (parent, stem) and (stem,). The first limits the matches when every class has a `1.mp4`."""
    stem = _normalize_name(get_stem(parts[-1]))
    return (*map(_normalize_name, parts[-2:-1]), stem), (stem,)


def _ends_with(parts: PathParts, ending: PathParts) -> bool:
    return not ending or parts[-len(ending) :] == ending
