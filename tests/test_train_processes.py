"""Training in real processes: several of them over loopback, killed ones, and one that runs for long."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from fastvar.metrics.scores import read_scores
from fastvar.runs.run_directory import RunDirectory
from tests.tiny_runs import (
    TINY_ARGUMENTS,
    assert_same_run,
    make_train_command,
    read_untimed_metrics,
    write_split_videos,
)
from tests.videos import write_video

ROOT = Path(__file__).parents[1]
FASTVAR_ARGUMENTS = ["-m", "fastvar"]
# Dropout masks differ with the number of processes, and batch norm over a few values amplifies rounding.
COMPARABLE_OVERRIDES = (
    "model.dropout_2d=0",
    "model.dropout_3d=0",
    "data.crop=64",
    "data.resize=72,72",
    "train.sync_bn=true",
)
TOLERANCES = {"atol": 2e-3, "rtol": 2e-3}


def make_torchrun_arguments(processes, *options):
    local_options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    return ["-m", "torch.distributed.run", *local_options, *options, *FASTVAR_ARGUMENTS]


@contextmanager
def start_process(*arguments, **options):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            for child in list_child_pids(process):
                os.kill(child, signal.SIGKILL)
            process.kill()


def list_child_pids(process):
    with suppress(OSError):
        return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]
    return []


def run_process(*arguments):
    with start_process(*arguments) as process:
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0
        return output


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_split_videos(tmp_path_factory.mktemp("videos"))


def test_two_processes_match_one(data, tmp_path, run_command):
    """The last batch has one video, so one process has nothing to do."""
    settings = (*COMPARABLE_OVERRIDES, "train.batch_size=11")
    output = run_process(*FASTVAR_ARGUMENTS, *make_train_command(data, tmp_path / "two", *settings, "--gpus", 2))
    assert output.count("of 6 videos") == 1 and RunDirectory(tmp_path / "two").read_summary()["processes"] == 2
    assert run_command(*make_train_command(data, tmp_path / "one", *settings))[0] == 0
    assert_same_run(tmp_path / "one", tmp_path / "two", **TOLERANCES)
    for one, two in zip(*(read_untimed_metrics(tmp_path / name) for name in ("one", "two")), strict=True):
        assert one == pytest.approx(two, abs=1e-3)


@pytest.mark.slow
def test_mdf_shares_batch_statistics_with_a_process_that_has_no_video(data, tmp_path):
    settings = ("model.backbone=vgg16", "data.segments=3", "train.sync_bn=true", "train.batch_size=11", "--gpus", 2)
    run_process(
        *FASTVAR_ARGUMENTS, *make_train_command(data, tmp_path / "run", *settings, config="mdf"), "data.partition=given"
    )
    run = RunDirectory(tmp_path / "run")
    assert run.read_summary()["train_videos"] == 12
    assert [(row["steps"], row["overflows"]) for row in run.read_metrics()] == [(2, 0), (4, 0)]


@pytest.mark.slow
def test_two_processes_share_an_experiment(data, tmp_path):
    output = run_process(
        *make_torchrun_arguments(2),
        "experiment",
        "streams",
        "--data",
        data,
        "--out",
        tmp_path,
        "--json",
        *TINY_ARGUMENTS,
    )
    directory_names = [row["runs"][0]["folder"] for row in json.loads(output)["rows"]]
    assert [RunDirectory(tmp_path / name).read_summary()["processes"] for name in directory_names] == [2, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 3])
def test_evaluation_counts_each_video_once(data, tmp_path, run_command, processes):
    """Eleven videos, in batches that leave some processes without one."""
    for number in range(11):
        write_video(tmp_path / "other" / "ab"[number % 2] / f"{number}.avi", 6, seed=100 + number)
    run_command(*make_train_command(data, tmp_path / "run", "--epochs", 1))
    command = ("evaluate", tmp_path / "run", "--data", tmp_path / "other", "--json", "--device", "cpu", "--scores")
    single_process_metrics = json.loads(run_command(*command, tmp_path / "alone.json")[1])
    multi_process_metrics = json.loads(
        run_process(*make_torchrun_arguments(processes), *command, tmp_path / "shared.json")
    )
    assert single_process_metrics["videos"] == 11 and all(
        single_process_metrics[key] == multi_process_metrics[key] for key in ("videos", "top1", "per_class")
    )
    np.testing.assert_allclose(*(read_scores(tmp_path / f"{n}.json").logits for n in ("alone", "shared")), atol=1e-5)


@pytest.mark.slow
def test_torchrun_restarts_after_a_kill_and_skips_a_missing_file(tmp_path):
    data, run = write_split_videos(tmp_path / "videos"), RunDirectory(tmp_path / "run")
    command = make_train_command(data, run.path, "--epochs", 6, "train.batch_size=11", "train.accumulate=2")
    with start_process(*make_torchrun_arguments(2, "--max-restarts=1"), *command) as process:
        wait_until(run.get_checkpoint_path("rgb").exists, process)
        removed_path = run.read_dataset().train[0].path
        removed_path.unlink()
        os.kill(list_child_pids(process)[-1], signal.SIGKILL)
        assert process.wait(600) == 0
    assert [row["epoch"] for row in run.read_metrics()] == [1, 2, 3, 4, 5, 6]
    assert [problem["path"] for problem in run.read_summary()["skipped"]] == [str(removed_path)]


@pytest.mark.slow
def test_sigterm_stops_two_processes_and_one_resumes(data, tmp_path, run_command):
    run, settings = (
        RunDirectory(tmp_path / "run"),
        (*COMPARABLE_OVERRIDES, "--epochs", 4, "train.lr=1e-5", "train.keep=last"),
    )
    with start_process(*FASTVAR_ARGUMENTS, *make_train_command(data, run.path, *settings, "--gpus", 2)) as process:
        wait_until(run.get_checkpoint_path("rgb").exists, process)
        workers = list_child_pids(process)
        process.terminate()
        assert process.wait(30) == 143
    assert len(workers) == 2 and not any(Path(f"/proc/{pid}").exists() for pid in workers)
    assert "Resuming" in run_command(*make_train_command(data, run.path, *settings))[2]
    run_command(*make_train_command(data, tmp_path / "whole", *settings))
    assert_same_run(run.path, tmp_path / "whole", atol=0.02, rtol=0.02)


@pytest.mark.slow
def test_repeated_kills_do_not_change_the_result(data, tmp_path):
    settings = ("--epochs", 40, "train.checkpoint_minutes=0", "train.patience=8")
    run, generator, partial_write_count = RunDirectory(tmp_path / "killed"), random.Random(0), 0

    def list_partial_files():
        return set(run.checkpoints.glob(".*"))

    for kill in range(20):
        previous_files = list_partial_files()
        with start_process(*FASTVAR_ARGUMENTS, *make_train_command(data, run.path, *settings)) as process:
            wait_until(lambda previous_files=previous_files: list_partial_files() - previous_files, process)
            if kill % 3:
                time.sleep(generator.uniform(0, 0.3))
        assert process.returncode == -signal.SIGKILL
        partial_write_count += bool(list_partial_files())
    assert partial_write_count >= 3 and len(run.read_metrics()) > 0
    for directory in (run.path, tmp_path / "whole"):
        run_process(*FASTVAR_ARGUMENTS, *make_train_command(data, directory, *settings))
    assert_same_run(run.path, tmp_path / "whole")
    assert [row["epoch"] for row in run.read_metrics()] == list(range(1, 41))


@pytest.mark.slow
def test_memory_and_open_file_count_do_not_grow(tmp_path):
    data, run = write_split_videos(tmp_path / "videos", train=990, test=10), RunDirectory(tmp_path / "run")
    settings = ("--epochs", 50, "data.segments=1", "data.holdout=0.01", "train.batch_size=128")

    def limit_open_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    page_counts, file_counts = [], []
    with start_process(
        *FASTVAR_ARGUMENTS, *make_train_command(data, run.path, *settings), preexec_fn=limit_open_files
    ) as process:
        for epoch in range(1, 50):
            wait_until(lambda epoch=epoch: time.sleep(0.1) or len(run.read_metrics()) >= epoch, process)
            page_counts.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]))
            file_counts.append(len(list(Path(f"/proc/{process.pid}/fd").iterdir())))
        assert process.wait(600) == 0
    print("resident MB", [count * resource.getpagesize() >> 20 for count in page_counts], "open files", file_counts)
    assert run.read_summary()["skipped"] == []
    assert np.median(page_counts[-10:]) < 1.05 * np.median(page_counts[5:15])
    assert np.median(file_counts[-10:]) <= np.median(file_counts[5:15]) + 2
