"""The raw results files. Each holds one `environment`, and `cases`, `stages` or `accuracy`.

`cases` come from `pytest benchmarks --save-results`, by test ID; see `SuiteResults.add_case`.

`accuracy` comes from `benchmarks.accuracy`: by method and data set, `date`, `commit` and the results of its `splits`.

`stages` come from the GPU report. A stage has `date`, `commit` and `measurements`, each a dictionary of values or an
`error`; a stage that did not finish has `error` or `skipped` too. A measurement whose check failed has no values.
"""

import json
from pathlib import Path

from fastvar.utils.files import replace_atomically

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"


def read_json(path):
    return json.loads(path.read_text())


def write_json(path, content):
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def open_results(path, environment, entries_key):
    """Return the results in `path`, or empty ones if it does not exist. `entries_key` is their kind.

    Raises ValueError if the file is of another kind, or comes from another `environment`.
    """
    if not path.exists():
        return {"environment": environment, entries_key: {}}
    try:
        results = {key: read_json(path)[key] for key in ("environment", entries_key)}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a results file with {entries_key}") from error
    if changed_keys := [key for key in environment if environment[key] != results["environment"].get(key)]:
        raise ValueError(f"{path} holds results with different {changed_keys[0]}")
    return results


def get_value(results, stage_name, measurement_name, key):
    """Return one measured value, or None if it is missing."""
    return results["stages"].get(stage_name, {}).get("measurements", {}).get(measurement_name, {}).get(key)
