"""`train_model` and `evaluate_model`."""

import json
import shutil
import signal

import pytest
import torch

import fastvar
from fastvar.ops.dispatch import are_kernels_enabled
from fastvar.runs.run_directory import RunDirectory
from tests.tiny_models import save_tiny_model
from tests.tiny_runs import TINY_ARGUMENTS, assert_same_run, make_train_command, write_split_videos
from tests.videos import write_class_directories

OVERRIDES = TINY_ARGUMENTS[2:]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_split_videos(tmp_path_factory.mktemp("videos"), train=4, test=2)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    """The model, its run and the callback's arguments."""
    run, calls = RunDirectory(tmp_path_factory.mktemp("run")), []
    random_state = torch.get_rng_state()
    with torch.no_grad():
        model = fastvar.train_model(str(data), run.path, "mcn", OVERRIDES, device="cpu", callback=calls.append)
    assert torch.equal(random_state, torch.get_rng_state())
    return model, run, calls


def test_callback_receives_every_logged_number(trained):
    _, run, calls = trained
    assert [call["step"] for call in calls] == [0, 1, 2]
    for call, row in zip(calls[:-1], run.read_metrics(), strict=True):
        assert call == {"step": call["step"]} | {f"rgb/{key}": value for key, value in row.items() if key != "stream"}
    summary = run.read_summary()
    assert (calls[-1]["summary/top1"], calls[-1]["summary/epochs/rgb"]) == (summary["top1"], 2)
    assert all(type(value) in (int, float) for value in calls[-1].values()) and run.report.exists()


def test_interrupted_call_is_resumed_by_the_command(trained, data, tmp_path, run_command, monkeypatch):
    monkeypatch.setattr("fastvar.reporting.html.page.write_report", lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        fastvar.train_model(
            data, tmp_path, "mcn", OVERRIDES, device="cpu", callback=lambda _: signal.raise_signal(signal.SIGINT)
        )
    status, _, notices = run_command(*make_train_command(data, tmp_path))
    assert status == 0 and "Resuming rgb at epoch 2" in notices
    assert_same_run(trained[1].path, tmp_path)


@pytest.mark.parametrize("uses_other_data", [False, True])
def test_evaluate_model_returns_what_the_command_prints(trained, tmp_path, run_command, uses_other_data):
    model, run, _ = trained
    other = write_class_directories(tmp_path / "other", "ab", videos=2) if uses_other_data else None
    _, printed, _ = run_command(
        "evaluate", run.path, "--json", "--device", "cpu", *(["--data", other] if other else [])
    )
    assert fastvar.evaluate_model(model, other) == json.loads(printed)


def test_evaluate_model_scores_timelines(trained, data, tmp_path, run_command):
    table = tmp_path / "ranges.csv"
    table.write_text(f"path,label,start,end\n{data}/test/a/atest0.avi,a,0,0.12\n{data}/test/b/btest0.avi,b,0.1,0.2\n")
    run = trained[1].path
    _, printed, _ = run_command("evaluate", run, "--json", "--timeline", "--window", 0.12, "--data", table)
    metrics = fastvar.evaluate_model(run, table, timeline=True, window=0.12)
    assert json.dumps(metrics) == printed.strip() and "event_f1" in metrics


def test_model_is_not_scored_on_the_test_list_of_its_replacement(trained, tmp_path):
    model = fastvar.load(run := shutil.copytree(trained[1].path, tmp_path / "run"), "cpu")
    save_tiny_model(run, classes="ab")
    with pytest.raises(fastvar.UserError, match="no record of its test list"):
        fastvar.evaluate_model(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": "seed=1"}, "list of strings"),
        ({"overrides": {"seed": 1}}, "list of strings"),
        ({"callback": []}, "callback must be a function"),
        ({"kernels": "fast"}, "kernels must be"),
        ({"kernels": "reference", "overrides": ["train.epoch=1"]}, "train.epoch"),
    ],
)
def test_invalid_argument_changes_nothing(data, tmp_path, options, message):
    with pytest.raises(fastvar.UserError, match=message):
        fastvar.train_model(data, tmp_path / "run", "mcn", **options)
    assert are_kernels_enabled() and not (tmp_path / "run").exists()
