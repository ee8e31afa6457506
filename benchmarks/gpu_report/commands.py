"""Stages that run fastvar's commands as a user does. The training runs start from empty caches."""

import os
import re
import subprocess
import sys
import time

from benchmarks.gpu_report.utilization import average_utilization, get_gpu_uuid, sample_utilization
from benchmarks.gpu_report.worker import StageSkipped
from benchmarks.result_files import ROOT, read_json
from benchmarks.videos import find_ucf10
from fastvar.recipes.config import load_config
from fastvar.runs.model_file import build_stream
from fastvar.utils.errors import UserError

CACHE_VARIABLES = ("FASTVAR_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
TINY_SETTINGS = ["model.pretrained=false", "model.width=0.125", "data.segments=2", "data.crop=32", "train.epochs=1"]
MIN_DEMO_TOP1 = 0.9
SUMMARY_KEYS = ("top1", "top1_interval", "videos", "seconds", "epochs", "first_step_seconds", "host_seconds_per_step")


def run_logged(arguments, **options):
    """Run `python -m arguments`, print its output with timestamps, and return (seconds since its start, line) pairs."""
    start, lines = time.monotonic(), []
    command = [sys.executable, "-u", "-m", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options) as process:
        for line in process.stdout:
            lines.append((time.monotonic() - start, line.rstrip()))
            print("{:6.1f} {}".format(*lines[-1]))
    if process.returncode:
        raise RuntimeError(f"{arguments[0]} ended with status {process.returncode}: {lines[-1][1] if lines else ''}")
    return lines


def measure_cold_training(context, options, min_top1=0.0):
    """Measure `python -m fastvar.train --amp` with `options`, whose test top-1 accuracy must reach `min_top1`."""
    directory = context.work_directory / context.name
    environment = os.environ | {name: str(directory / name.lower()) for name in CACHE_VARIABLES}
    arguments = ["fastvar.train", "--amp", "--out", str(directory / "run"), *options, *TINY_SETTINGS * context.tiny]
    gpu_uuid = get_gpu_uuid()
    context.wait_for_turn()

    with context.measure("run") as values:
        start = time.monotonic()
        with sample_utilization(gpu_uuid) as samples:
            lines = run_logged(arguments, env=environment)
        values["wall_seconds"] = time.monotonic() - start
        summary = read_json(directory / "run" / "summary.json")
        values |= {key: summary.get(key) for key in SUMMARY_KEYS}
        phase_seconds = summary["seconds"]
        values["gpu_busy"] = phase_seconds["steps"] / sum(phase_seconds[key] for key in ("steps", "data", "validation"))
        # From the first step to the end of the last epoch, so validation and checkpoints count too.
        training_start = values["first_step_seconds"] or 0
        training_end = max(seconds for seconds, line in lines if re.search(r"epoch \d+/\d+", line))
        values |= average_utilization([s for s in samples if training_start <= s.time - start <= training_end])
        print("GPU utilization:", *(f"{sample.time - start:.1f}s:{sample.gpu_busy:.0%}" for sample in samples[::3]))
        assert context.tiny or summary["top1"] >= min_top1, f"top-1 is {summary['top1']:.1%}, below {min_top1:.0%}"


def require_ucf10():
    if (directory := find_ucf10()) is None:
        raise StageSkipped("FASTVAR_TEST_DATA has no ucf10 directory")
    return directory


def load_default_backbones():
    """Load the default recipe's pretrained weights. Unless HF_HUB_OFFLINE is set, this downloads the missing ones."""
    for name, stream in load_config("default", ["data.crop=96"]).streams.items():
        build_stream(stream.model, stream.data, 2, name=name)


def measure_default_recipe(context):
    options = ["--data", str(require_ucf10())]
    if context.tiny:
        return measure_cold_training(context, [*options, "--config", "mcn"])
    try:
        load_default_backbones()
    except UserError:
        context.update(case="light recipe, random weights")
        return measure_cold_training(context, [*options, "--config", "light", "model.pretrained=false"])
    return measure_cold_training(context, options, min_top1=0.5)  # chance is 0.1


def measure_demo(context):
    measure_cold_training(context, [], MIN_DEMO_TOP1)


def measure_mcn_start(context):
    """One epoch of the paper's MCN, for the time to its first step."""
    options = ["--data", str(require_ucf10()), "--config", "mcn", "model.pretrained=false", "train.epochs=1"]
    measure_cold_training(context, options)


def run_check(context):
    context.wait_for_turn()
    with context.measure("run") as values:
        values["wall_seconds"] = run_logged(["fastvar.check"])[-1][0]


def run_gpu_tests(context):
    context.wait_for_turn()
    with context.measure("run") as values:
        selection = ["tests/test_imports.py"] if context.tiny else ["-m", "gpu"]
        lines = run_logged(["pytest", "-q", *selection], cwd=ROOT, env=os.environ | {"FASTVAR_REQUIRE_GPU": "1"})
        values["summary"] = lines[-1][1]
