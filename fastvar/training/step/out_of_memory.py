"""The error message for a batch that does not fit in memory."""

import gc
from dataclasses import replace
from math import ceil

import torch
from torch import Tensor

from fastvar.training.step.train_step import TrainStep


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation on the GPU or the host."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def create_memory_hint(step: TrainStep, clips: Tensor, labels: Tensor) -> str:
    """Return a message with settings that fit, found by halving the batch. This modifies the network's weights."""
    config, local_batch_size = step.config, ceil(step.config.batch_size / step.group.size)
    message = f"out of memory on {step.device} with train.batch_size={config.batch_size}."
    amp_hint = " --amp needs about half the memory." if step.dtype == torch.float32 else ""
    step.network.zero_grad()
    micro_batch_count = config.accumulate
    while micro_batch_count < local_batch_size:
        micro_batch_count = min(2 * micro_batch_count, local_batch_size)
        micro_batch_size = ceil(local_batch_size / micro_batch_count)
        if _fits_in_memory(step, clips[:micro_batch_size], labels[:micro_batch_size]):
            return (
                f"{message} {micro_batch_size} at a time fit: add train.accumulate={micro_batch_count} "
                "to keep the batch size, or use "
                f"train.batch_size={micro_batch_size * step.group.size * config.accumulate}.{amp_hint}"
            )
    return f"{message} Not even one video at a time fits: lower data.segments or data.crop.{amp_hint}"


def _fits_in_memory(step: TrainStep, clips: Tensor, labels: Tensor) -> bool:
    gc.collect()
    torch.cuda.empty_cache()
    try:
        TrainStep(step.network, replace(step.config, batch_size=len(labels), accumulate=1), step.device, step.dtype)(
            clips, labels
        )
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return False
        raise
    return True
