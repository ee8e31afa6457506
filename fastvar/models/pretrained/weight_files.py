"""Reads the tensors of a checkpoint file or URL. Nothing in the file is ever executed."""

import hashlib
import re
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.serialization import safe_globals

from fastvar.utils import serialization
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.files import get_cache_directory, replace_atomically

DOWNLOAD_TIMEOUT_SECONDS = 60  # without data; torch.hub.download_url_to_file has no timeout

_WRAPPER_KEYS = ("state_dict", "model", "model_state_dict")
# What mmaction2 and common training scripts pickle beside the weights: logs, NumPy values and options.
_METADATA_GLOBALS = [
    "argparse.Namespace",
    "builtins.getattr",
    "mmengine.logging.history_buffer.HistoryBuffer",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
]

TensorsByStream = dict[str, dict[str, Tensor]]


class _Placeholder:
    """Is unpickled in place of each of `_METADATA_GLOBALS`, and discards its arguments and state."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_weights(source: str) -> TensorsByStream:
    """Return the named tensors of a file, a URL or a run directory, by stream. Other files have the one stream ""."""
    if source.lower().startswith(("http://", "https://")):
        return _download_weights(source)
    if not Path(source).expanduser().exists():
        raise UserError(f"model.pretrained={source}: no such file. Give true, false, a checkpoint, a URL or a run")
    return _read_file(serialization.resolve_model_file(source))


def fetch_published_weights(url: str) -> dict[str, Tensor]:
    """Return the tensors at `url`, whose file name is NAME-HASH.SUFFIX, where HASH starts the file's SHA-256."""
    (hash_prefix,) = re.findall(r"-([0-9a-f]+)\.\w+$", url)
    return _download_weights(url, hash_prefix)[""]


def get_download_path(url: str) -> Path:
    """Return the file in which `read_weights` caches the checkpoint at `url`."""
    return get_cache_directory() / "weights" / hashlib.sha256(url.encode()).hexdigest()[:32]


def _download_weights(url: str, hash_prefix: str = "") -> TensorsByStream:
    """Download `url` once. Only a readable checkpoint whose SHA-256 starts with `hash_prefix` is cached."""
    from http.client import HTTPException
    from urllib.request import urlopen

    cached_path = get_download_path(url)
    if cached_path.exists() and _has_hash_prefix(cached_path, hash_prefix):
        return _read_file(cached_path)
    print_notice(f"Downloading {url}")
    with replace_atomically(cached_path) as temporary_path:
        try:
            with urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response, temporary_path.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException, ValueError) as error:
            raise UserError(
                f"cannot download {url} ({error}); fetch the file yourself and set model.pretrained to its path"
            ) from None
        if not _has_hash_prefix(temporary_path, hash_prefix):
            raise UserError(
                f"the file downloaded from {url} is not the published one: its SHA-256 does not start with "
                f"{hash_prefix}. Try again, or fetch the file yourself and set model.pretrained to its path"
            )
        return _read_file(temporary_path, name=url)


def _has_hash_prefix(path: Path, hash_prefix: str) -> bool:
    with path.open("rb") as file:
        return not hash_prefix or hashlib.file_digest(file, "sha256").hexdigest().startswith(hash_prefix)


def _read_file(path: Path, name: str | None = None) -> TensorsByStream:
    """Read a safetensors or PyTorch file, whatever its suffix. Error messages call it `name`."""
    name = name or str(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9).endswith(b"{")  # a length of eight bytes, then JSON
    try:
        if is_safetensors and _is_fastvar_file(path):
            tensors, content = serialization.read_tensors(path, "model")
            return {
                stream_name: serialization.select_by_prefix(stream_name, tensors) for stream_name in content["streams"]
            }
        contents = load_file(path) if is_safetensors else _read_torch_file(path, name)
    except SafetensorError as error:
        raise _create_unreadable_error(name) from error
    if isinstance(contents, Mapping):
        contents = next((contents[key] for key in _WRAPPER_KEYS if isinstance(contents.get(key), Mapping)), contents)
    entries = contents.items() if isinstance(contents, Mapping) else ()
    tensors = {key: value for key, value in entries if isinstance(key, str) and isinstance(value, Tensor)}
    if not tensors:
        raise UserError(f"{name} holds no named tensors; give a file saved with torch.save(model.state_dict(), file)")
    return {"": tensors}


def _is_fastvar_file(path: Path) -> bool:
    with safe_open(path, "pt") as file:
        return "fastvar" in (file.metadata() or {})


def _read_torch_file(path: Path, name: str) -> object:
    try:
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore"),
            safe_globals([(_Placeholder, name) for name in _METADATA_GLOBALS]),
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # the zip reader and the unpickler raise many types for a corrupt file
        if "GLOBAL" in str(error) or "legacy .tar" in str(error):
            raise UserError(
                f"{name} is rejected: it holds Python objects besides tensors, and reading those could run code. "
                "If you trust it, open it yourself and save its state_dict alone"
            ) from error
        raise _create_unreadable_error(name) from error


def _create_unreadable_error(name: str) -> UserError:
    return UserError(
        f"{name} is truncated, damaged or not a checkpoint (a download page, perhaps); "
        "give a complete safetensors or PyTorch file"
    )
