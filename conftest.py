"""Fixtures and options that tests and benchmarks share."""

import os
from pathlib import Path

import pytest
import torch

from fastvar.ops.dispatch import enable_kernels


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")
    parser.addoption("--compile", action="store_true", help="benchmarks: also time whole models under torch.compile")
    parser.addoption("--save-results", action="store_true", help="benchmarks: save to benchmarks/results/")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("FASTVAR_REQUIRE_GPU") == "1":
            pytest.fail("FASTVAR_REQUIRE_GPU=1, but there is no CUDA GPU")
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTVAR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def restore_kernels():
    """`--kernels reference` disables kernels process-wide, and tests run commands in this process."""
    yield
    enable_kernels()


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("FASTVAR_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("needs real videos in FASTVAR_TEST_DATA")
    return Path(directory).resolve()
