"""Test top-1 and wall time of recipes, beside those of benchmarks/script_baseline.py.

    python -m benchmarks.accuracy script probe default --data-sets ucf10 hockey

Every run is a new process. Each method starts each data set with an empty cache, which its later splits share.
Downloads are timed too, so fetch the weights first. Each result is saved as it ends, and replaces the earlier one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from benchmarks.environment import PACKAGES, describe_environment, describe_origin
from benchmarks.markdown import format_table
from benchmarks.result_files import RESULTS_DIRECTORY, ROOT, open_results, read_json, write_json
from benchmarks.suite_results import format_origins, get_machine_name, get_results_path

SCRIPT = "script"
# The directory under --data-root, and the number of splits.
DATA_SETS = {
    "ucf10": ("ucf10", 3),
    "hockey": ("suite/hockey", 1),
    "dark": ("suite/dark", 1),
    "gestures": ("suite/gestures", 1),
}


def run_split(method, data, split, overrides, directory):
    """Return the test top-1, the test video count and the wall seconds of one run, with `directory` as its cache."""
    output_directory = directory / f"run{split}"
    if method == SCRIPT:
        arguments = ["benchmarks.script_baseline", data, "--features", directory / "features.npz"]
    else:
        arguments = [
            "fastvar.train",
            "--amp",
            "--config",
            method,
            "--data",
            data,
            "--out",
            output_directory,
            *overrides,
        ]
    command = [sys.executable, "-m", *arguments, "--split", str(split)]
    environment = os.environ | {"FASTVAR_CACHE": str(directory / "cache")}
    start = time.perf_counter()
    output = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout
    seconds = time.perf_counter() - start
    summary = json.loads(output) if method == SCRIPT else read_json(output_directory / "summary.json")
    return {"top1": summary["top1"], "videos": summary["videos"], "seconds": seconds}


def format_cell(entry, script_entry):
    """Return the mean top-1 over the splits, and the time of the first, which alone has a cold cache."""
    if entry is None:
        return ""
    seconds = entry["splits"][0]["seconds"]
    text = f"{mean(split['top1'] for split in entry['splits']):.1%}, {seconds:.0f} s"
    if script_entry is None or entry is script_entry:
        return text
    count, script_count = (sum(split["videos"] for split in each["splits"]) for each in (entry, script_entry))
    count_note = f"; {count} of the {script_count} test clips" if count != script_count else ""
    return f"{text} ({seconds / script_entry['splits'][0]['seconds']:.2f}×{count_note})"


def format_results(results):
    """Return the Markdown table of one results file."""
    methods = results["accuracy"]
    script_entries = methods.get(SCRIPT, {})
    names = [name for name in DATA_SETS if any(name in entries for entries in methods.values())]
    rows = [
        [
            "The script" if method == SCRIPT else f"`{method}`",
            *(format_cell(methods[method].get(name), script_entries.get(name)) for name in names),
        ]
        for method in sorted(methods, key=lambda method: method != SCRIPT)
    ]
    origins = format_origins(entry for entries in methods.values() for entry in entries.values())
    caption = (
        f"Test top-1, and wall time from a cold cache (relative to the script's), on "
        f"{get_machine_name(results['environment'])}. Single runs, on {origins}."
    )
    return f"{format_table(['', *(f'`{name}`' for name in names)], rows)}\n\n{caption}"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="METHOD|key=value", help="default: script probe default")
    parser.add_argument("--data-sets", nargs="+", choices=DATA_SETS, default=list(DATA_SETS))
    parser.add_argument("--data-root", type=Path, default=os.environ.get("FASTVAR_TEST_DATA"))
    parser.add_argument("--results-directory", type=Path, default=RESULTS_DIRECTORY)
    parser.add_argument("--runs-directory", type=Path, help="keep the runs and caches here, in METHOD-SET")
    args = parser.parse_intermixed_args(argv)
    overrides = [word for word in args.words if "=" in word]
    methods = [word for word in args.words if "=" not in word] or [SCRIPT, "probe", "default"]
    if args.data_root is None:
        parser.error("give --data-root, or set FASTVAR_TEST_DATA")
    data_paths = {name: args.data_root.resolve() / DATA_SETS[name][0] for name in args.data_sets}
    if missing_paths := [path for path in data_paths.values() if not path.is_dir()]:
        parser.error(f"{missing_paths[0]} does not exist; select the others with --data-sets")
    environment = describe_environment((*PACKAGES, "transformers", "scikit-learn"))
    path = get_results_path(args.results_directory, "accuracy", environment)
    try:
        open_results(path, environment, "accuracy")
    except ValueError as error:
        parser.error(f"{error}; delete it to record this environment")
    origin = describe_origin()
    for name, data in data_paths.items():
        for method in methods:
            with tempfile.TemporaryDirectory() as directory:
                numbers = range(1, DATA_SETS[name][1] + 1)
                run_directory = (
                    args.runs_directory.resolve() / f"{method}-{name}" if args.runs_directory else Path(directory)
                )
                run_directory.mkdir(parents=True, exist_ok=not args.runs_directory)  # its cache must be cold
                splits = [run_split(method, data, number, overrides, run_directory) for number in numbers]
            results = open_results(path, environment, "accuracy")
            label = method if method == SCRIPT else " ".join([method, *overrides])
            results["accuracy"].setdefault(label, {})[name] = origin | {"splits": splits}
            write_json(path, results)
    print(f"{format_results(results)}\n\nSaved to {path}. Now run: python -m benchmarks.update_docs")


if __name__ == "__main__":
    main()
