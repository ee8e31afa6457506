"""`fastvar.loader`: fastvar's data pipeline for a custom training loop."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fastvar.config.data import DataConfig
from fastvar.data.loader import ClipLoader
from fastvar.datasets.factory import open_dataset
from fastvar.devices.selection import select_device
from fastvar.metrics.scores import deduplicate_problems
from fastvar.recipes.config import Config, StreamConfig, load_config
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Dataset, Problem
from fastvar.training.auto_config import resolve_crop
from fastvar.utils.console import print_notice_once
from fastvar.utils.errors import UserError


class DatasetLoader:
    """Each iteration is one epoch of (clips [B,N,C,H,W], labels [B]). Set `epoch` to resume from another."""

    def __init__(
        self,
        batches: ClipLoader,
        dataset: Dataset,
        stream_name: str,
        data_config: DataConfig,
        normalization: Normalization,
    ) -> None:
        self.classes, self.samples = dataset.classes, batches.samples
        self.stream_name, self.data_config, self.normalization = stream_name, data_config, normalization
        self.skipped: list[Problem] = []
        self.epoch = 0
        self._batches = batches
        self._record_skipped(dataset.skipped)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        self.epoch += 1
        for batch in self._batches.iterate_epoch(self.epoch - 1):
            self._record_skipped(batch.skipped)
            if batch.indices:
                yield batch.clips, batch.labels

    def _record_skipped(self, problems: list[Problem]) -> None:
        for problem in problems:
            print_notice_once(f"Skipping {problem.path}: {problem.reason}")
        self.skipped = deduplicate_problems([*self.skipped, *problems])


def loader(
    data: str | Path,
    config: str | Path = "mcn",
    split: str = "train",
    batch_size: int = 16,
    *,
    overrides: Sequence[str] = (),
    stream: str | None = None,
    official_split: int = 1,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
) -> DatasetLoader:
    """Return an iterable of batches (clips [B,N,C,H,W], labels [B]), preprocessed for the config's model.

    Args:
        data: The data set's directory or list file.
        config: A recipe's name, or a YAML file.
        split: "train" for shuffled, augmented clips; "val" or "test" for center crops in order.
        batch_size: B, the clips in a batch.
        overrides: `key=value` settings.
        stream: The stream to load for, by default the first.
        official_split: Which of the data set's official splits, from 1.
        device: Where the batches are, by default a GPU if there is one.
        dtype: The dtype of the clips.
    """
    if split not in ("train", "val", "test"):
        raise UserError(f"split must be 'train', 'val' or 'test', not {split!r}")
    if not isinstance(batch_size, int) or batch_size < 1:
        raise UserError(f"batch_size must be a whole number above 0, not {batch_size!r}")
    run_config = load_config(config, overrides)
    stream, stream_config = select_stream_config(run_config, config, stream)
    dataset = open_dataset(Path(data).expanduser(), run_config.data, official_split)
    data_config = resolve_crop(stream_config.data, dataset.train)
    input_spec = stream_config.spec.get_input_spec(stream_config.model, data_config.channels, data_config.crop_size)
    batches = ClipLoader(
        getattr(dataset, split),
        replace(data_config, test_views=1),
        input_spec.normalization,
        training=split == "train",
        batch_size=batch_size,
        device=select_device(device),
        dtype=dtype,
        seed=run_config.seed,
    )
    return DatasetLoader(batches, dataset, stream, data_config, input_spec.normalization)


def select_stream_config(config: Config, config_name: object, name: str | None) -> tuple[str, StreamConfig]:
    """Return the name and the settings of the stream `name` of `config`, by default the first."""
    name = name or next(iter(config.streams))
    if name not in config.streams:
        raise UserError(f"the config {config_name} has no {name!r} stream, only {' and '.join(config.streams)}")
    return name, config.streams[name]
