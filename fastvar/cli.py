"""What all commands share: `fastvar NAME`, help, and the exit status for errors.

A command is a module with a docstring (its help), `add_arguments(parser)` and `run_command(args) -> exit status`.
It imports heavy libraries inside `run_command`, so that `--help` starts quickly.
"""

import argparse
import atexit
import gc
import io
import os
import signal
import stat
import sys
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn, TextIO

from fastvar.utils.console import print_notice
from fastvar.utils.dependencies import get_installed_version
from fastvar.utils.errors import UserError

COMMANDS = {
    "train": "train a model on labeled videos, then evaluate it",
    "evaluate": "score a trained model on a test list",
    "predict": "classify the action in new videos",
    "experiment": "train several configs over splits and seeds, and tabulate them",
    "scan": "summarize a data set and its problems",
    "flow": "write TV-L1 optical flow as denseflow does",
    "prepare": "fill the cache ahead of training",
    "report": "write one HTML page about one or more runs",
    "export": "write a trained model as ONNX",
    "check": "check every kernel against its reference on this machine",
}


def add_timeline_arguments(parser: argparse.ArgumentParser, summary: str) -> argparse._ArgumentGroup:
    """Add `--timeline`, whose help is `summary`, and its options to `parser`. Return their group."""
    group = parser.add_argument_group("long recordings")
    add = group.add_argument
    add("--timeline", action="store_true", help=summary)
    add("--window", type=float, metavar="SECONDS", help="default: fitted, or as long as the training clips")
    add("--step", type=float, metavar="SECONDS", help="between windows (default: at most half a window)")
    add("--threshold", type=float, metavar="P", help="minimum probability of a label (default: fitted, or 0.5)")
    return group


def add_kernels_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--kernels`, which `execute_command` applies, to `parser`."""
    parser.add_argument(
        "--kernels", choices=("fused", "reference"), default="fused", help="reference: only PyTorch's operators"
    )


def create_command_parser(name: str, command: ModuleType) -> argparse.ArgumentParser:
    """Return the argument parser of `fastvar NAME`, where `command` is the module of `name`."""
    parser = argparse.ArgumentParser(
        prog=f"fastvar {name}", description=command.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    command.add_arguments(parser)
    return parser


class _Pipe(io.FileIO):
    """A standard stream whose reader, such as `head`, may exit first. Further output is then discarded."""

    stops_command = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            if self.stops_command:
                self.stops_command = False
                sys.exit(128 + signal.SIGPIPE)
            return len(data)


def _wrap_pipe(stream: TextIO, stops_command: bool = False) -> TextIO:
    """Return the standard `stream`, or a replacement that survives its reader if it is a pipe."""
    if stream is None or stream not in (sys.__stdout__, sys.__stderr__):
        return stream
    if not stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
        return stream
    pipe = _Pipe(stream.fileno(), "w", closefd=False)
    pipe.stops_command = stops_command
    return io.TextIOWrapper(io.BufferedWriter(pipe), stream.encoding, stream.errors, line_buffering=True)


def execute_command(name: str, command: ModuleType, argv: list[str] | None = None) -> NoReturn:
    """Run the module `command` with `argv`, and exit with its status, or with 2 after a UserError."""
    parser = create_command_parser(name, command)
    # The other commands write files, which must not depend on who reads their output.
    sys.stdout, sys.stderr = _wrap_pipe(sys.stdout, stops_command=name == "predict"), _wrap_pipe(sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot encode must not end a run
    atexit.register(gc.freeze)  # or Python would search all of PyTorch's objects for cycles at exit
    try:
        args = parser.parse_intermixed_args(argv)
        if getattr(args, "kernels", None) == "reference":
            from fastvar.ops.dispatch import disable_kernels

            disable_kernels()
        sys.exit(command.run_command(args))
    except (UserError, OSError) as error:
        print_notice(f"fastvar {name}: error: {error}")
        sys.exit(2)
    except RuntimeError as error:
        if "torch" not in sys.modules or not isinstance(error, sys.modules["torch"].OutOfMemoryError):
            raise
        print_notice(
            f"fastvar {name}: error: the GPU is out of memory. Stop other programs on it (see nvidia-smi), or use "
            f"--device cpu. PyTorch reports: {error}"
        )
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def main(argv: list[str] | None = None) -> NoReturn:
    """Run `fastvar COMMAND ...`. `argv` excludes the program name, and defaults to the command line."""
    argv = sys.argv[1:] if argv is None else argv
    summary_text = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    example = "fastvar train --amp --data my_videos"
    parser = argparse.ArgumentParser(
        prog="fastvar",
        description=f"Fast video action recognition.\n\n{summary_text}\n\nexample:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    version = get_installed_version("fastvar") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"fastvar {version}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above; each has --help")
    name = parser.parse_args(argv[:1]).command
    execute_command(name, import_module(f"fastvar.{name}"), argv[1:])
