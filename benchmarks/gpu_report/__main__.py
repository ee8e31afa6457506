"""Measures every GPU target beside its baseline, offline, and saves the raw results after each stage.

The exit status is 1 if a stage or a check fails. A missed target is not a failure.
"""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.environment import describe_environment, describe_origin
from benchmarks.gpu_report.runner import list_errors, run_stages
from benchmarks.gpu_report.stages import STAGES, match_stages
from benchmarks.gpu_report.tables import format_results
from benchmarks.result_files import RESULTS_DIRECTORY, open_results, read_json, write_json
from fastvar.utils.files import get_cache_directory

# What preparing all stages at once needs.
CONCURRENT_MIN_CPU_COUNT = 8
CONCURRENT_MIN_GPU_BYTES = 38 << 30


def create_parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    add = parser.add_argument
    stage_help = f"{', '.join(STAGES)}; or one word of a name, such as mcn or compiled"
    add("--only", nargs="+", default=list(STAGES), metavar="STAGE", help=f"run only these stages: {stage_help}")
    add("--skip", nargs="+", default=[], metavar="STAGE", help="leave out these stages")
    add("--output", type=Path, metavar="FILE", help="the results file (default: benchmarks/results/GPU.json)")
    add(
        "--log-directory",
        type=Path,
        default=get_cache_directory() / "gpu-report",
        metavar="PATH",
        help="for stage logs",
    )
    add(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="for the whole report (default: 570, or 3600 on a small machine)",
    )
    add("--tiny", action="store_true", help="test the report itself at tiny sizes, also without a GPU; needs --output")
    return parser


def get_default_output(environment):
    """Return a path named after the GPU. A file there with results from another environment is left alone."""
    stem = re.sub(r"\W+", "-", environment["gpu"].lower().removeprefix("nvidia "))
    path, number = RESULTS_DIRECTORY / f"{stem}.json", 1
    while path.exists() and read_json(path)["environment"] != environment:
        number += 1
        path = path.with_stem(f"{stem}-{number}")
    return path


def main(arguments=None):
    parser = create_parser()
    args = parser.parse_args(arguments)
    start_time = time.monotonic()
    try:
        names = [name for name in match_stages(args.only) if name not in match_stages(args.skip)]
        if args.tiny and not args.output:
            raise ValueError("--tiny needs --output, since its results say nothing about the targets")
        environment = describe_environment() | {"tiny": args.tiny}
        if not (environment["gpu"] or args.tiny):
            raise ValueError("PyTorch cannot use a GPU here; `fastvar check` says why")
    except ValueError as error:
        parser.error(str(error))
    output_path = (args.output or get_default_output(environment)).resolve()
    try:
        results = open_results(output_path, environment, "stages")
    except ValueError as error:
        parser.error(f"{error}; choose another --output")
    origin = describe_origin()

    def save_record(name, record):
        results["stages"][name] = origin | record
        write_json(output_path, results)
        print(f"[{time.monotonic() - start_time:3.0f} s] {name}: {json.dumps(record, ensure_ascii=False)}", flush=True)

    write_json(output_path, results)
    args.log_directory.mkdir(parents=True, exist_ok=True)
    concurrent = (
        environment["cpu_count"] >= CONCURRENT_MIN_CPU_COUNT
        and environment.get("gpu_memory_bytes", 0) >= CONCURRENT_MIN_GPU_BYTES
    )
    time_limit = args.time_limit or (570 if concurrent else 3600)
    print(f"Preparing; torch.compile takes minutes. The logs are in {args.log_directory}.", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpu-report-", ignore_cleanup_errors=True) as work_directory:
        write_json(Path(work_directory, "options.json"), {"tiny": args.tiny, "results_path": str(output_path)})
        run_stages(names, Path(work_directory), args.log_directory, time_limit, concurrent, save_record)
    print(f"\n{format_results(results)}\n\nThe raw results are in {output_path}.")
    return int(any(list_errors(results["stages"][name]) for name in names))


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the stages' process groups end too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
