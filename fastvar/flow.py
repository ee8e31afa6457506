"""Write TV-L1 optical flow as denseflow does: DIR/VIDEO/flow_x_00000.jpg, flow_y_00000.jpg, ...

Run again, it skips the videos that are done. Under torchrun, each process takes one shard of them.

example:
  fastvar flow videos.txt --out flow -b=20 -nw=340 -nh=256 -cf
"""

import argparse
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from fastvar.cli import add_kernels_argument, execute_command
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.ranks import get_rank, get_world_size

if TYPE_CHECKING:
    import torch

    from fastvar.denseflow.jobs import ExtractionJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="a video, a frame or video directory, or a .txt list")
    add("-o", "--out", "--o", "--outputDir", type=Path, required=True, metavar="DIR", help="the output directory")
    add(
        "-s",
        "--step",
        "--s",
        type=int,
        default=1,
        metavar="K",
        help="frames apart (1); below 0 runs backward; 0 writes RGB",
    )
    add("-b", "--bound", type=float, default=32, metavar="B", help="displacement limit in pixels (32)")
    add(
        "-nw",
        "--nw",
        "--newWidth",
        dest="width",
        type=int,
        default=0,
        help="resize first; alone, it keeps the aspect ratio",
    )
    add("-nh", "--nh", "--newHeight", dest="height", type=int, default=0, help="the same for the height")
    add("-ns", "--ns", "--newShort", dest="short", type=int, default=0, help="downscale the shorter side to this")
    add("-cf", "--cf", "--classFolder", dest="classes", action="store_true", help="write to DIR/CLASS/VIDEO")
    add("-f", "--force", action="store_true", help="redo videos that are done")
    add("-v", "--verbose", action="store_true", help="print a line for each completed video")
    add("--preview", type=Path, metavar="DIR", help="also write the flow as color-coded videos to this directory")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add_kernels_argument(parser)
    compatibility_group = parser.add_argument_group("accepted so that denseflow's command lines work")
    compatibility_group.add_argument("-a", "--algorithm", choices=["tvl1"])
    compatibility_group.add_argument("-st", "--st", "--saveType", choices=["jpg"])
    compatibility_group.add_argument(
        "-if", "--if", "--inputFrames", action="store_true", help="frame directories are always detected"
    )


def run_command(args: argparse.Namespace) -> int:
    """Extract the flow of `args.inputs`. Return 1 if some videos failed, 2 if all did, else 0."""
    from fastvar.denseflow.jobs import ExtractionSettings, create_jobs
    from fastvar.devices.selection import select_process_device

    settings = ExtractionSettings(args.step, args.bound, args.width, args.height, args.short)
    if args.preview and not args.step:
        raise UserError("--preview shows flow, and --step 0 writes none; omit one of them")
    jobs = create_jobs(
        args.inputs,
        args.out,
        settings,
        use_class_directories=args.classes,
        preview_directory=args.preview,
        force=args.force,
    )
    _validate_outputs(args, jobs)
    rank, world_size = get_rank(), get_world_size()
    jobs = jobs[rank::world_size]
    pending_jobs = [job for job in jobs if not job.is_done()]

    start_time = time.perf_counter()
    output_count, failed_count = _run_jobs(
        pending_jobs, select_process_device(args.device, can_share_gpu=True), args, is_quiet=rank > 0
    )
    rate, unit = output_count / (time.perf_counter() - start_time), "fields" if args.step else "frames"
    print(
        f"{output_count:,} {unit} of {len(pending_jobs) - failed_count:,} videos written to {args.out} "
        f"({rate:,.0f} a second); {len(jobs) - len(pending_jobs):,} done before, {failed_count:,} failed"
    )
    if world_size > 1 or not failed_count:
        return 0  # torchrun kills the remaining processes when one exits with another status
    return 2 if failed_count == len(jobs) else 1


def _validate_outputs(args: argparse.Namespace, jobs: list["ExtractionJob"]) -> None:
    """Raise `UserError` if `--out` is inside a run, or if a preview would replace an input or another kind of file."""
    from fastvar.denseflow.jobs import PREVIEW_NAME_PATTERN
    from fastvar.runs.outputs import OutputKind, validate_output_file, validate_outside_runs

    validate_outside_runs("--out", args.out)
    inputs = [job.source for job in jobs if job.source.is_symlink() or PREVIEW_NAME_PATTERN.search(job.source.name)]
    for job in jobs:
        if job.preview_path:
            validate_output_file("--preview", job.preview_path, OutputKind("a flow preview", rb".{4}ftyp"), inputs)


def _run_jobs(
    jobs: list["ExtractionJob"], device: "torch.device", args: argparse.Namespace, is_quiet: bool
) -> tuple[int, int]:
    """Run `jobs` with a progress display. Return the number of fields written and of videos that failed."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from fastvar.denseflow.extraction import extract_flow

    args.out.mkdir(parents=True, exist_ok=True)
    output_count = failed_count = 0
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    shows_bar = sys.stderr.isatty() and not is_quiet
    with ExitStack() as stack:
        progress = stack.enter_context(
            Progress(*columns, console=Console(stderr=True), transient=True, disable=not shows_bar)
        )
        task_id = progress.add_task("Videos", total=len(jobs))
        results = extract_flow(jobs, device, lambda fraction: progress.advance(task_id, fraction))
        for completed_count, result in enumerate(stack.enter_context(closing(results)), 1):
            output_count, failed_count = output_count + result.output_count, failed_count + result.has_failed
            if result.message:
                print_notice(f"{'Failed: ' * result.has_failed}{result.job.source}: {result.message}")
            # A log file gets about a hundred lines instead of the progress bar.
            if args.verbose or (not shows_bar and not is_quiet and completed_count % (len(jobs) // 100 + 1) == 0):
                print_notice(f"[{completed_count}/{len(jobs)}] {result.job.source}: {result.output_count} written")
    return output_count, failed_count


if __name__ == "__main__":
    execute_command("flow", sys.modules[__name__])
