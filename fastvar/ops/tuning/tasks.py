"""The messages between the autotuner's processes."""

from typing import Literal, NamedTuple

import torch

from fastvar.ops.tuning.signature import Signature, format_dtype

BASELINE = "baseline"  # in place of a candidate's name


class Task(NamedTuple):
    """One unit of work for a worker process.

    `verify` checks a candidate on the operation's examples. `compile` runs it on one sample, which fills the compiler's
    disk cache. Those two run in parallel. `measure` checks and times it at `signature`, one task at a time.
    """

    kind: Literal["verify", "compile", "measure"]
    operation: str
    module: str  # defines the operation, if that is not in `fastvar.ops`
    candidate: str
    dtype: torch.dtype
    signature: Signature | None = None
    batch_size: int = 0

    @property
    def key(self) -> "ResultKey":
        description = str(self.signature) if self.signature else f"{format_dtype(self.dtype)} examples"
        return ResultKey(self.operation, description, self.batch_size, self.candidate)


class ResultKey(NamedTuple):
    """Identifies a stored result."""

    operation: str
    signature: str
    batch_size: int  # 0 for the examples
    candidate: str


class Result(NamedTuple):
    """The outcome of a task: an error message, or the time of a `measure` task."""

    error_message: str | None = None
    milliseconds: float | None = None
    timed_batch_size: int | None = None  # below the task's if memory did not allow that
    is_transient: bool = False  # the failure says nothing about the kernel, so it is not stored
    is_fatal: bool = False  # the worker process cannot continue


class Request(NamedTuple):
    """Asks the server to run `tasks`. Without any, it only starts `worker_count` workers."""

    tasks: list[Task]
    worker_count: int
    timeout_seconds: float  # for each task
