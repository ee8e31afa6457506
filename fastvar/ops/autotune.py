"""Selects GPU kernels by checking and timing them at a model's own shapes. docs/kernels.md describes the method."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fastvar.ops.catalog import load_operations
from fastvar.ops.core import dry_run
from fastvar.ops.dispatch import OPERATIONS, are_kernels_enabled
from fastvar.ops.tuning.selection import KernelSelector, create_verify_task, get_selector, select_fastest
from fastvar.ops.tuning.store import describe_environment, format_results
from fastvar.ops.tuning.tasks import Result, ResultKey

_CALL_FIELDS = ("operation", "signature", "batch_size")


def start_autotuner(device: torch.device) -> None:
    """Start the autotuner's processes in the background.

    It does nothing on the CPU, or if timings are already stored for this GPU and build.
    """
    if device.type != "cuda" or not are_kernels_enabled():
        return
    selector = get_selector(device)
    if not any(result.milliseconds is not None for result in selector.store.results.values()):
        selector.start_server()


def tune_kernels(
    run_model: Callable[[], object], device: torch.device, recorded: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Select and install the fastest correct kernel for every call that `run_model` makes.

    Args:
        run_model: Runs one forward pass, with the shapes, autocast and grad mode to tune for. It is called once, as a
            dry run: its results are uninitialized, and module buffers and the random state are restored.
        device: The model's device. It should be idle. On the CPU nothing is called or tuned.
        recorded: An earlier result. On the same type of GPU, its choices are repeated where they pass their check.

    Returns:
        A JSON object: the `environment`, and the `choices`, each with `operation`, `signature`, `batch_size` and
        `candidate`. It is empty on the CPU and after `disable_kernels`.
    """
    if device.type != "cuda" or not are_kernels_enabled():
        return {}
    return tune_with_selector(run_model, get_selector(device), recorded)


def tune_with_selector(
    run_model: Callable[[], object], selector: KernelSelector, recorded: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`tune_kernels` for the device of `selector`."""
    with dry_run.record_calls(selector.device) as calls:
        run_model()
    if selector.device.type == "cuda":
        torch.cuda.empty_cache()
    environment, preferred = describe_environment(selector.device), {}
    if recorded and recorded["environment"]["device"] == environment["device"]:
        preferred = {tuple(row[name] for name in _CALL_FIELDS): row["candidate"] for row in recorded["choices"]}
    choices = selector.tune_calls(
        [(OPERATIONS[signature.operation], signature, batch_size) for signature, batch_size in calls.signatures],
        [(OPERATIONS[name], dtype) for name, dtype in calls.operations],
        preferred,
    )
    rows = [dict(zip(_CALL_FIELDS, key, strict=True), candidate=candidate) for key, candidate in choices.items()]
    return {"environment": dict(environment), "choices": rows}


def verify_operations(device: torch.device) -> dict[str, str | None]:
    """Check every kernel of `device` on its examples in subprocesses, whatever is stored, and store the results.

    Returns:
        By operation, an error message or None.
    """
    selector = get_selector(device)
    operations = load_operations().values()
    tasks = [
        create_verify_task(operation, dtype) for operation in operations for dtype in operation.list_dtypes(device)
    ]
    selector.run_tasks(tasks, keep_workers=False, repeat=True)
    error_messages: dict[str, str | None] = {}
    for task in tasks:
        error_message = selector.store.results[task.key].error_message
        error_messages[task.operation] = error_messages.get(task.operation) or error_message
    return error_messages


def list_timings(device: torch.device) -> list[dict[str, Any]]:
    """Return the stored results at models' shapes as JSON objects. `selected` marks each call's fastest."""
    operations = load_operations()
    results_by_call: dict[tuple[str, str, int], dict[str, Result]] = {}
    for key, result in sorted(get_selector(device).store.results.items()):
        if key.batch_size and key.operation in operations:
            results_by_call.setdefault(key[:3], {})[key.candidate] = result
    rows = []
    for call, results in results_by_call.items():
        tuning = operations[call[0]].tuning
        assert tuning is not None
        fastest = select_fastest(results, tuning.min_speedup)
        call_rows = format_results({ResultKey(*call, candidate): result for candidate, result in results.items()})
        rows += [row | {"selected": row["candidate"] == fastest} for row in call_rows]
    return rows


def delete_results(device: torch.device) -> None:
    """Delete the stored results of `device`, so that its kernels are checked and timed again."""
    get_selector(device).store.delete_results()
