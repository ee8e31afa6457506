"""Guards a run directory: one process writes to it at a time, and never destroys another run."""

import fcntl
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from fastvar.datasets.factory import serialize_dataset
from fastvar.datasets.leaks import exclude_seen_clips
from fastvar.recipes.config import Config
from fastvar.runs.compatibility import find_omitted_settings
from fastvar.runs.extension import archive_unfinished_run, commit_extension, create_extension, get_archive_path
from fastvar.runs.inputs import RunRequest, find_changes, format_differences, restore_dataset
from fastvar.runs.outputs import validate_outside_runs
from fastvar.runs.provenance import read_inherited_clips
from fastvar.runs.run_directory import RunDirectory
from fastvar.runs.run_identity import get_run_settings
from fastvar.structures.fingerprints import create_clip_records, decode_clip_records, encode_records, merge_clip_records
from fastvar.structures.samples import Dataset
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import write_json


@contextmanager
def lock_run(run: RunDirectory, stream_names: Iterable[str] = ()) -> Iterator[None]:
    """Lock `run` until the block or the process ends. A complete extension is committed on entry and on exit.

    A directory that is not a run is rejected if it has a file that training `stream_names` would replace.
    """
    if run.path.exists() and not run.path.is_dir():
        raise UserError(f"{run.path} is a file; --out must be a directory")
    validate_outside_runs("--out", run.path)
    if not run.has_record():
        for path in (*run.get_reserved_paths(), *map(run.get_trace_path, stream_names), run.scores_directory):
            if os.path.lexists(path):
                raise UserError(f"{run.path} is not a run directory, but contains {path.name}; choose another --out")
    run.path.mkdir(parents=True, exist_ok=True)
    with run.lock.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is training in {run.path}; stop it, or choose another --out") from None
        if run.record.exists():
            _remove_partial_files(run)
            _remove_partial_files(run.extension)
        commit_extension(run)
        yield
        commit_extension(run)


def _remove_partial_files(run: RunDirectory) -> None:
    """Remove the temporary files of writes that a kill interrupted."""
    for path in (*run.path.glob(".*.partial*"), *run.checkpoints.glob(".*")):
        path.unlink()


def begin_run(
    run: RunDirectory, request: RunRequest, dataset: Dataset, resolve_config: Callable[[Config | None], Config]
) -> tuple[RunDirectory, Dataset | None, Config]:
    """Start, resume or extend `run`, or replace it if its inputs have changed.

    Args:
        run: The locked run directory.
        request: The command's settings and inputs.
        dataset: The data as it is now.
        resolve_config: Returns `request.config` without `auto`, given the config of a run that continues, if any.

    Returns:
        The directory to train in, which is `run.extension` for a finished run; the data set to train on, which is
        `None` if no training remains; and the resolved settings.
    """
    if not run.is_started:
        return _write_record(run, None, request, dataset, resolve_config(None))
    config, record = resolve_config(run.read_config()), run.read_record()
    has_more_epochs = _compare_configs(run, config)
    if record["split"] != request.split:
        raise _create_mismatch_error(run, [f"--split was {record['split']}, and is now {request.split}"])
    changes = find_changes(run, request, dataset)
    if differences := changes.list_lines():
        if str(request.data) != record["data"]:
            raise _create_mismatch_error(run, [f"--data was {record['data']}, and is now {request.data}", *differences])
        if not (changes.edits or run.is_finished):  # a disk may be unmounted
            raise _create_mismatch_error(run, differences)
        print_notice(f"The inputs of {run.path} have changed, so it is trained anew:{format_differences(differences)}")
        return _replace_run(run, request, dataset, resolve_config)
    if not run.is_finished:
        return _write_record(run, run, request, dataset, config)
    if has_more_epochs:
        if _is_replacement(run.extension):
            archive_unfinished_run(run, run.extension)
        return _write_record(_open_extension(run, config), run, request, dataset, config)
    if run.extension.config.exists():
        print_notice(f"{run.path} has an incomplete extension. {_describe_extension_options(run)}")
    return run, None, config


def _is_replacement(extension: RunDirectory) -> bool:
    return extension.record.exists() and "replaces" in extension.read_record()


def _replace_run(
    run: RunDirectory, request: RunRequest, dataset: Dataset, resolve_config: Callable[[Config | None], Config]
) -> tuple[RunDirectory, Dataset, Config]:
    """Begin or resume the successor of `run`. A finished run stays in place until its successor is complete."""
    if not run.is_finished:
        archive_unfinished_run(run, run)
        return _write_record(run, None, request, dataset, resolve_config(None))
    extension, source, config = run.extension, None, resolve_config(None)
    if extension.is_started and _is_replacement(extension):
        stored_config = extension.read_config()
        resumed_config = resolve_config(stored_config)
        has_same_settings = get_run_settings(resumed_config) == get_run_settings(stored_config)
        if has_same_settings and not find_changes(extension, request, dataset).list_lines():
            source, config = extension, resumed_config
    if source is None:
        archive_unfinished_run(run, extension)
    archive_path = get_archive_path(run)
    print_notice(f"The earlier run stays until this one is complete, and is then kept in {archive_path}.")
    return _write_record(extension, source, request, dataset, config, replaces=str(archive_path.relative_to(run.path)))


def _write_record(
    run: RunDirectory, source: RunDirectory | None, request: RunRequest, dataset: Dataset, config: Config, **extra: str
) -> tuple[RunDirectory, Dataset, Config]:
    """Write the record and config of `run`, which continues `source` if there is one. Return as `begin_run` does."""
    record, stored = request.describe_inputs(dataset), source.read_record() if source else {}
    new_models = [stream.model for name, stream in config.streams.items() if not run.get_checkpoint_path(name).exists()]
    inherited_clips = merge_clip_records(
        [decode_clip_records(stored.get("inherited_clips", "")), read_inherited_clips(new_models)]
    )
    if source:
        dataset, paths = restore_dataset(source, dataset), {sample.path for sample in dataset.inputs.values()}
        if lost := [s.path for s in dataset.train + dataset.val + dataset.test if s.path not in paths]:
            print_notice(f"{len(lost)} of the run's videos are now missing or unreadable, such as {lost[0]}.")
        record["clips"] = stored.get("clips", record["clips"])
        record["weights"] = stored.get("weights", {}) | record["weights"]
        record["auto_epochs"] = sorted({*record["auto_epochs"], *stored.get("auto_epochs", config.streams)})
        if "clips" not in stored and config.data.partition != "clips":  # 0.3.0 did not exclude leaks
            own_clips = create_clip_records(s.metadata for s in dataset.train + dataset.val if s.metadata)
            dataset = exclude_seen_clips(dataset, own_clips, str(source.path))
    if len(inherited_clips):
        dataset = exclude_seen_clips(dataset, inherited_clips, "the model in model.pretrained")
    record |= {"dataset": serialize_dataset(dataset), "inherited_clips": encode_records(inherited_clips), **extra}
    omitted_keys = find_omitted_settings(source, config) if source else []
    write_json(run.record, "run", record)
    run.write_config(config, omitted_keys)
    return run, dataset, config


def _open_extension(run: RunDirectory, config: Config) -> RunDirectory:
    """Return the incomplete extension of `run` if `config` continues it, or a new one if there is none."""
    if not all(
        path.exists() for path in (run.extension.config, *map(run.extension.get_checkpoint_path, config.streams))
    ):
        return create_extension(run, config.streams)
    for name, stream in run.extension.read_config().streams.items():
        if (epoch_count := config.streams[name].train.epoch_count) < stream.train.epoch_count:
            raise UserError(
                f"{run.path} is being extended to {name}.train.epochs={stream.train.epochs}, which is more than "
                f"{epoch_count}. {_describe_extension_options(run)}"
            )
    return run.extension


def _describe_extension_options(run: RunDirectory) -> str:
    return f"Resume it with --config {run.extension.config}, or delete {run.extension.path} to discard it."


def _create_mismatch_error(run: RunDirectory, differences: list[str]) -> UserError:
    hint = f"Repeat its command, or resume it with --config {run.config}, or choose another --out."
    return UserError(f"{run.path} holds a different run:{format_differences(differences)}\n{hint}")


def _compare_configs(run: RunDirectory, config: Config) -> bool:
    """Reject any change to the streams that have started but more epochs, and return whether there are more."""
    started_names = [name for name in config.streams if run.get_checkpoint_path(name).exists() and not run.is_finished]
    stored_config = run.read_config()
    if list(stored_config.streams) != list(config.streams):
        raise _create_mismatch_error(
            run, [f"its streams are {' and '.join(stored_config.streams)}, not {' and '.join(config.streams)}"]
        )
    stored_settings, settings = get_run_settings(stored_config), get_run_settings(config)
    fixed_sections = ("seed", *(started_names or config.streams), *(["fusion"] if run.is_finished else []))
    # A key that only one has follows from a change of model.name or model.pretrained, which is listed.
    changed_keys = [
        key
        for key in settings
        if stored_settings.get(key, settings[key]) != settings[key] and key.split(".")[0] in fixed_sections
    ]
    extended_keys = [
        key for key in changed_keys if key.endswith(".train.epochs") and settings[key] > stored_settings[key]
    ]
    prefix = f"{next(iter(config.streams))}." if len(config.streams) == 1 else ""
    if keys := [key for key in changed_keys if key not in extended_keys]:
        raise _create_mismatch_error(
            run, [f"{key.removeprefix(prefix)} was {stored_settings[key]}, and is now {settings[key]}" for key in keys]
        )
    return bool(extended_keys)
