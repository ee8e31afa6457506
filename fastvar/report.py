"""Writes one HTML page about a run, or about several side by side. The page needs no other file and no network.

examples:
  fastvar report runs/my_run
  fastvar report runs/first runs/second --out comparison.html
"""

import argparse
import sys
from pathlib import Path

from fastvar.cli import add_kernels_argument, execute_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="the directory of a finished run")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: RUN/report.html for one run, comparison.html for several"
    )
    add_kernels_argument(parser)


def run_command(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return the exit status."""
    from fastvar.reporting.html.page import write_report
    from fastvar.runs.outputs import REPORT, validate_output_file
    from fastvar.runs.run_directory import RunDirectory

    output_path = args.out or (RunDirectory(args.runs[0]).report if len(args.runs) == 1 else Path("comparison.html"))
    validate_output_file("--out", output_path, REPORT)
    write_report(args.runs, output_path)
    print(output_path)
    return 0


if __name__ == "__main__":
    execute_command("report", sys.modules[__name__])
