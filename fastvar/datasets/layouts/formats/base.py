"""The interface of a label file format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastvar.config.data import DataConfig
from fastvar.datasets.layouts.annotations import Annotations, infer_list_split
from fastvar.datasets.layouts.path_resolution import PathResolver
from fastvar.structures.samples import Sample
from fastvar.utils.errors import UserError


@dataclass
class LabelFile:
    """A file to read, with the `resolver` that finds its videos and the user's settings."""

    path: Path
    resolver: PathResolver
    config: DataConfig

    def __post_init__(self) -> None:
        self.directory, self.split = self.path.parent, infer_list_split(self.path)

    def create_sample(self, listed_path: str, origin: str, split: str = "", **fields: Any) -> Sample:
        """Return a sample of the video `listed_path`, listed at `origin`, with the `Sample` fields `fields`."""
        if not listed_path:
            raise UserError(f"{origin}: names no video")
        path, error_message = self.resolver.resolve_path(listed_path, self.directory, split or self.split)
        return Sample(path, split=split, origin=origin, error_message=error_message, **fields)


@dataclass(frozen=True)
class LabelFormat:
    """How to recognize and read one kind of label file."""

    can_read: Callable[[Path], bool]  # decides by the file's name and first bytes
    read_annotations: Callable[[LabelFile], Annotations]
    is_partial: bool = False  # a file covers one recording or directory, so a data set consists of all such files
    is_tool_export: bool = False  # a labeling tool wrote it, with the paths of the computer that it ran on
