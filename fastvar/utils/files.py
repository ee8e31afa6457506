"""fastvar's directories, and atomic file writes."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def get_configs_directory() -> Path:
    """Return the directory of the recipes: inside the installed package, or beside it in a checkout."""
    package_directory = Path(__file__).parents[1]
    return (
        package_directory / "configs"
        if (package_directory / "configs").is_dir()
        else package_directory.parent / "configs"
    )


def get_cache_directory() -> Path:
    """Return the directory for data that can be recomputed: `FASTVAR_CACHE`, or the XDG default."""
    if configured_path := os.environ.get("FASTVAR_CACHE"):
        return Path(configured_path).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastvar"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, that file is synced to disk and renamed to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
