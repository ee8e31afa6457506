import pytest
import torch
from hypothesis import settings

from fastvar import cli
from fastvar.ops.core import extension
from tests.cuda import emulator

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

TARGETS = [
    *extension.load_library().list_cpu_targets(),
    pytest.param("emulated", marks=pytest.mark.emulated),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def pytest_collection_modifyitems(config, items):
    if not emulator.ACTIVE:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("emulated")])
        items[:] = [item for item in items if not item.get_closest_marker("emulated")]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Runs the test on each build of the kernels, with new tensors poisoned. Yields the device to use."""
    if request.param == "emulated":
        library = emulator.load_library(extension.load_library())
        monkeypatch.setattr(extension, "load_library", lambda: library)
    elif request.param != "cuda":
        monkeypatch.setattr(extension, "get_cpu_target", lambda: request.param)
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # makes torch.empty fill with NaN
    yield torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def run_command(capsys):
    """Runs `fastvar NAME ...` in this process, and gives (status, stdout, stderr)."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main([str(argument) for argument in arguments])
        return ended.value.code or 0, *capsys.readouterr()

    return run
