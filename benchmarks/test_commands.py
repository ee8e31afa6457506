"""Every command and public function, in CPU seconds from the start of its interpreter, beside a lower bound.

The lower bound is a script that does only what any implementation must: import PyTorch, decode, or run the model.
"""

import os
import resource
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import fastvar
from fastvar.cli import COMMANDS
from tests.tiny_runs import TINY_ARGUMENTS
from tests.videos import make_moving_frames, write_video

ROOT = Path(__file__).parents[1]
SLOW = pytest.mark.slow


@dataclass(frozen=True)
class InputSize:
    name: str
    videos: int  # of each of three classes
    frames: int
    frame_size: tuple[int, int]
    settings: tuple[str, ...]


SMALL = InputSize("small", 5, 21, (88, 56), (*TINY_ARGUMENTS, "data.test_views=1", "train.epochs=1"))
# The paper's MCN on ResNet-18, at its own size. It is timed, not trained well, so its weights may be random.
LARGE = InputSize(
    "large",
    5,
    75,
    (854, 480),
    ("--device", "cpu", "model.backbone=resnet18", "model.pretrained=false", "train.epochs=1", "train.batch_size=4"),
)

DECODE = """
import av, glob
for path in glob.glob({!r}):
    with av.open(path) as video:
        video.streams.video[0].thread_count = 1
        for frame in video.decode(video=0):
            pass
"""
FORWARD = """
from fastvar.runs.model_file import load_model
import torch
stream = load_model("run").streams["rgb"]
clip = torch.randn(1, stream.data.segments, 3, stream.data.crop, stream.data.crop)
with torch.no_grad():
    for _ in range({}):
        stream.network(clip)
"""
ONE, ALL = "videos/a/0.mp4", "videos/*/*.mp4"
TORCH = "import torch\n"


class Workspace:
    """A directory with `videos` and a `run` that was trained on them."""

    def __init__(self, directory, size):
        self.directory, self.size, self._lower_bounds = directory, size, {}
        for label, name in enumerate("abc"):
            frames = make_moving_frames(size.frames, size.frame_size, label)
            for index in range(size.videos):
                write_video(directory / "videos" / name / f"{index}.mp4", frames + index, preset="superfast", crf=23)
        self.measure_cpu_seconds(
            "-m", "fastvar.train", "--config", "mcn", "--data", "videos", "--out", "run", *size.settings
        )

    def measure_cpu_seconds(self, *arguments, cache="cache"):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "FASTVAR_CACHE": cache}
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        process = subprocess.run([sys.executable, *arguments], cwd=self.directory, env=environment, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        assert process.returncode == 0, process.stderr.decode()
        return after.ru_utime - before.ru_utime + after.ru_stime - before.ru_stime

    def measure_lower_bound(self, script):
        if script not in self._lower_bounds:
            # A lower bound excludes the interpreter's shutdown.
            self._lower_bounds[script] = self.measure_cpu_seconds("-c", script + "\nimport os; os._exit(0)")
        return self._lower_bounds[script]


@pytest.fixture(scope="module", params=[SMALL, pytest.param(LARGE, marks=SLOW)], ids=lambda size: size.name)
def workspace(request, tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("commands"), request.param)


@pytest.fixture
def time_process(benchmark, record_case, workspace):
    def run(name, arguments, bound_name, bound_script, cache="cache"):
        seconds = benchmark.pedantic(workspace.measure_cpu_seconds, arguments, {"cache": cache}, rounds=1)
        lower_bound = workspace.measure_lower_bound(bound_script), bound_name
        record_case(f"{name}, {workspace.size.name}", {"fastvar": [seconds]}, lower_bound=lower_bound)

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_help(time_process, workspace, name):
    if workspace.size is LARGE:
        pytest.skip("help has one size")
    time_process(f"{name} --help", ("-m", f"fastvar.{name}", "--help"), "Python", "")


# The command, its lower bound's name and script, and whether the cache starts empty.
COMMAND_CASES = {
    "scan": ("scan videos", "decoding", DECODE.format(ALL), True),
    "scan again": ("scan videos", "import numpy", "import numpy", False),
    "prepare": ("prepare videos --config run/config.yaml", "torch, decoding", TORCH + DECODE.format(ALL), False),
    "flow": (f"flow {ONE} --out flow -ns 256", "torch, decoding", TORCH + DECODE.format(ONE), False),
    "predict": (f"predict run {ONE}", "the model", FORWARD.format(1), False),
    "predict a directory": ("predict run videos/a", "the model", FORWARD.format("len(glob.glob('videos/a/*'))"), False),
    "evaluate": ("evaluate run", "the model", FORWARD.format("json.load(open('run/summary.json'))['videos']"), False),
    "report": ("report run", "the libraries", TORCH + "import av, jinja2, matplotlib.figure", False),
    "export": ("export run --out model.onnx", "the libraries", TORCH + "import onnxscript, torch._dynamo", False),
    "check": ("check", "the libraries", TORCH + "import av, nvidia.dali", False),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[SLOW] if name in ("export", "check") else []) for name in COMMAND_CASES]
)
def test_command(time_process, name):
    command, bound_name, script, cold = COMMAND_CASES[name]
    script = "import glob, json\n" + script if "the model" in bound_name else script
    time_process(name, ("-m", "fastvar", *command.split()), bound_name, script, cache="empty" if cold else "cache")


@SLOW
def test_experiment(time_process, workspace):
    """Against the same training by `fastvar train`, and then again with nothing left to do."""
    options = ["--data", "videos", *workspace.size.settings]
    train = f"from fastvar.cli import main; main({['train', '--config', 'mcn', '--out', 'alone', *options]})"
    time_process("experiment", ("-m", "fastvar.experiment", "mcn", "--out", "experiment", *options), "train", train)


@SLOW
def test_finished_experiment(time_process, workspace):
    command = ("-m", "fastvar.experiment", "mcn", "--out", "experiment", "--data", "videos", *workspace.size.settings)
    workspace.measure_cpu_seconds(*command)
    time_process("experiment again", command, "import torch", TORCH)


def create_function_cases(size):
    """Return, by function name, a script, and its lower bound's name and script."""
    width, height = size.frame_size
    gray_frames = f"x = torch.rand({size.frames // 8}, {height}, {width}).mul(255).byte()\n"
    side = height // 8
    maps = f"x = torch.randn(2, 17, {side}, {side}, 96).movedim(-1, 1).requires_grad_()\n"
    width_factor = 0.125 if size is SMALL else 1
    with torch.device("meta"):
        weights = sum(parameter.numel() for parameter in fastvar.create_model("mdf", width=width_factor).parameters())
    return {
        "load, predict": (f"fastvar.load('run').predict('{ONE}')", "the model", FORWARD.format(1)),
        "create_model": (
            f"fastvar.create_model('mdf', width={width_factor})",
            "torch, random weights",
            TORCH + f"torch.empty({weights}).uniform_()",
        ),
        "loader": (
            "for _ in fastvar.loader('videos', 'run/config.yaml'): pass",
            "torch, decoding",
            TORCH + DECODE.format(ALL),
        ),
        "read_frames": (f"fastvar.read_frames('{ONE}')", "torch, decoding", TORCH + DECODE.format(ONE)),
        "tvl1": (TORCH + gray_frames + "fastvar.tvl1(x)", "torch, the frames", TORCH + gray_frames),
        "MD3DCNN": (
            TORCH + maps + "fastvar.MD3DCNN(96)(x).sum().backward()",
            "torch, a copy",
            TORCH + maps + "torch.cat([x] * 3, 1).sum().backward()",
        ),
    }


@SLOW
@pytest.mark.parametrize("name", ["load, predict", "create_model", "loader", "read_frames", "tvl1", "MD3DCNN"])
def test_function(time_process, workspace, name):
    script, bound_name, bound_script = create_function_cases(workspace.size)[name]
    time_process(name, ("-c", f"import fastvar\n{script}\nimport os; os._exit(0)"), bound_name, bound_script)
