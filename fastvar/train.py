"""Trains an action recognizer on labelled videos, then evaluates it. Run the same command again to resume.

examples:
  fastvar train --amp                                 a demo on generated videos
  fastvar train --amp --data my_videos --out runs/mine
  fastvar train --amp --config htsnet --data UCF101 model.backbone=resnet18 flow.train.epochs=30
  fastvar train --fuse runs/rgb runs/flow --out runs/both
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from fastvar.cli import add_kernels_argument, execute_command
from fastvar.utils.errors import UserError
from fastvar.utils.ranks import is_distributed_launch

if TYPE_CHECKING:
    from fastvar.runs.run_directory import RunDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="settings, such as train.lr=0.01 or rgb.data.segments=8")
    add("--config", metavar="NAME|FILE", help="default, demo, mcn, flow, htsnet, mdf, an ablation, or a YAML file")
    add("--data", type=Path, metavar="PATH", help="the labelled videos; without it, a generated demo set")
    add("--split", type=int, default=1, metavar="N", help="which of the data set's official splits (default 1)")
    add("--out", type=Path, metavar="RUN", help="the run directory (default: under runs/, named after the settings)")
    add("--amp", action="store_true", help="mixed precision: bf16, or fp16 on an older GPU")
    add("--epochs", type=int, metavar="N", help="short for train.epochs=N; more than before extends a run")
    add("--seed", type=int, metavar="N", help="for weights, order and augmentation; the split does not depend on it")
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--gpus", type=int, metavar="N", help="train on N GPUs of this machine, through torchrun")
    add_kernels_argument(parser)
    add("--profile", action="store_true", help="first write a trace, and print a step's time by phase and operation")
    add("--fuse", nargs="+", metavar="RUN", help="fuse the streams of trained runs, without training")


def run_command(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return the exit status."""
    from fastvar.recipes.config import load_config

    if args.fuse:
        return _run_fusion(args)
    args.config = args.config or ("default" if args.data else "demo")
    flags = [
        f"{key}={value}" for key, value in (("train.epochs", args.epochs), ("seed", args.seed)) if value is not None
    ]
    overrides = [*args.overrides, *flags]
    load_config(args.config, overrides)  # an invalid setting is reported before anything is started
    if args.gpus not in (None, 1) and not is_distributed_launch():
        return _launch_processes(args)

    from fastvar.api.training import train_run
    from fastvar.devices.distributed import join_process_group
    from fastvar.devices.selection import disable_malloc_trimming, select_dtype
    from fastvar.training.interrupts import Interrupted
    from fastvar.training.runtime import Runtime

    disable_malloc_trimming()
    with join_process_group(args.device or ("cuda" if args.gpus else None)) as (group, device):
        runtime = Runtime(device, select_dtype(device, args.amp), args.kernels, group)
        try:
            run_directory, has_trained = train_run(
                args.data,
                args.out,
                args.config,
                overrides,
                runtime,
                split=args.split,
                amp=args.amp,
                profile=args.profile,
            )
        except Interrupted as interruption:
            return interruption.status
    if group.is_main_process:
        _print_results(run_directory, rewrite_report=has_trained)
    return 0


def _run_fusion(args: argparse.Namespace) -> int:
    from fastvar.recipes.config import parse_fusion_config
    from fastvar.runs.run_directory import RunDirectory
    from fastvar.training.run_fusion import fuse_runs

    if given_options := [
        name for name in ("config", "data", "epochs", "seed", "gpus") if getattr(args, name) is not None
    ]:
        raise UserError(f"--fuse takes everything from its runs, so leave out --{given_options[0]}")
    # argparse gives --fuse the settings that directly follow its runs.
    settings = [argument for argument in args.fuse if "=" in argument and not Path(argument).expanduser().exists()]
    fusion = parse_fusion_config([*settings, *args.overrides])
    if not (sources := [RunDirectory(argument) for argument in args.fuse if argument not in settings]):
        raise UserError("--fuse needs the run directories to fuse")
    run_directory = RunDirectory(args.out or Path("runs") / "+".join(source.path.resolve().name for source in sources))
    fuse_runs(sources, run_directory, fusion)
    _print_results(run_directory, rewrite_report=True)
    return 0


def _print_results(run_directory: "RunDirectory", rewrite_report: bool) -> None:
    from fastvar.api.training import update_report
    from fastvar.metrics.classification import format_metrics
    from fastvar.metrics.temporal import format_timeline_metrics

    summary = run_directory.read_summary()
    if "timeline" in summary:
        print(f"{format_timeline_metrics(summary['timeline'])}\n\nThe labeled ranges, classified as clips:")
    print(format_metrics(summary))
    print(
        f"{'training speed':<21}{summary['videos_per_second']:.1f} videos/s\n{'run':<21}{run_directory.path}",
        flush=True,
    )
    update_report(run_directory, rewrite_report)
    print(f"{'report':<21}{run_directory.report}")


def _launch_processes(args: argparse.Namespace) -> int:
    from fastvar.devices.launcher import launch_torchrun
    from fastvar.devices.selection import validate_gpu_count

    if args.gpus < 1:
        raise UserError(f"--gpus must be at least 1, not {args.gpus}")
    if args.device != "cpu":
        validate_gpu_count(args.gpus)
    options = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in vars(args).items()
        if name not in ("overrides", "gpus") and value is not None and value is not False
    ]
    return launch_torchrun("fastvar.train", [*options, *args.overrides], args.gpus)


if __name__ == "__main__":
    execute_command("train", sys.modules[__name__])
