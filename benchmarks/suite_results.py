"""The raw results of `pytest benchmarks`, and their tables."""

import re
from statistics import median

from benchmarks.environment import describe_origin
from benchmarks.markdown import format_duration, format_environment, format_table
from benchmarks.result_files import open_results, write_json

# The table of each module, in the order of the tables. Any other module has a table named after it.
TABLE_TITLES = {
    "test_training": "Training and inference",
    "test_step": "Training and inference",
    "test_md3d": "Kernels, forward and backward",
    "test_stem3d": "Kernels, forward and backward",
    "test_convolution": "Kernels, forward and backward",
    "test_tvl1": "Optical flow",
    "test_flow_loader": "Optical flow",
    "test_loader": "Loading",
    "test_prepare": "Loading",
    "test_scan": "Loading",
    "test_encoders": "Video encoders, from files to features",
    "test_predict": "Prediction",
    "test_commands": "Commands and functions",
}


class SuiteResults:
    """The cases of one session. With a `directory`, each is also saved in the file of this type of machine.

    The file's other cases are kept. Raises ValueError if it comes from another `environment`.
    """

    def __init__(self, environment, directory=None):
        self.cases, self.path, self._origin = {}, None, describe_origin()
        if directory:
            self.path = get_results_path(directory, "suite", environment)
            self._stored_results = open_results(self.path, environment, "cases")
            directory.mkdir(parents=True, exist_ok=True)

    def add_case(self, test_id, name, samples, *, lower_bound=None, items=None, peak_bytes=None):
        """Record a case, and return its record.

        Args:
            test_id: pytest's node ID.
            name: The row's title.
            samples: Seconds per call in each round, for "fastvar" and for each baseline by name.
            lower_bound: (seconds, description) of the work that any implementation must do.
            items: (count, unit) that one call processes.
            peak_bytes: Peak memory of "fastvar" and of baselines by name, and the least possible as "lower_bound".
        """
        case = {"name": name, "samples": samples, "lower_bound": lower_bound, "items": items, "peak_bytes": peak_bytes}
        self.cases[test_id] = self._origin | {key: value for key, value in case.items() if value}
        if self.path:
            self._stored_results["cases"] |= self.cases
            write_json(self.path, self._stored_results)
        return self.cases[test_id]


def get_machine_name(environment):
    return environment["gpu"] or "{cpu}, {cpu_count} cores, {cpu_instructions}".format_map(environment)


def get_results_path(directory, prefix, environment):
    """Return the file in `directory` for the results of the type of machine in `environment`."""
    stem = re.sub(r"\W+", "-", get_machine_name(environment).lower())
    return directory / f"{prefix}-{stem}.json"


def format_origins(entries):
    """Return the distinct dates and commits of `entries`."""
    return ", ".join(
        dict.fromkeys(" at ".join(filter(None, [entry["date"][:10], entry["commit"]])) for entry in entries)
    )


def _format_rate(rate):
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def format_cells(case):
    """Return the cells of a case by column heading. A cell without a measurement is empty."""
    baselines = {name: median(samples) for name, samples in case["samples"].items()}
    seconds = baselines.pop("fastvar")
    best_name = min(baselines, key=baselines.get, default=None)
    rate = bound = memory = ""
    if items := case.get("items"):
        rate = f"{_format_rate(items[0] / seconds)} {items[1]}/s"
    if lower_bound := case.get("lower_bound"):
        bound = f"{format_duration(lower_bound[0])}, {lower_bound[1]}"
    if peak_bytes := case.get("peak_bytes"):
        labels = {"fastvar": "", best_name: "baseline ", "lower_bound": "minimum "}
        memory = "; ".join(f"{labels[name]}{peak_bytes[name] / 2**20:,.0f}" for name in labels if name in peak_bytes)
    return {
        "Case": case["name"],
        "fastvar": format_duration(seconds),
        "Rate": rate,
        "× vanilla": f"{baselines['vanilla'] / seconds:.2f}" if "vanilla" in baselines else "",
        "× best baseline": f"{baselines[best_name] / seconds:.2f} ({best_name})" if best_name else "",
        "Lower bound": bound,
        "Peak memory, MiB": memory,
    }


def create_tables(cases):
    """Return (title, headings, rows) of each table of `cases`, which are keyed by test ID. No column is empty."""
    cells_by_title = {title: [] for title in TABLE_TITLES.values()}
    for test_id, case in cases.items():
        module_name = re.search(r"(\w+)\.py::", test_id)[1]
        cells_by_title.setdefault(TABLE_TITLES.get(module_name, module_name), []).append(format_cells(case))
    tables = []
    for title, rows in cells_by_title.items():
        if rows:
            headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
            tables.append((title, headings, [[row[heading] for heading in headings] for row in rows]))
    return tables


def format_results(results):
    """Return the Markdown section of one results file."""
    environment, cases = results["environment"], results["cases"]
    origins = format_origins(cases.values())
    parts = [
        f"### {get_machine_name(environment)}",
        f"{format_environment(environment)} Precision: {environment['dtype']}. Measured on {origins}.",
    ]
    for title, headings, rows in create_tables(cases):
        parts += [f"#### {title}", format_table(headings, rows)]
    return "\n\n".join(parts)
