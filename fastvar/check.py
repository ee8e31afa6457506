"""Show versions and devices, and check every kernel against its PyTorch reference on this machine.

For a GPU it also shows the stored timings by which kernels were selected. The exit status is 1 if a kernel fails its
check. A GPU without a usable video decoder is not a failure.

example:
  fastvar check --json
"""

import argparse
import json
import sys
from itertools import groupby
from typing import Any

from fastvar.cli import execute_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--reset", action="store_true", help="delete the stored GPU timings and failures first")


def run_command(args: argparse.Namespace) -> int:
    """Print the diagnostics, and return the exit status."""
    from fastvar.reporting.diagnostics import run_diagnostics

    report = run_diagnostics(args.reset)
    if args.json:
        print(json.dumps(report))
    else:
        print(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
        if report["gpu_problem"]:
            print(f"\n{report['gpu_problem']}")
        for device, description in report["devices"].items():
            print(f"\n{device}: {description}")
            for row in report["operations"]:
                if row["device"] == device:
                    status = "ok" if row["ok"] else f"{'FAILED' if row['required'] else 'not used'}: {row['fault']}"
                    print(f"  {row['name']:<20}{row['path']:<14}{status}")
            print(format_timings([row for row in report["tuning"] if row["device"] == device]), end="")
    return 0 if all(row["ok"] or not row["required"] for row in report["operations"]) else 1


def format_timings(rows: list[dict[str, Any]]) -> str:
    """Return two lines for each tuned call among the `tuning` rows of one device: its signature, and its results."""

    def format_result(row: dict[str, Any]) -> str:
        result = f"FAILED ({row['error_message']})" if row["error_message"] else f"{row['milliseconds']:.3f}"
        return f"[{row['candidate']} {result}]" if row["selected"] else f"{row['candidate']} {result}"

    lines = ["\n  Timings in ms; the selected candidate is in brackets:\n"] if rows else []
    for call, group in groupby(rows, lambda row: (row["operation"], row["batch_size"], row["signature"])):
        lines.append("  {} N={} {}\n".format(*call) + f"      {', '.join(map(format_result, group))}\n")
    return "".join(lines)


if __name__ == "__main__":
    execute_command("check", sys.modules[__name__])
