"""The clips that a model has seen: those of its own run, and those of every model that it started from."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from fastvar.config.model import ModelConfig
from fastvar.datasets.validation import load_metadata
from fastvar.models.pretrained.weight_files import get_download_path, read_weights
from fastvar.runs.run_directory import RunDirectory
from fastvar.structures.fingerprints import (
    CLIP_DTYPE,
    TRAINING_CLIPS_KEY,
    create_clip_records,
    decode_clip_records,
    merge_clip_records,
)
from fastvar.utils.serialization import MODEL_FILE


def collect_training_clips(run: RunDirectory) -> np.ndarray:
    """Return `CLIP_DTYPE` [N] from the record of `run`. A run stored by 0.3.0 has its videos indexed again."""
    dataset = run.read_dataset()
    own_clips = create_clip_records(load_metadata(dataset.train + dataset.val))
    return merge_clip_records([own_clips, decode_clip_records(run.read_record().get("inherited_clips", ""))])


def read_training_clips(path: Path) -> np.ndarray:
    """Return `CLIP_DTYPE` [N] for the run or weights file `path`. It is empty if nothing records them."""
    path = path / MODEL_FILE if path.is_dir() else path
    with suppress(SafetensorError, OSError), safe_open(path, "np") as file:  # loading the weights reports an error
        if TRAINING_CLIPS_KEY in file.keys():  # noqa: SIM118 (not a mapping)
            return file.get_tensor(TRAINING_CLIPS_KEY).view(CLIP_DTYPE)
    run = RunDirectory(path.parent)
    return collect_training_clips(run) if path == run.model and run.has_record() else merge_clip_records([])


def read_inherited_clips(models: Iterable[ModelConfig]) -> np.ndarray:
    """Return `CLIP_DTYPE` [N]: the training clips of the `model.pretrained` files of `models`."""
    paths = []
    for source in {model.pretrained for model in models if isinstance(model.pretrained, str)}:
        if is_url := source.lower().startswith(("http://", "https://")):
            read_weights(source)
        paths.append(get_download_path(source) if is_url else Path(source).expanduser())
    return merge_clip_records(map(read_training_clips, paths))
