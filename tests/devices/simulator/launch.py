"""Starts processes on the simulated device. `python -m tests.devices.simulator.launch PATH` runs `gpu` tests on it."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from tests.cuda import emulator
from tests.devices.simulator.settings import VARIABLE, Settings


def create_environment(log_path, **settings):
    """Return environment variables under which Python processes, and their children, see the simulated device."""
    library_path = emulator.build_target("asan", "_C.so")
    search_path = [Path(__file__).parent / "startup", emulator.ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        VARIABLE: json.dumps(asdict(Settings(str(log_path), str(library_path), **settings))),
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        "TRITON_INTERPRET": "1",
        "ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0",  # shares the emulator's build, without heap checks
        "OMP_NUM_THREADS": "1",
    }


def read_log(log_path):
    """Return the operation counts and the violations of all processes."""
    rows = [json.loads(line) for line in Path(log_path).read_text().splitlines()]
    counts = sum((Counter(row.get("counts")) for row in rows), Counter())
    return counts, [row["violation"] for row in rows if "violation" in row]


def run_python(arguments, timeout_seconds=600, **settings):
    """Run Python on the simulator and check for violations. Return the process and its operation counts."""
    with tempfile.NamedTemporaryFile() as log:
        environment, command = create_environment(log.name, **settings), [sys.executable, *map(str, arguments)]
        process = subprocess.run(
            command, env=environment, cwd=emulator.ROOT, capture_output=True, text=True, timeout=timeout_seconds
        )
        counts, violations = read_log(log.name)
    assert not violations, violations[0]
    return process, counts


if __name__ == "__main__":
    pytest_process, _ = run_python(["-m", "pytest", "-q", "-m", "gpu", *sys.argv[1:]], timeout_seconds=None)
    print(pytest_process.stdout, pytest_process.stderr)
    sys.exit(pytest_process.returncode)
