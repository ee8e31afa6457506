"""The process group of a run. A single process is a group of size 1, so callers have one code path."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fastvar.devices.selection import select_process_device
from fastvar.utils.errors import UserError
from fastvar.utils.ranks import get_world_size

Result = TypeVar("Result")

# Long enough for the main process to index a large data set while the others wait in a collective.
_HOST_TIMEOUT = timedelta(hours=6)
_POLL_INTERVAL_SECONDS = 0.05


@dataclass(frozen=True)
class ProcessGroup:
    """This process's `rank` among `size` processes, and collectives on host values."""

    rank: int = 0
    size: int = 1
    host_group: Any = None  # a Gloo group, so that these collectives never wait for a GPU

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        """Return the elementwise sum of `values` over all processes."""
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self.host_group)
        return total.tolist()

    def all_gather_objects(self, value: Result) -> list[Result]:
        """Return every process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def run_on_main_process(self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0. All ranks return its result, or raise its UserError or OSError as UserError."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.is_main_process:
            try:
                outcome[0] = function()
            except (UserError, OSError) as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome, group=self.host_group)
        if outcome[1] is not None:
            raise UserError(outcome[1])
        return outcome[0]


SINGLE_PROCESS_GROUP = ProcessGroup()


def _agree_on_attempt(store: dist.Store, rank: int, size: int) -> int:
    """Return a number that all `size` processes share, and that no earlier attempt with `store` had.

    TORCHELASTIC_RESTART_COUNT differs between nodes, so rank 0 counts. The others may read the previous count first, so
    each announces a random token under the count that it reads, until rank 0 acknowledges one.
    """
    if rank == 0:
        attempt = store.add("attempt", 1)
        for other_rank in range(1, size):
            token = store.get(f"token-{attempt}-{other_rank}").decode()
            store.set(f"acknowledged-{token}", str(attempt))
        return attempt
    token, deadline = uuid.uuid4().hex, time.monotonic() + dist.default_pg_timeout.total_seconds()
    while not store.check([f"acknowledged-{token}"]):
        if time.monotonic() > deadline:
            raise UserError(
                f"rank 0 did not answer rank {rank} within {dist.default_pg_timeout}; see the log of its node"
            )
        store.set(f"token-{store.add('attempt', 0)}-{rank}", token)
        time.sleep(_POLL_INTERVAL_SECONDS)
    return int(store.get(f"acknowledged-{token}"))


@contextmanager
def join_process_group(device_name: str | None) -> Iterator[tuple[ProcessGroup, torch.device]]:
    """Yield the group that torchrun started, or a group of size 1, and this process's device."""
    device, size = select_process_device(device_name), get_world_size()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield SINGLE_PROCESS_GROUP, device
        return
    store, rank, _ = next(dist.rendezvous("env://"))
    # torchrun keeps its store over a restart, and with it the addresses of the processes that exited.
    store = dist.PrefixStore(f"attempt-{_agree_on_attempt(store, rank, size)}", store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size)
    yield ProcessGroup(rank, size, dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT)), device
    dist.destroy_process_group()  # not after an error, when it could wait for processes that have exited
