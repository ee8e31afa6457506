import json
import os
import platform
import subprocess

import pytest

from tests.cuda import emulator

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the emulator switches stacks in x86-64 assembly"
)

TVL1_FENCES = [
    f"{path.name}:{number}"
    for path in sorted(emulator.ROOT.glob("csrc/tvl1/*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__threadfence();" in line
]


def run_tvl1_race_check(**variables):
    environment = os.environ | emulator.SANITIZER_OPTIONS | variables
    program = emulator.build_target("tsan", "tvl1_race_check")
    return subprocess.run([program], env=environment, capture_output=True, text=True, timeout=300)


def test_cuda_sources_give_the_right_results_on_the_host():
    assert emulator.run_pytest("tests/ops") == 0


@pytest.mark.slow
def test_no_kernel_has_a_race_between_blocks():
    assert emulator.run_pytest("tests/ops", sanitizer="tsan") == 0


def test_the_tvl1_queue_has_no_race_when_slots_are_reused_and_the_ring_wraps():
    result = run_tvl1_race_check()
    assert result.returncode == 0, result.stderr
    statistics = json.loads(result.stdout)
    assert statistics["pair_count"] > statistics["slot_count"]
    assert statistics["task_count"] > statistics["ring_capacity"]
    assert statistics["matches_sequential"]


@pytest.mark.parametrize("fence", TVL1_FENCES)
def test_removing_any_tvl1_fence_is_reported_as_a_race(fence):
    assert "ThreadSanitizer: data race" in run_tvl1_race_check(EMULATION_SKIPPED_FENCE=fence).stderr
