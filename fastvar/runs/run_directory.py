"""The files of a run.

`metrics.jsonl` has one line for each epoch of each stream:
    stream, epoch (from 1), steps (so far), lr, train_loss, train_top1, val_loss, val_top1 (None with nothing
    held out), videos_per_second, overflows (updates skipped), and the epoch's train_seconds, of which
    waiting_seconds were spent waiting for data, and validation_seconds.

`summary.json` is written last, and marks a run as finished. It has the result of `compute_metrics` for the test
list, with `skipped` covering every split, and:
    leaked              the test clips that are not scored because training saw them, with path and reason
    model               the checksum of model.safetensors, which every scores file names too
    videos_per_second   while training, data loading included
    seconds             by phase: data (waiting for it), steps, validation, test
    clip_seconds        the median duration of the training clips
    epochs, kept_epoch  by stream: how many were trained, and whose weights the model has
    kernel_selection    by stream: the kernels that the autotuner chose for training; empty on the CPU
    scoring_decoder     by stream: `describe_scoring_rule`; empty for flow
    train_videos, val_videos, classes (names), data (its path), description (its layout and split),
    device, dtype, kernels, processes
    suspected_label_errors  the result of `find_label_errors`
    timeline            runs on recordings only: the metrics of `evaluate_timelines`, which `seconds` also times
    streams, fusion     several streams only: each one's top-1, and {"weights": by stream, "learned": bool}

`scores/SPLIT-NAME.json` has per-video logits. SPLIT is val or test; NAME is a stream's or, for several, fused.
A cross-validated stream also has the SPLIT train; those scores and its val scores are out-of-fold.
`scores/timeline-test.json` has the true and detected events of the test recordings.
`scores/superseded/` has evaluations by earlier models of the run, and `.extension/` an incomplete extension.
`previous/N/` are the runs that this one replaced when its inputs changed.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml

from fastvar.metrics.scores import Scores, read_scores
from fastvar.recipes.config import Config, get_model_scores_name, load_config
from fastvar.recipes.files import FUSED
from fastvar.structures.samples import Dataset
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import MODEL_FILE, read_checksum, read_json, write_text


def resolve_data_path(data: Path) -> Path:
    """Return the canonical path of `data`. A linked list file is not followed, since its rows are relative to it."""
    data = data.expanduser()
    return data.parent.resolve() / data.name if data.is_file() else data.resolve()


class RunDirectory:
    """The paths of the run in the directory `path`, with readers and writers for its files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record = self.path / "run.json"  # the data set and its split
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / MODEL_FILE
        self.summary = self.path / "summary.json"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.scores_directory = self.path / "scores"
        self.timelines = self.scores_directory / "timeline-test.json"
        self.lock = self.path / ".lock"

    @property
    def extension(self) -> "RunDirectory":
        """The directory in which a finished run trains for more epochs; see `runs.extension`."""
        return RunDirectory(self.path / ".extension")

    def get_checkpoint_path(self, stream_name: str) -> Path:
        """Return the checkpoint file of `stream_name`."""
        return self.checkpoints / f"{stream_name}.safetensors"

    def get_scores_path(self, name: str, split: str = "test") -> Path:
        """Return the scores file of `name`, a stream or "fused", on the "val" or "test" `split`."""
        return self.scores_directory / f"{split}-{name}.json"

    def get_trace_path(self, stream_name: str) -> Path:
        """Return the profiler trace of `stream_name`."""
        return self.path / f"trace-{stream_name}.json"

    def get_result_scores_paths(self) -> list[Path]:
        """Return the paths at which training stores scores, whether or not they exist."""
        names = (*self._list_stream_names(), FUSED)
        paths = [self.get_scores_path(name, split) for split in ("train", "val", "test") for name in names]
        return [*paths, self.timelines]

    def get_reserved_paths(self) -> list[Path]:
        """Return the files and directories that training writes, whether or not they exist."""
        traces = map(self.get_trace_path, self._list_stream_names())
        files = [self.record, self.config, self.metrics, self.model, self.summary, self.report, *traces]
        return [*files, *self.get_result_scores_paths(), self.checkpoints, self.tensorboard, self.extension.path]

    def is_reserved(self, path: Path) -> bool:
        """Return whether only training may write `path`. Other files may be added to `scores/`."""
        return path in (self.scores_directory, self.lock) or any(map(path.is_relative_to, self.get_reserved_paths()))

    def has_record(self) -> bool:
        """Return whether `run.json` exists and was written by fastvar."""
        if not self.record.is_file():
            return False
        with self.record.open("rb") as file:
            return b'"fastvar-run"' in file.read(256)

    @property
    def is_finished(self) -> bool:
        """Whether the summary, which is written last, exists."""
        return self.summary.is_file()

    @property
    def is_started(self) -> bool:
        """Whether the directory holds a run with results or a checkpoint."""
        has_checkpoint = any(self.checkpoints.glob("[!.]*.safetensors"))
        return self.record.exists() and (has_checkpoint or self.is_finished or self.model.exists())

    def read_record(self) -> dict[str, Any]:
        """Return the contents of `run.json`."""
        if not self.record.is_file():
            raise UserError(f"{self.path} is not a run directory: it has no {self.record.name}")
        return read_json(self._resolve_path(self.record), "run")

    def read_dataset(self) -> Dataset:
        """Return the data set as it was when the run began."""
        from fastvar.datasets.factory import deserialize_dataset

        return deserialize_dataset(self.read_record()["dataset"])

    def read_config(self) -> Config:
        """Return the run's resolved settings."""
        return load_config(self._resolve_path(self.config))

    def write_config(self, config: Config, omitted_keys: Iterable[str] = ()) -> None:
        """Write every setting of `config` except `omitted_keys`, which have the form `STREAM.SECTION.NAME`."""
        settings = config.to_plain()
        for stream_name, *sections, name in (key.split(".") for key in omitted_keys):
            del reduce(getitem, sections, settings.get(stream_name, settings))[name]
        write_text(self.config, yaml.safe_dump(settings, sort_keys=False))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the rows of `metrics.jsonl`, or none if it is absent."""
        path = self._resolve_path(self.metrics)
        lines = path.read_bytes().splitlines() if path.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UserError(f"{self.metrics} is damaged: {error}") from None

    def write_metrics(self, rows: Iterable[dict[str, Any]]) -> None:
        """Replace `metrics.jsonl` with `rows`."""
        write_text(self.metrics, "".join(json.dumps(row) + "\n" for row in rows))

    def read_summary(self) -> dict[str, Any]:
        """Return the contents of `summary.json`, after checking that it describes the run's model."""
        if not self.is_finished:
            raise UserError(f"{self.path} is not a finished run: it has no {self.summary.name}")
        summary = read_json(self._resolve_path(self.summary), "summary")
        self._validate_model_checksum(self.summary, summary.get("model"))
        return summary

    def read_scores(self, split: str = "test") -> dict[str, Scores]:
        """Return the existing scores of the "val" or "test" list: each stream's by its name, then `fused`."""
        paths = {
            name: self._resolve_path(self.get_scores_path(name, split)) for name in (*self.read_config().streams, FUSED)
        }
        scores_by_name = {name: read_scores(path) for name, path in paths.items() if path.exists()}
        for name, scores in scores_by_name.items():
            self._validate_model_checksum(paths[name], scores.model_checksum)
        return scores_by_name

    def read_model_scores(self, split: str = "test") -> Scores:
        """Return the whole model's scores of the "val" or "test" list."""
        name = get_model_scores_name(self.read_config().streams)
        if (scores := self.read_scores(split).get(name)) is None:
            raise UserError(f"{self.path} has no {split} scores: {self.get_scores_path(name, split)} is missing")
        return scores

    def _list_stream_names(self) -> list[str]:
        """Return the streams of the run's config, or none if there is no readable run here."""
        with suppress(UserError):
            return list(self.read_config().streams) if self.has_record() else []
        return []

    def _resolve_path(self, path: Path) -> Path:
        """Return the extension's version of `path` if its commit has moved the model but not yet this file."""
        extension = self.extension
        pending_path = extension.path / path.relative_to(self.path)
        return (
            pending_path if extension.is_finished and not extension.model.exists() and pending_path.exists() else path
        )

    def _validate_model_checksum(self, path: Path, checksum: str | None) -> None:
        if checksum and self.model.exists() and checksum != read_checksum(self.model, "model"):
            raise UserError(
                f"{path} was produced by another model than {self.model}. Restore the run's own files, or score "
                "this model with fastvar evaluate."
            )
