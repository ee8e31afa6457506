"""The device, precision and processes of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastvar.devices.distributed import SINGLE_PROCESS_GROUP, ProcessGroup


@dataclass(frozen=True)
class Runtime:
    """The device, compute dtype, kernels and process group. Unlike its config, these may change when a run resumes."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    kernels: str = "fused"
    group: ProcessGroup = SINGLE_PROCESS_GROUP
    on_epoch: Callable[[dict[str, Any]], object] = lambda row: None  # gets each new row of metrics.jsonl, on rank 0

    @property
    def dtype_name(self) -> str:
        """`dtype` without its module, such as "bfloat16"."""
        return str(self.dtype).removeprefix("torch.")


def seed_torch(device: torch.device, *entropy: int) -> None:
    """Seed the generators of the CPU and of `device` from `entropy`, such as the run's seed, epoch and batch index."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
