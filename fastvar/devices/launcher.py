"""Runs a command in several processes of this machine."""

import logging
import os
from collections.abc import Sequence

from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.ranks import get_rank, get_world_size
from fastvar.utils.thread_pool import get_cpu_count


def _list_node_options() -> list[str]:
    """Return torchrun's options for this node: the only one, or the one that a cluster's `RANK` gives."""
    if get_world_size() == 1:
        return ["--standalone", "--local-addr=127.0.0.1"]
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError(
            "RANK and WORLD_SIZE describe several nodes; also set MASTER_ADDR and MASTER_PORT, or unset them"
        )
    return [
        f"--nnodes={os.environ.get('PET_NNODES', get_world_size())}",
        f"--node-rank={get_rank()}",
        f"--master-addr={os.environ['MASTER_ADDR']}",
        f"--master-port={os.environ['MASTER_PORT']}",
    ]


def launch_torchrun(module: str, arguments: Sequence[str], process_count: int) -> int:
    """Run `python -m module arguments` in `process_count` processes, and return the exit status.

    The processes report their own errors, so torchrun's report is suppressed.
    """
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, get_cpu_count() // process_count)))
    logging.disable(logging.ERROR)
    options = [*_list_node_options(), f"--nproc-per-node={process_count}"]
    try:
        torchrun.main([*options, "-m", module, *arguments])
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        rank, first_failure = error.get_first_failure()
        cause = first_failure.signal_name() if first_failure.exitcode < 0 else f"status {first_failure.exitcode}"
        print_notice(f"Process {rank} ended with {cause}.")
        return 2 if any(failure.exitcode == 2 for failure in error.failures.values()) else 1
    return 0
