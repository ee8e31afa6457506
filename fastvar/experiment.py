"""Trains several configs over splits and seeds, and writes a table. Run the same command again to resume.

examples:
  fastvar experiment demo demo-no3d --amp --seeds 0,1,2       on generated videos
  fastvar experiment ucf101 --amp --data UCF101 model.backbone=resnet18
  fastvar experiment mcn mine.yaml --data my_videos --score val
"""

import argparse
import json
import sys
from pathlib import Path

from fastvar.cli import add_kernels_argument, execute_command
from fastvar.experiments.papers import list_experiment_sets, list_published_datasets
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.epilog = "sets:\n" + "\n".join(
        f"  {name:<15}{experiment_set.about}" for name, experiment_set in list_experiment_sets().items()
    )
    add = parser.add_argument
    add("words", nargs="+", metavar="SET|CONFIG|key=value", help="what to compare, and settings for all of it")
    add("--data", type=Path, metavar="PATH", help="the labelled videos; without it, a generated demo set")
    add("--splits", type=_parse_numbers, metavar="N,N", help="default: the data set's official splits, or else 1")
    add("--seeds", type=_parse_numbers, default=[0], metavar="N,N", help="one run for each (default 0)")
    add("--out", type=Path, metavar="DIR", help="for the runs and the table (default: runs/experiment-DATA)")
    add("--score", choices=("test", "val"), default="test", help="the list to tabulate; choose settings with val")
    add(
        "--published",
        type=str.upper,
        choices=list_published_datasets(),
        help="show the published results on this data set",
    )
    add("--json", action="store_true", help="print the results as JSON")
    add("--amp", action="store_true", help="mixed precision: bf16, or fp16 on an older GPU")
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add_kernels_argument(parser)


def _parse_numbers(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} must be whole numbers separated by commas, as in 1,2,3")
    return sorted({int(part) for part in parts})


def run_command(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return the exit status."""
    from fastvar.experiments.variants import create_variants

    settings = [argument for argument in args.words if "=" in argument and not argument.endswith((".yaml", ".yml"))]
    if not (names := [argument for argument in args.words if argument not in settings]):
        raise UserError(f"name a config, or one of the sets: {', '.join(list_experiment_sets())}")
    variants = create_variants(names, settings)

    from fastvar.datasets.demo import get_demo_dataset
    from fastvar.devices.distributed import join_process_group
    from fastvar.devices.selection import disable_malloc_trimming, select_dtype
    from fastvar.experiments.results_table import collect_results, format_markdown
    from fastvar.experiments.runner import list_default_splits, run_trials, validate_splits
    from fastvar.runs.outputs import EXPERIMENT_JSON, EXPERIMENT_TABLE, validate_output_file
    from fastvar.runs.run_directory import resolve_data_path
    from fastvar.training.interrupts import Interrupted
    from fastvar.training.runtime import Runtime
    from fastvar.utils.serialization import write_json, write_text

    disable_malloc_trimming()
    with join_process_group(args.device) as (group, device):
        data = resolve_data_path(args.data or group.run_on_main_process(get_demo_dataset))
        output_directory = (args.out or Path("runs") / f"experiment-{data.stem}").expanduser()
        if output_directory.exists() and not output_directory.is_dir():
            raise UserError(f"{output_directory} is a file; --out must be a directory")
        table_path, json_path = (output_directory / f"results-{args.score}{suffix}" for suffix in (".md", ".json"))
        validate_output_file("--out", table_path, EXPERIMENT_TABLE, [data])
        validate_output_file("--out", json_path, EXPERIMENT_JSON, [data])
        splits = args.splits or list_default_splits(data, variants[0].config.data)
        group.run_on_main_process(lambda: validate_splits(variants, data, splits, needs_validation=args.score == "val"))
        runtime = Runtime(device, select_dtype(device, args.amp), args.kernels, group)
        try:
            trials = run_trials(variants, data, splits, args.seeds, output_directory, runtime)
        except Interrupted as interruption:
            if group.is_main_process:
                print_notice(f"Stopped, and saved in {output_directory}. Run the same command to resume.")
            return interruption.status
    if group.is_main_process:
        results = collect_results(trials, args.score, args.published)
        table = format_markdown(results)
        write_json(json_path, "experiment", results, indent=2)
        write_text(table_path, table)
        print(json.dumps(results) if args.json else table, flush=True)
        print_notice(f"The table is in {table_path}, and as JSON beside it.")
    return 0


if __name__ == "__main__":
    execute_command("experiment", sys.modules[__name__])
