"""Summarize a data set: classes, splits, lengths, sizes, codecs and every problem.

examples:
  fastvar scan my_videos
  fastvar scan labels.csv --preview sheet.png --config mcn data.flip=false
"""

import argparse
import sys
from pathlib import Path

from fastvar.cli import add_kernels_argument, execute_command
from fastvar.structures.samples import DEFAULT_SPLIT_NUMBER, Problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument("path", metavar="PATH", help="a directory of labeled videos, or a list of them")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, as for fastvar train")
    parser.add_argument("--config", default="default", metavar="NAME|FILE", help="the recipe to split and preview by")
    parser.add_argument(
        "--split", type=int, default=DEFAULT_SPLIT_NUMBER, metavar="N", help="which of the official splits (default: 1)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object that lists every video")
    parser.add_argument("--preview", type=Path, metavar="FILE", help="render augmented training clips")
    add_kernels_argument(parser)


def run_command(args: argparse.Namespace) -> int:
    """Print the summary of the data set `args.path`, and return the exit status."""
    from fastvar.datasets.factory import inspect_dataset
    from fastvar.datasets.splits import validate_trainable
    from fastvar.recipes.config import load_config, load_split_config
    from fastvar.reporting.dataset_summary import format_scan_json, format_scan_text
    from fastvar.utils.errors import UserError

    scan = inspect_dataset(args.path, load_split_config(args.config, args.overrides), args.split)
    try:
        validate_trainable(scan, args.path)
    except UserError as error:
        if not scan.samples:
            raise
        scan.warnings.append(Problem(args.path, f"cannot be trained on: {error}"))
    finally:
        print(format_scan_json(scan) if args.json else format_scan_text(scan), flush=True)
    if args.preview:
        from fastvar.reporting.clip_preview import write_preview

        write_preview(scan, load_config(args.config, args.overrides), args.preview)
    return 0


if __name__ == "__main__":
    execute_command("scan", sys.modules[__name__])
