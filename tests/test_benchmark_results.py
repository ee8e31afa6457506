"""The benchmark suite's timing loop, results file and tables."""

import time

import pytest

from benchmarks import accuracy
from benchmarks.result_files import ROOT, read_json
from benchmarks.suite_results import SuiteResults, format_cells
from benchmarks.timing import sample_interleaved
from benchmarks.update_docs import DOCS_PATH, PAGE_SECTIONS, replace_generated_sections

ENVIRONMENT = {
    "gpu": None,
    "cpu": "Test CPU",
    "cpu_instructions": "AVX2",
    "cpu_count": 2,
    "dtype": "float32",
    "versions": {"torch": "2.11"},
}


@pytest.mark.parametrize("path", PAGE_SECTIONS, ids=lambda path: path.name)
def test_docs_agree_with_the_results(path):
    page = path.read_text()
    assert replace_generated_sections(page, keys=PAGE_SECTIONS[path]) == page, "run python -m benchmarks.update_docs"


def test_accuracy_results_accumulate_and_compare_cold_times(tmp_path, monkeypatch):
    def run_split(method, data, split, overrides, directory):
        assert len(list(directory.iterdir())) == split - 1
        (directory / str(split)).touch()
        is_script = method == "script"
        return {"top1": split / 4, "videos": 10 if is_script else 9, "seconds": (40 if is_script else 10) / split}

    monkeypatch.setattr(accuracy, "run_split", run_split)
    (tmp_path / "ucf10").mkdir()
    for method in ("probe", "script"):
        accuracy.main([method, "--data-sets=ucf10", f"--data-root={tmp_path}", f"--results-directory={tmp_path}"])
    page = replace_generated_sections((ROOT / "README.md").read_text(), tmp_path, ["accuracy"])
    assert "| The script | 50.0%, 40 s |\n| `probe` | 50.0%, 10 s (0.25×; 27 of the 30 test clips) |" in page


def test_saving_replaces_only_the_cases_that_ran_again(tmp_path):
    results = SuiteResults(ENVIRONMENT, tmp_path)
    results.add_case("benchmarks/test_step.py::test_a", "step", {"fastvar": [9.0]})
    results.add_case("benchmarks/test_new.py::test_b", "new case", {"fastvar": [0.5]}, items=(100, "clips"))
    SuiteResults(ENVIRONMENT, tmp_path).add_case("benchmarks/test_step.py::test_a", "step", {"fastvar": [2.0]})
    page = replace_generated_sections(DOCS_PATH.read_text(), tmp_path)
    assert "### Test CPU, 2 cores, AVX2" in page and "torch 2.11" in page
    assert "| step | 2.00 s |\n" in page and "| new case | 500 ms | 200 clips/s |\n" in page


def test_results_of_other_environments_are_not_overwritten(tmp_path):
    results = SuiteResults(ENVIRONMENT, tmp_path)
    results.add_case("test_a.py::test_a", "case", {"fastvar": [1.0]})
    with pytest.raises(ValueError, match="different versions"):
        SuiteResults(ENVIRONMENT | {"versions": {"torch": "2.12"}}, tmp_path)
    other_results = SuiteResults(ENVIRONMENT | {"cpu_instructions": "AVX512"}, tmp_path)
    other_results.add_case("test_a.py::test_a", "case", {"fastvar": [0.5]})
    assert read_json(results.path)["cases"] == results.cases != read_json(other_results.path)["cases"]


def test_ratios_use_medians_and_the_fastest_baseline():
    samples = {"fastvar": [1, 2, 90], "vanilla": [8, 8, 1], "slow": [9, 9, 9], "fast": [3, 3, 50]}
    peak_bytes = {"fastvar": 1 << 20, "slow": 2 << 20, "fast": 3 << 20}
    cells = format_cells({"name": "case", "samples": samples, "peak_bytes": peak_bytes})
    assert (cells["× vanilla"], cells["× best baseline"]) == ("4.00", "1.50 (fast)")
    assert cells["Peak memory, MiB"] == "1; baseline 3"


@pytest.mark.parametrize(("max_seconds", "expected_round_count"), [(0, 1), (600, 3)])
def test_time_limit_ends_sampling_after_a_whole_round(max_seconds, expected_round_count):
    functions = dict.fromkeys("ab", lambda: time.sleep(0.001))
    samples = sample_interleaved(functions, 3, sample_seconds=0, max_seconds=max_seconds)
    assert [len(seconds) for seconds in samples.values()] == [expected_round_count] * 2
