"""The state from which one stream's training resumes, and an asynchronous writer for it.

Data order, augmentation and dropout are functions of the seed, the epoch and the batch, so no random state is stored.
"""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastvar.utils.errors import UserError
from fastvar.utils.serialization import read_tensors, write_tensors


@dataclass
class TrainState:
    """The progress of one stream's training. The field names are stored in checkpoints."""

    epoch: int = 0  # completed
    batch: int = 0  # completed in the current epoch
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    skipped: dict[str, str] = field(default_factory=dict)  # the error message, by path
    kernel_selection: dict[str, Any] = field(default_factory=dict)  # the autotuner's choices, repeated on resume

    # The current epoch
    totals: list[float] = field(default_factory=lambda: [0.0] * 4)  # as Step.totals, over all processes
    lost: int = 0  # videos that could not be read
    seconds: float = 0.0
    waiting: float = 0.0  # seconds spent waiting for data

    # Validation
    best_epoch: int = 0
    best_top1: float = -1.0
    best_loss: float = 0.0
    stale_epochs: int = 0  # since the last improvement or decay
    plateaus: int = 0


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], TrainState, dict[str, Any], int]:
    """Return the tensors, the `TrainState`, the input normalization and the file's format version."""
    tensors, content = read_tensors(path, "checkpoint")
    return tensors, TrainState(**content["position"]), content["normalization"], content["version"]


class CheckpointWriter:
    """Writes checkpoints to `path` on a background thread. Each atomically replaces the previous one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pending_write: Future[str] | None = None
        self._snapshot: dict[str, Tensor] = {}  # reused: new pages would cost more than the copy

    @property
    def is_busy(self) -> bool:
        """Whether a write is in progress."""
        if self._pending_write is not None and self._pending_write.done():
            self.wait()
        return self._pending_write is not None

    def write(self, tensors: Mapping[str, Tensor], train_state: TrainState, normalization: dict[str, Any]) -> None:
        """Copy `tensors` to the host, and start writing them with `train_state` and the input `normalization`."""
        self.wait()
        for name, tensor in tensors.items():
            if name not in self._snapshot:
                self._snapshot[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._snapshot[name].copy_(tensor)
        content = {"position": asdict(train_state), "normalization": normalization}
        executor = ThreadPoolExecutor(1, "checkpoint")
        self._pending_write = executor.submit(write_tensors, self.path, "checkpoint", self._snapshot, content)
        executor.shutdown(wait=False)

    def wait(self) -> None:
        """Block until the pending write ends, and raise `UserError` if it failed."""
        pending_write, self._pending_write = self._pending_write, None
        try:
            if pending_write is not None:
                pending_write.result()
        except OSError as error:
            previous_note = "The previous one is intact. " if self.path.exists() else ""
            raise UserError(
                f"the checkpoint could not be saved: {error}. {previous_note}Free some disk space, then run the same "
                "command to resume."
            ) from None
