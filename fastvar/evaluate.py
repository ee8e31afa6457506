"""Scores a trained model on its run's test list, or on other labelled videos, whose classes are matched by name.

examples:
  fastvar evaluate runs/mine
  fastvar evaluate runs/mine --data new_videos --json
  fastvar evaluate runs/mine --timeline --data recordings.csv
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from fastvar.cli import add_kernels_argument, add_timeline_arguments, execute_command
from fastvar.utils.console import escape_text, print_notice
from fastvar.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run directory, or its model.safetensors")
    add("overrides", nargs="*", metavar="key=value", help="how --data is read: data.root, data.columns.label, ...")
    add("--data", type=Path, metavar="PATH", help="other videos: their test list if they have one, else all")
    add("--split", type=int, metavar="N", help="which official split's test list (default: the run's)")
    add("--json", action="store_true", help="print the metrics as JSON")
    add("--scores", type=Path, metavar="FILE", help="where per-video scores go, as JSON (default: in RUN/scores)")
    add("--amp", action="store_true", help="mixed precision: faster, with slightly different scores")
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add_kernels_argument(parser)
    add_timeline_arguments(parser, "score the timelines of whole recordings, and not each labeled clip")


def run_command(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return the exit status."""
    from fastvar.api.evaluation import find_model_run, run_evaluation, select_timeline_options
    from fastvar.devices.distributed import join_process_group
    from fastvar.devices.selection import disable_malloc_trimming, select_dtype
    from fastvar.inference.evaluation import get_scores_filename
    from fastvar.ops.tuning.warmup import start_compilation
    from fastvar.runs.model_file import load_model
    from fastvar.runs.outputs import SCORES, validate_output_file
    from fastvar.runs.run_directory import resolve_data_path
    from fastvar.utils.serialization import resolve_model_file

    options = select_timeline_options(args.timeline, args.window, args.step, args.threshold)
    disable_malloc_trimming()
    data = args.data and resolve_data_path(args.data)
    model_path = resolve_model_file(args.run)
    run_directory = find_model_run(model_path)
    inputs = [model_path, *run_directory.get_reserved_paths(), *([data] if data else [])]
    if args.scores:
        validate_output_file("--scores", args.scores, SCORES, inputs)
    with join_process_group(args.device) as (group, device):
        dtype = select_dtype(device, args.amp)
        start_compilation(device, dtype)
        model = load_model(model_path, device, args.kernels)
        metrics, write_scores = run_evaluation(
            model, run_directory, data, args.split, args.overrides, options, dtype, group
        )
    if not group.is_main_process:
        return 0
    print(json.dumps(metrics) if args.json else _format_results(metrics, args.timeline), flush=True)
    if args.scores or run_directory.path.is_dir():
        filename = "timeline-" * args.timeline + get_scores_filename(data, args.split, args.overrides)
        scores_path = args.scores or run_directory.scores_directory / filename
        try:
            validate_output_file("--scores", scores_path, SCORES, inputs)
            write_scores(scores_path)
            print_notice(f"Per-video scores are in {scores_path}.")
        except (OSError, UserError) as error:
            if args.scores:
                raise
            print_notice(f"Per-video scores were not saved ({error}); choose a file for them with --scores.")
    return 0


def _format_results(metrics: dict[str, Any], is_timeline: bool) -> str:
    from fastvar.metrics.classification import format_exclusions, format_metrics
    from fastvar.metrics.temporal import format_event_table, format_timeline_metrics

    if is_timeline:
        return "\n".join(
            [format_event_table(metrics), "", format_timeline_metrics(metrics), *format_exclusions(metrics)]
        )
    return f"{_format_class_table(metrics)}\n\n{format_metrics(metrics)}"


def _format_class_table(metrics: dict[str, Any]) -> str:
    width = max(len(name) for name in ("class", *map(escape_text, metrics["per_class"])))
    lines = [f"{'class':<{width}}  videos  precision  recall"]
    for name, class_metrics in metrics["per_class"].items():
        precision, recall = (
            "-" if class_metrics[key] is None else f"{class_metrics[key]:.1%}" for key in ("precision", "recall")
        )
        lines.append(f"{escape_text(name):<{width}}  {class_metrics['videos']:>6}  {precision:>9}  {recall:>6}")
    return "\n".join(lines)


if __name__ == "__main__":
    execute_command("evaluate", sys.modules[__name__])
