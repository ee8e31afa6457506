"""Makes one run from the streams of runs that are already trained."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any

from fastvar.config.data import get_split_options
from fastvar.config.training import FusionConfig
from fastvar.metrics.scores import Scores
from fastvar.recipes.config import Config
from fastvar.runs.model_file import load_model
from fastvar.runs.provenance import read_training_clips
from fastvar.runs.resume import lock_run
from fastvar.runs.run_directory import RunDirectory
from fastvar.structures.fingerprints import encode_records, merge_clip_records
from fastvar.structures.samples import Problem, get_clip_key
from fastvar.training.results import PER_STREAM_KEYS, StreamResult, write_results
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import write_json


def fuse_runs(sources: Sequence[RunDirectory], run: RunDirectory, fusion: FusionConfig) -> None:
    """Write `run` with every stream of `sources`. It reads no video: the fusion uses the scores that they stored.

    Args:
        sources: Finished runs with the same validation and test videos. A repeated stream name gets `_2`, `_3`, ...
        run: The directory to write, which must not hold a run.
        fusion: How the streams are weighted.
    """
    sources = list({source.path.resolve(): source for source in sources}.values())
    summaries = {source: source.read_summary() for source in sources}
    origins = _name_streams(sources)
    if len(origins) < 2:
        raise UserError(f"--fuse needs at least two streams, but {sources[0].path} has one")
    for source in sources[1:]:
        _validate_same_split(sources[0], source)
    configs = {source: source.read_config() for source in sources}
    config = Config({name: configs[source].streams[stored] for name, (source, stored) in origins.items()}, fusion)
    first_source = origins[next(iter(config.streams))][0]
    # The runs have the same lists, even if other settings drew them, and a config has one split.
    split_options = get_split_options(config.data)
    streams = {
        name: replace(stream, data=replace(stream.data, **split_options)) for name, stream in config.streams.items()
    }
    config = Config(streams, fusion, configs[first_source].seed)

    models = {source: load_model(source.path) for source in sources}
    results, metrics = {}, []
    for name in config.streams:
        source, stored_name = origins[name]
        summary = summaries[source]
        rows = [row | {"stream": name} for row in source.read_metrics() if row["stream"] == stored_name]
        stream = models[source].streams[stored_name]
        # The scores of a run's only stream include its weight.
        divisor = stream.weight if len(models[source].streams) == 1 else 1.0
        results[name] = StreamResult(
            stream,
            _read_stream_scores(source, stored_name, "val", divisor),
            _read_stream_scores(source, stored_name, "test", divisor),
            [Problem(**problem) for problem in summary["skipped"]],
            _get_stream_metadata(summary, stored_name, name),
            source.read_scores("train").get(stored_name),
        )
        metrics += rows
    with lock_run(run, config.streams):
        if run.is_finished or run.checkpoints.exists():
            raise UserError(f"{run.path} already holds a run; choose another --out")
        inherited_clips = encode_records(merge_clip_records(read_training_clips(source.path) for source in sources))
        write_json(run.record, "run", first_source.read_record() | {"inherited_clips": inherited_clips})
        run.write_config(config)
        run.write_metrics(metrics)
        write_results(run, results, config.fusion, models[first_source].clip_seconds)


def _name_streams(sources: Sequence[RunDirectory]) -> dict[str, tuple[RunDirectory, str]]:
    """Return each stream's run and its name there, by a name that is unique among all `sources`."""
    origins: dict[str, tuple[RunDirectory, str]] = {}
    for source in sources:
        for stored_name in source.read_config().streams:
            candidates = chain([stored_name], (f"{stored_name[:28]}_{number}" for number in count(2)))
            origins[next(name for name in candidates if name not in origins)] = source, stored_name
    return origins


def _read_stream_scores(run: RunDirectory, stream_name: str, split: str, divisor: float) -> Scores:
    if (scores := run.read_scores(split).get(stream_name)) is None:
        raise UserError(f"--fuse needs {run.get_scores_path(stream_name, split)}, which does not exist")
    return replace(scores, logits=scores.logits / divisor)


def _get_stream_metadata(summary: dict[str, Any], stored_name: str, name: str) -> dict[str, Any]:
    """Return one stream's part of `summary`, under `name`. The parts' times add up to those of the run."""
    seconds = {phase: total / len(summary["epochs"]) for phase, total in summary["seconds"].items()}
    seconds.pop("timeline", None)  # a fused run has no fitted timeline
    per_stream = {key: {name: summary.get(key, {}).get(stored_name, {})} for key in PER_STREAM_KEYS}
    return summary | per_stream | {"seconds": seconds}


def _validate_same_split(first: RunDirectory, second: RunDirectory) -> None:
    """Otherwise the fusion could be fitted, or tested, on videos that one stream was trained on."""
    datasets = first.read_dataset(), second.read_dataset()
    for part in ("test", "val"):
        first_keys, second_keys = (set(map(get_clip_key, getattr(dataset, part))) for dataset in datasets)
        if differing_keys := first_keys ^ second_keys:
            raise UserError(
                f"{first.path} and {second.path} have different {part} videos, such as "
                f"{min(str(key[0]) for key in differing_keys)}; train both with the same --data, --split and "
                "data.holdout"
            )
        second_digests = {get_clip_key(s): s.metadata.digest for s in getattr(datasets[1], part) if s.metadata}
        for sample in getattr(datasets[0], part):
            digest = sample.metadata and sample.metadata.digest
            if digest and second_digests.get(get_clip_key(sample), digest) != digest:
                raise UserError(f"{sample.path} changed between {first.path} and {second.path}; train the older again")
