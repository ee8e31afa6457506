"""The `compare` fixture, and the tables that end a run."""

import math
import time
from functools import partial

import pytest
import torch
from rich.console import Console
from rich.table import Table

from benchmarks.environment import BASELINE_PACKAGES, PACKAGES, describe_environment
from benchmarks.result_files import RESULTS_DIRECTORY
from benchmarks.suite_results import SuiteResults, create_tables
from benchmarks.timing import DTYPE, enable_cudnn_benchmark, format_dtype, sample_interleaved, synchronize
from benchmarks.videos import get_small_videos

MAX_CASE_SECONDS = 6  # without --slow, no further round starts after this time
# The fastest dtype and, as a slow case, float32 if it is not the fastest.
DTYPE_PARAMETERS = [DTYPE, *([pytest.param(torch.float32, marks=pytest.mark.slow)] if torch.float32 != DTYPE else [])]
RESULTS_KEY = pytest.StashKey[SuiteResults]()


@pytest.fixture(scope="session", autouse=True)
def suite_results(pytestconfig):
    environment = describe_environment(PACKAGES + BASELINE_PACKAGES)
    environment |= {"dtype": format_dtype(DTYPE), "thread_count": torch.get_num_threads()}
    try:
        results = SuiteResults(environment, RESULTS_DIRECTORY if pytestconfig.getoption("--save-results") else None)
    except ValueError as error:
        pytest.exit(f"{error}; delete it to record this environment", pytest.ExitCode.USAGE_ERROR)
    return pytestconfig.stash.setdefault(RESULTS_KEY, results)


@pytest.fixture(autouse=True)
def reset_compiler():
    """Shapes that earlier benchmarks compiled would count towards the recompilation limit."""
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def cudnn_benchmark():
    with enable_cudnn_benchmark():
        yield


@pytest.fixture
def baseline_forms(request):
    """Whether each tuned baseline is compiled, by name. Compiling a model takes minutes on a few cores."""
    return {"channels-last": False, **({"compiled": True} if request.config.getoption("--compile") else {})}


@pytest.fixture(scope="session")
def small_videos():
    return get_small_videos()


@pytest.fixture
def one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def record_case(suite_results, benchmark, request):
    """`SuiteResults.add_case` for the current test."""
    add_case = partial(suite_results.add_case, request.node.nodeid)
    return lambda *arguments, **details: benchmark.extra_info.update(add_case(*arguments, **details))


@pytest.fixture
def compare(benchmark, record_case, request):
    """A function that times `fastvar` beside `vanilla` and the `tuned` baselines, and records the case `name`.

    All are functions without arguments whose results the benchmark has already checked; `tuned` holds them by name.
    `per_core` counts CPU time instead of wall time. `is_warm` is that of `sample_interleaved`, and `details` are the
    keywords of `SuiteResults.add_case`.
    """

    def run(name, *, fastvar, vanilla=None, tuned=None, per_core=False, is_warm=False, rounds=5, **details):
        functions = {"fastvar": fastvar, **({"vanilla": vanilla} if vanilla else {}), **(tuned or {})}
        clock = time.process_time if per_core else time.perf_counter
        max_seconds = math.inf if request.config.getoption("--slow") else MAX_CASE_SECONDS
        samples = sample_interleaved(functions, rounds, clock, max_seconds=max_seconds, is_warm=is_warm)
        benchmark.pedantic(lambda: (fastvar(), synchronize()), rounds=1)
        record_case(name, samples, **details)

    return run


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    outcome = yield
    if results := config.stash.get(RESULTS_KEY, None):
        console = Console(width=220, markup=False)
        with console.capture() as capture:
            for title, headings, rows in create_tables(results.cases):
                table = Table(*headings, title=f"\n{title}", title_justify="left", box=None)
                for row in rows:
                    table.add_row(*row)
                console.print(table)
        terminalreporter.write(capture.get())
        if results.path and results.cases:
            terminalreporter.line(f"\nSaved to {results.path}. Now run: python -m benchmarks.update_docs")
    return outcome
