"""Writes a trained model as ONNX, with its class names and preprocessing in the file's metadata.

examples:
  fastvar export runs/my_run --preprocess --out model.onnx     takes uint8 frames of any size
  fastvar export runs/my_run --out model.onnx                  takes batches of preprocessed clips
  fastvar export runs/two_streams --stream rgb --out rgb.onnx
"""

import argparse
import sys
from pathlib import Path

from fastvar.cli import add_kernels_argument, execute_command
from fastvar.utils.console import print_notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="a run directory, or its model.safetensors")
    parser.add_argument("--out", type=Path, metavar="FILE", required=True, help="the ONNX file to write")
    parser.add_argument("--preprocess", action="store_true", help="one input: a video's uint8 RGB frames [T,H,W,3]")
    parser.add_argument("--stream", metavar="NAME", help="export one stream alone; rgb needs no optical flow")
    parser.add_argument("--novelty", action="store_true", help="add the output novelty: above 1 is unfamiliar footage")
    add_kernels_argument(parser)


def run_command(args: argparse.Namespace) -> int:
    """Run the command with the parsed `args`, and return the exit status."""
    from fastvar.inference.onnx_export.model_file import export_clip_model, export_frame_model
    from fastvar.inference.onnx_export.rgb_streams import select_rgb_streams
    from fastvar.inference.recognizer import select_stream
    from fastvar.runs.model_file import load_model
    from fastvar.runs.outputs import ONNX_MODEL, validate_output_file

    validate_output_file("--out", args.out, ONNX_MODEL)
    stored_model = select_stream(load_model(args.run, kernels="reference"), args.stream)
    if args.preprocess:
        rgb_model, omitted_names = select_rgb_streams(stored_model)
        export_frame_model(rgb_model, args.out, args.novelty, omitted_names)
    else:
        print_notice("Tracing the model, which can take a minute.")
        export_clip_model(stored_model, args.out, args.novelty)
    print(args.out)
    return 0


if __name__ == "__main__":
    execute_command("export", sys.modules[__name__])
