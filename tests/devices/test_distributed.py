"""Process groups over several nodes, each of which is a torchrun agent on the loopback interface."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch.distributed as dist

from fastvar.devices.distributed import _agree_on_attempt

WORKER = """
import os, sys, time
from pathlib import Path
from fastvar.devices.distributed import join_process_group

directory, marker = Path(sys.argv[1]), Path(sys.argv[1], "failed")
should_fail = sys.argv[2] == "fail" and not marker.exists()
with join_process_group("cpu") as (group, _):
    total = group.all_reduce_sum([group.rank + 1])[0]
    if should_fail and group.rank == 1:
        marker.touch()
        os._exit(1)
    time.sleep(600 * should_fail)
    (directory / f"rank{group.rank}").write_text(f"{total:g} {os.environ['TORCHELASTIC_RESTART_COUNT']}")
"""


def run_nodes(directory, arguments, create_environment):
    """Run Python with `arguments` on two nodes, and return what each rank wrote. `{port}` is a free loopback port."""
    (directory / "worker.py").write_text(WORKER)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    environment = os.environ | {"PYTHONPATH": f"{Path(__file__).parents[2]}:{directory}", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *(argument.replace("{port}", port) for argument in arguments)]
    with ExitStack() as stack:
        processes = []
        for node in range(2):
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=environment | create_environment(node, port)))
            )
            stack.callback(processes[-1].terminate)
        assert [process.wait(180) for process in processes] == [0, 0]
    return sorted(path.read_text() for path in directory.glob("rank*"))


def test_ranks_that_start_before_rank_0_do_not_take_the_previous_attempt():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        for expected in (1, 2):
            futures = [pool.submit(_agree_on_attempt, store, rank, 3) for rank in (1, 2)]
            time.sleep(0.1)
            assert [_agree_on_attempt(store, 0, 3), *(future.result() for future in futures)] == [expected] * 3


@pytest.mark.slow
def test_nodes_rejoin_with_different_restart_counts(tmp_path):
    options = "--nnodes=2 --max-restarts=1 --local-addr=127.0.0.1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port}"
    arguments = ["-m", "torch.distributed.run", *options.split(), "-m", "worker", str(tmp_path), "fail"]
    assert run_nodes(tmp_path, arguments, lambda node, port: {}) == ["3 0", "3 1"]


@pytest.mark.slow
def test_launcher_joins_the_nodes_that_rank_describes(tmp_path):
    code = (
        "import sys; from fastvar.devices.launcher import launch_torchrun;"
        "from fastvar.utils.ranks import is_distributed_launch;"
        "sys.exit(is_distributed_launch() or launch_torchrun('worker', sys.argv[1:], 2))"
    )

    def create_environment(node, port):
        return {"RANK": str(node), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}

    assert run_nodes(tmp_path, ["-c", code, str(tmp_path), "succeed"], create_environment) == ["10 0"] * 4
