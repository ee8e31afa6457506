"""The pip commands that error messages suggest, and the import of the optional timm package."""

import shlex
import sys
from importlib import import_module, metadata
from types import ModuleType

from fastvar.utils.errors import UserError

TORCH_INDEX_URL = "https://download.pytorch.org/whl"


def get_installed_version(distribution: str) -> str | None:
    """Return the version of `distribution` as pip knows it, or None if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def format_pip_command(requirements: list[str], torch_build: str | None = None) -> str:
    """Return the command that installs `requirements` for this interpreter. `torch_build` is like `cu126` or `cpu`."""
    index = ["--extra-index-url", f"{TORCH_INDEX_URL}/{torch_build}"] if torch_build else []
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements, *index])


def import_timm(backbone: str) -> ModuleType:
    """Return the timm module, or raise UserError with a command that installs it and keeps the installed torch."""
    try:
        return import_module("timm")
    except (ImportError, RuntimeError) as error:  # the latter from a torchvision built for another torch
        torch_version = get_installed_version("torch") or ""
        build = torch_version.partition("+")[2]
        command = format_pip_command(
            ["--upgrade", "timm", "torchvision", f"torch=={torch_version}"],
            build if build.startswith(("cpu", "cu")) else None,
        )
        raise UserError(
            f"model.backbone={backbone} needs timm, which did not load ({error}). Run: {command}"
        ) from error
