"""The GPU report's scheduling, results file, tables and notebook."""

import ast
import fcntl
import json
import shlex
import sys
from textwrap import dedent

import pytest
import torch

from benchmarks.gpu_report import runner, tables
from benchmarks.gpu_report.__main__ import create_parser, main
from benchmarks.gpu_report.stages import STAGES, Stage, match_stages
from benchmarks.gpu_report.worker import StageContext
from benchmarks.result_files import ROOT, get_value, read_json, write_json
from benchmarks.update_docs import DOCS_PATH, replace_generated_sections

# Stands in for a stage, whose name says how it behaves. It appends its events to a shared log.
FAKE_WORKER = dedent("""
    import json, os, pathlib, sys, time
    name, directory = sys.argv[1], pathlib.Path(sys.argv[2])
    def log(event):
        with (directory / "events").open("a") as file:
            print(name, event, file=file)
    while name == "late" and not (directory / "second.json").exists() or name == "stuck":
        time.sleep(0.01)
    log("prepared")
    (directory / f"{name}.ready").touch()
    sys.stdin.readline()
    log("started")
    (directory / f"{name}.json").write_text(json.dumps({"measurements": {"step": {"seconds": 1}}}))
    if name == "crash":
        os._exit(3)
    time.sleep(60 if name == "hang" else 0.05)
    log("ended")
""")
ENVIRONMENT = {"gpu": "Test GPU", "driver": "1", "cpu": "Test CPU", "cpu_count": 4, "versions": {}, "tiny": False}


@pytest.fixture
def run_fake_stages(tmp_path, monkeypatch):
    def run(names, time_limit_seconds=60, concurrent=True):
        monkeypatch.setattr(runner, "WORKER_COMMAND", [sys.executable, "-S", "-c", FAKE_WORKER])
        monkeypatch.setattr(runner, "STAGES", {name: Stage("", (), 1 if name == "hang" else 60) for name in names})
        records = {}
        runner.run_stages(names, tmp_path, tmp_path, time_limit_seconds, concurrent, records.__setitem__)
        events_path = tmp_path / "events"
        return records, events_path.read_text().splitlines() if events_path.exists() else []

    return run


def test_stages_measure_one_at_a_time_after_all_have_prepared(run_fake_stages):
    _, events = run_fake_stages(["first", "second"])
    assert sorted(events[:2]) == ["first prepared", "second prepared"]
    assert events[2:] == ["first started", "first ended", "second started", "second ended"]


def test_slow_preparation_is_suspended_while_other_stages_measure(run_fake_stages):
    records, events = run_fake_stages(["late", "second"], time_limit_seconds=5)
    assert events[-4:] == ["second ended", "late prepared", "late started", "late ended"]
    assert not runner.list_errors(records["late"])


def test_crash_or_timeout_keeps_saved_measurements_and_later_stages(run_fake_stages):
    records, _ = run_fake_stages(["crash", "hang", "last"])
    assert [runner.list_errors(record) for record in records.values()] == [
        ["its process ended with status 3"],
        ["timeout after 1 s"],
        [],
    ]
    assert all(record["measurements"] == {"step": {"seconds": 1}} for record in records.values())


def test_time_limit_ends_preparation_and_skips_the_remaining_stages(run_fake_stages):
    records, events = run_fake_stages(["stuck", "last"], time_limit_seconds=0.2, concurrent=False)
    assert "time limit" in records["stuck"]["error"] and "time limit" in records["last"]["skipped"]
    assert not events


def test_match_stages_accepts_names_and_words():
    assert match_stages(["tvl1", "compiled"]) == ["mcn-compiled", "mdf-compiled", "tvl1"]
    with pytest.raises(ValueError, match="no stage matches 'mc'"):
        match_stages(["mc"])


@pytest.mark.parametrize("content", ["notes", json.dumps({"environment": ENVIRONMENT, "stages": {}})])
def test_report_does_not_overwrite_other_files_or_results(tmp_path, capsys, content):
    path = tmp_path / "results.json"
    path.write_text(content)
    with pytest.raises(SystemExit, match="2"):
        main(["--tiny", "--output", str(path)])
    assert "another --output" in capsys.readouterr().err and path.read_text() == content


def run_tiny_report(path, *stages):
    assert main(["--tiny", "--output", str(path), "--log-directory", str(path.parent), "--only", *stages]) == 0
    return read_json(path)


def test_tiny_report_trains_from_the_dali_baseline(tmp_path):
    results = run_tiny_report(tmp_path / "results.json", "mcn-eager")
    assert get_value(results, "mcn-eager", "files_1080p", "videos_per_second") > 0
    assert get_value(results, "mcn-eager", "convolutions", "seconds") > 0


@pytest.mark.slow
def test_tiny_report_fills_every_row(tmp_path, real_data):
    results = run_tiny_report(tmp_path / "results.json", *STAGES)
    assert all(row.measured and row.is_met is not None for row in tables.create_rows(results))
    assert "| Met |" not in tables.format_results(results)


def create_results(**measurements_by_stage):
    stages = {
        name.replace("_", "-"): {"date": "today", "commit": None, "measurements": measurements}
        for name, measurements in measurements_by_stage.items()
    }
    return {"environment": ENVIRONMENT, "stages": stages}


def get_row(results, title):
    (row,) = [row for row in tables.create_rows(results) if row.title == title]
    return row


@pytest.mark.parametrize(
    ("compiled", "eager", "convolutions", "expected"),
    [
        (1.5, 2.0, 0.5, True),
        (2.0, 1.4, 0.5, False),  # the faster baseline decides
        (1.2, 2.0, 0.95, True),
        (None, 2.0, 0.5, None),  # torch.compile may be faster
        (None, 1.2, 0.5, False),
    ],
)
def test_step_target_is_decided_by_the_best_baseline(compiled, eager, convolutions, expected):
    results = create_results(
        mcn_fastvar={"step": {"seconds": 1.0}},
        mcn_compiled={"step": {"seconds": compiled} if compiled else {"error": "failed"}},
        mcn_eager={"step": {"seconds": eager}, "convolutions": {"seconds": convolutions}},
    )
    assert get_row(results, "Training step, MCN").is_met is expected


def test_generated_videos_are_not_called_ucf101():
    measurement = {"files_ucf101": {"videos": "8 files, generated MPEG-4", "videos_per_second": 10}}
    results = create_results(mdf_fastvar=measurement, mdf_compiled=measurement)
    assert get_row(results, "Files to weights, MDF, generated MPEG-4").is_met is False


def test_docs_include_the_tables_of_a_results_file(tmp_path):
    write_json(tmp_path / "gpu.json", create_results(tvl1={"pairs_per_second": {"fastvar": 4999, "pytorch": 1}}))
    page = replace_generated_sections(DOCS_PATH.read_text(), tmp_path)
    assert "**4,999 pairs/s** | 1.0 pairs/s in PyTorch | **Missed**" in page


def test_notebook_installs_a_checkout_and_runs_the_report(tmp_path, monkeypatch):
    notebook = read_json(ROOT / "benchmarks" / "gpu_report.ipynb")
    assert (notebook["nbformat"], notebook["metadata"]["accelerator"]) == (4, "GPU")
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in cells)
    parameters, install, report, display = ("".join(cell["source"]) for cell in cells)
    assert "format_results" in ast.unparse(ast.parse(display).body[-1])

    # An interpreter that only records its arguments.
    interpreter, log_path = tmp_path / "python", tmp_path / "commands"
    interpreter.write_text(f'#!/bin/sh\necho "$@" >> {shlex.quote(str(log_path))}\n')
    interpreter.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(interpreter))
    with pytest.raises(ValueError, match="set SOURCE"):
        exec(f"{parameters}\n{install}", {})
    exec(f"{parameters}\nSOURCE = {str(tmp_path)!r}\n{install}\n{report}", {})
    install_command, report_command = (line.split() for line in log_path.read_text().splitlines())
    assert install_command[:3] == ["-m", "pip", "install"] and report_command[:2] == ["-m", "benchmarks.gpu_report"]
    assert match_stages(create_parser().parse_args(report_command[2:]).skip) == ["tests"]


def test_gpu_lock_is_released_only_while_compiling(tmp_path):
    write_json(tmp_path / "options.json", {"tiny": True, "results_path": ""})

    def is_locked():
        with (tmp_path / "gpu.lock").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    lock_states = []

    def compile_graph(graph, inputs):
        lock_states.append(is_locked())
        return lambda *arguments: (lock_states.append(is_locked()), graph(*arguments))[1]

    context = StageContext("stage", tmp_path)
    with context.lock_gpu():
        torch.compile(lambda x: x + 1, backend=compile_graph)(torch.ones(1))
    assert lock_states == [False, True] and not is_locked()


def test_failed_check_discards_the_measured_values(tmp_path):
    write_json(tmp_path / "options.json", {"tiny": True, "results_path": ""})
    with StageContext("stage", tmp_path).measure("step") as values:
        values["seconds"] = 1
        raise AssertionError("wrong result")
    assert read_json(tmp_path / "stage.json") == {"measurements": {"step": {"error": "AssertionError: wrong result"}}}
