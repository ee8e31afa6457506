"""Names the action in new videos.

Give files, directories or quoted globs. An unreadable video is reported, the others are still processed, and the
exit status is then 1.

examples:
  fastvar predict runs/my_run clip.mp4
  fastvar predict runs/my_run footage/ --csv > labels.csv
  fastvar predict runs/my_run match.mp4 --timeline --vtt > match.vtt
  fastvar predict runs/my_run rtsp://camera.local/stream /dev/video0 --live --json
"""

import argparse
import glob
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from fastvar.cli import add_kernels_argument, add_timeline_arguments, execute_command
from fastvar.live.address import STANDARD_INPUT, is_url, parse_addresses, redact_url
from fastvar.structures.samples import Problem
from fastvar.utils.console import escape_text, print_notice
from fastvar.utils.errors import UserError, VideoError

if TYPE_CHECKING:
    from fastvar.inference.recognizer import Recognizer
    from fastvar.reporting.predictions import Timeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="a run directory, or its model.safetensors")
    parser.add_argument(
        "videos", metavar="VIDEO", nargs="+", help="a video, a directory of videos or frames, or a glob"
    )
    parser.add_argument("--stream", metavar="NAME", help="use one stream alone; rgb needs no optical flow")
    parser.add_argument("--no-abstain", action="store_true", help="also label footage unlike anything in training")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--amp", action="store_true", help="compute in half precision: faster, slightly less exact")
    add_kernels_argument(parser)
    parser.set_defaults(format="table")
    formats = parser.add_argument_group("output (default: a table)").add_mutually_exclusive_group()
    for name, summary in (
        ("json", "one JSON line a video, or an event"),
        ("csv", "one row a video, a segment or an event"),
        ("vtt", "WebVTT subtitles of one video's timeline"),
    ):
        formats.add_argument(f"--{name}", dest="format", action="store_const", const=name, help=summary)
    timeline = add_timeline_arguments(parser, "find what happens when, with a sliding window")
    timeline.add_argument(
        "--live", action="store_true", help="print events as they start and end; a VIDEO is -, a camera or an address"
    )
    timeline.add_argument("--annotate", type=Path, metavar="FILE", help="also write the video with its labels on it")


def run_command(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return the exit status."""
    if is_url(args.run):
        raise UserError(f"RUN must be a run directory or a model file, not {redact_url(args.run)}")
    if args.live:
        return _detect_live_events(args)
    for argument in args.videos:
        if (argument == STANDARD_INPUT or is_url(argument)) and not Path(argument).exists():
            raise UserError(f"{redact_url(argument)} is a live source, and needs --live")
    from fastvar.inference.timeline_model import create_timeline_model
    from fastvar.reporting.predictions import PredictionWriter, TimelineWriter

    entries = [entry for argument in args.videos for entry in _expand_argument(argument)]
    paths = [entry for entry in entries if isinstance(entry, str)]
    problems = [entry for entry in entries if isinstance(entry, Problem)]
    if not paths:
        raise UserError("; ".join(f"{problem.path}: {problem.reason}" for problem in problems))
    _validate_options(args, len(paths))
    model = _load_model(args)
    results = _iterate_timelines(model, paths, args) if args.timeline else model.predict_many(paths)
    has_reasons = model.can_abstain
    if args.timeline:
        has_reasons = create_timeline_model(model.stored_model, args.window)[1].has_reasons
    writer = (TimelineWriter if args.timeline else PredictionWriter)(args.format, model.classes, has_reasons)
    failure_count = 0
    for source in (problems, results):
        for result in source:
            if isinstance(result, Problem):
                failure_count += 1
                print_notice(escape_text(f"Skipped {result.path}: {result.reason}"))
            else:
                writer.write(result)
    return 1 if failure_count else 0


def _load_model(args: argparse.Namespace) -> "Recognizer":
    from fastvar.devices.selection import disable_malloc_trimming, select_device, select_dtype
    from fastvar.inference.recognizer import load
    from fastvar.ops.tuning.warmup import start_compilation

    disable_malloc_trimming()
    device = select_device(args.device)
    start_compilation(device, select_dtype(device, args.amp))
    return load(args.run, device, stream=args.stream, amp=args.amp, kernels=args.kernels, abstain=not args.no_abstain)


def _detect_live_events(args: argparse.Namespace) -> int:
    """Print the events of the live sources until they end or a signal arrives, and return the exit status."""
    for option, is_given in (
        ("--timeline", args.timeline),
        ("--annotate", args.annotate),
        ("--vtt", args.format == "vtt"),
    ):
        if is_given:
            raise UserError(f"{option} is for recordings, and cannot be combined with --live")
    addresses = parse_addresses(args.videos)
    from fastvar.live.monitor import LiveMonitor
    from fastvar.live.shutdown import StopRequest
    from fastvar.reporting.predictions import EventWriter

    scorer = _load_model(args).create_window_scorer(args.window, args.step, args.threshold)
    monitor, writer = LiveMonitor(scorer, addresses), EventWriter(args.format, scorer.settings.classes)
    with StopRequest() as stop_request, closing(monitor.iter_events(stop_request.is_set)) as events:
        for event in events:
            writer.write(event)
    return 128 + stop_request.signal_number if stop_request.signal_number else int(monitor.has_failures)


def _expand_argument(argument: str) -> list[str | Problem]:
    """Return the videos that `argument` names. An existing path is never treated as a glob."""
    from fastvar.datasets.layouts.directory_tree import is_video

    path = Path(argument).expanduser()
    if argument and path.exists():
        return _list_directory(path) if path.is_dir() else [str(path) if argument.startswith("~") else argument]
    matches = sorted(glob.glob(str(path), recursive=True)) if argument else []  # noqa: PTH207 (may be absolute)
    files = [match for match in matches if is_video(match) and not Path(match).is_dir()]
    nested = [
        entry for match in matches if Path(match).is_dir() for entry in _list_directory(Path(match), optional=True)
    ]
    missing = Problem(argument, "no such file or directory, and no video matches it as a pattern")
    return list(dict.fromkeys([*files, *nested])) or [missing]


def _list_directory(directory: Path, optional: bool = False) -> list[str | Problem]:
    from fastvar.datasets.layouts.directory_tree import scan_directory
    from fastvar.video.frame_directory import list_frames

    try:
        tree = scan_directory(directory)
        if not tree.has_clips and not tree.unreadable:
            list_frames(directory)
            return [str(directory)]
    except OSError as error:
        return [Problem(str(directory), error.strerror or str(error))]
    except VideoError:
        return [] if optional else [Problem(str(directory), "this directory holds no videos and no numbered frames")]
    return [*(str(tree.get_path(parts)) for parts in sorted(tree.videos + tree.frame_directories)), *tree.unreadable]


def _validate_options(args: argparse.Namespace, video_count: int) -> None:
    from fastvar.runs.outputs import validate_output_file

    given_options = [
        f"--{name}" for name in ("window", "step", "threshold", "annotate") if getattr(args, name) is not None
    ]
    given_options += ["--vtt"] if args.format == "vtt" else []
    if given_options and not args.timeline:
        raise UserError(f"{given_options[0]} needs --timeline")
    if video_count > 1 and (
        single_video_options := [option for option in given_options if option in ("--annotate", "--vtt")]
    ):
        raise UserError(
            f"{single_video_options[0]} describes one video, and {video_count} were given; run it once for each"
        )
    if args.annotate and args.annotate.suffix.lower() not in (".mp4", ".mkv", ".mov"):
        raise UserError(f"--annotate {args.annotate}: the name must end in .mp4, .mkv or .mov")
    if args.annotate:
        validate_output_file("--annotate", args.annotate, kind=None)


def _iterate_timelines(
    model: "Recognizer", paths: list[str], args: argparse.Namespace
) -> Iterator["Timeline | Problem"]:
    from fastvar.reporting.annotated_video import write_annotated_video
    from fastvar.reporting.predictions import Timeline

    for path in paths:
        try:
            segments = model.timeline(path, args.window, args.step, args.threshold)
            yield Timeline(path, segments)
            if args.annotate:
                write_annotated_video(Path(path), segments, args.annotate, model.directory_fps)
                print_notice(f"Wrote {args.annotate}")
        except VideoError as error:
            yield Problem(path, error.reason)


if __name__ == "__main__":
    execute_command("predict", sys.modules[__name__])
