"""One weight update: forward, backward, clipping and the optimizer, with no wait for the device.

It has two phases, which compute the gradients and apply them. On a GPU each is replayed from a CUDA graph. Processes
sum their gradients between the two, so that one that replays and one that runs eagerly still communicate alike.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.profiler import record_function

from fastvar.config.training import TrainConfig
from fastvar.data.batch import render_clips
from fastvar.devices.capture_lock import pause_loaders
from fastvar.devices.cuda_graph import get_free_bytes
from fastvar.devices.distributed import SINGLE_PROCESS_GROUP, ProcessGroup
from fastvar.devices.selection import use_autocast
from fastvar.metrics.tasks import DEFAULT_TASK
from fastvar.ops.autotune import tune_kernels
from fastvar.ops.core.recompute import set_recomputation
from fastvar.training.step.gradient_exchange import GradientExchange
from fastvar.training.step.graphs import Clips, Phase, StepGraphs
from fastvar.training.step.optimizer import Optimizer
from fastvar.utils.console import print_notice_once
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import add_prefix

_INITIAL_LOSS_SCALE, _SCALE_GROWTH_INTERVAL = 2.0**16, 2000  # fp16 only
# Free memory, as a multiple of the activations with recomputation, above which they are stored instead. That doubles
# them, backward adds half as much again, and a graph's pool and eager steps each need their own.
_STORED_ACTIVATION_HEADROOM = 7


class TrainStep:
    """`TrainStep(network, config, device, dtype)(clips, labels)` trains on one batch. The network must be on `device`.

    An update whose gradient is not finite is skipped, and leaves weights and batch-norm statistics as they were.
    """

    def __init__(
        self,
        network: nn.Module,
        config: TrainConfig,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        group: ProcessGroup = SINGLE_PROCESS_GROUP,
    ) -> None:
        self.network, self.config, self.dtype, self.group = network.train(), config, dtype, group
        self.optimizer = Optimizer(network, config, torch.device(device))
        self.totals = torch.zeros(4, dtype=torch.float64, device=device)  # loss, correct answers, videos, overflows
        self.device = device = self.totals.device  # with its index
        self.consecutive_overflow_count = torch.zeros((), dtype=torch.int64, device=device)
        self.loss_scale = torch.tensor(_INITIAL_LOSS_SCALE if dtype == torch.float16 else 1.0, device=device)
        self._steps_at_scale = torch.zeros((), dtype=torch.int32, device=device)
        self._batch_totals, self._loss = torch.zeros_like(self.totals), torch.zeros((), device=device)
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]

        norms = [module for module in network.modules() if isinstance(module, _BatchNorm) and module.training]
        buffers = [buffer for norm in norms for buffer in norm.buffers()]
        self._statistics = [
            [buffer for buffer in buffers if buffer.dtype == buffer_dtype]
            for buffer_dtype in dict.fromkeys(buffer.dtype for buffer in buffers)
        ]
        self._previous_statistics = [_flatten_tensors(tensors) for tensors in self._statistics]
        self._updated_tensors = [*self._parameters, *buffers]
        self._is_synchronized = config.sync_bn and group.size > 1 and bool(norms)
        _set_statistics_sync(norms, self._is_synchronized)
        self._exchange = GradientExchange(self._parameters) if group.size > 1 else None

        self.kernel_selection: dict[str, Any] = {}  # on a GPU, the first call repeats these choices or makes its own
        self._is_tuned = device.type != "cuda"
        self.recomputes_activations = True
        self._is_memory_measured = device.type != "cuda"
        self.graphs = StepGraphs(device) if config.cuda_graph and device.type == "cuda" else None
        if self.graphs and self._is_synchronized:
            print_notice_once("The training step runs without a CUDA graph: train.sync_bn communicates in every layer.")
            self.graphs = None

    def __call__(self, clips: Clips, labels: Tensor, full_batch_size: int = 0, video_count: int = 0) -> Tensor:
        """Train on `clips` [B, N, C, H, W] and `labels` [B]. Returns the mean loss, on the device.

        `video_count` is this batch's size over all processes. The summed loss is divided by `full_batch_size`, which
        defaults to `video_count`.
        """
        video_count = video_count or len(labels) * self.group.size
        if not self._is_tuned:
            self._tune_kernels(render_clips(clips), full_batch_size or video_count)
        arguments = clips, labels.to(self.device, non_blocking=True), full_batch_size or video_count, video_count
        phases = self.graphs.prepare_phases(self._create_phases, *arguments) if self.graphs else None
        compute_gradients, apply_gradients = phases or self._create_phases(*arguments)
        compute_gradients()
        if self._exchange:
            self._exchange.sum_over_processes()
        apply_gradients()
        # Neither a replay nor a fused optimizer increments versions, and layers cache derived weights by them.
        torch.autograd.graph.increment_version(self._updated_tensors)
        return self._loss.clone()

    def get_state(self) -> dict[str, Tensor]:
        """Return the live tensors that the next update depends on. To restore them, copy into them."""
        counters = {"scale": self.loss_scale, "age": self._steps_at_scale, "overflows": self.consecutive_overflow_count}
        return (
            add_prefix("network", self.network.state_dict())
            | add_prefix("optimizer", self.optimizer.state)
            | add_prefix("scaler", counters)
        )

    def broadcast_statistics(self) -> None:
        """Copy the main process's running statistics to all processes."""
        if self.group.size > 1:
            for buffers in self._statistics:
                flat = _flatten_tensors(buffers)
                dist.broadcast(flat, 0)
                _unflatten_into(flat, buffers)

    def _tune_kernels(self, clips: Tensor, full_batch_size: int) -> None:
        """Select kernels for this process's part of a full batch, whatever the size of this one."""
        clip_count, clip_shape = math.ceil(full_batch_size / self.group.size / self.config.accumulate), clips.shape[1:]
        example = clips.new_empty_strided((clip_count, *clip_shape), (clip_shape.numel(), *clips.stride()[1:]))

        def run_forward() -> None:
            with use_autocast(self.device, self.dtype):
                self.network(example)

        with pause_loaders():
            self.kernel_selection = tune_kernels(run_forward, self.device, self.kernel_selection)
        self._is_tuned = True

    def _create_phases(
        self, clips: Clips, labels: Tensor, full_batch_size: int, video_count: int
    ) -> tuple[Phase, Phase]:
        # The batch statistics of a single remaining video are discarded.
        statistics_count, process_count = (video_count, 1) if self._is_synchronized else (len(labels), self.group.size)
        is_leftover = statistics_count == 1 and self.config.batch_size // (process_count * self.config.accumulate) > 1
        return (
            partial(self._compute_gradients, clips, labels, full_batch_size, video_count),
            partial(self._apply_gradients, len(labels), is_leftover),
        )

    def _compute_gradients(self, clips: Clips, labels: Tensor, full_batch_size: int, video_count: int) -> None:
        for buffers, previous in zip(self._statistics, self._previous_statistics, strict=True):
            _flatten_tensors(buffers, out=previous)
        self._batch_totals.zero_()
        self._clear_gradients()  # those of a step or a capture that failed
        weight = self.loss_scale * (1 / full_batch_size)
        micro_batch_count = (
            self.config.accumulate if self._is_synchronized else max(1, min(self.config.accumulate, len(labels)))
        )
        micro_batches = zip(
            render_clips(clips).tensor_split(micro_batch_count), labels.tensor_split(micro_batch_count), strict=True
        )
        # Timing cuDNN's algorithms takes seconds, which the one smaller batch of an epoch would not repay.
        with _set_cudnn_benchmark(video_count == full_batch_size):
            for micro_clips, micro_labels in micro_batches:
                with record_function("forward"), use_autocast(self.device, self.dtype):
                    loss, correct_count = self._compute_loss(micro_clips, micro_labels)
                with record_function("backward"):
                    (loss * weight).backward()
                self._batch_totals[:2] += torch.stack([loss.detach(), correct_count])
        self._batch_totals[2] += len(labels)
        if self._exchange:
            self._exchange.pack_gradients()

    def _compute_loss(self, clips: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and the count of correct answers."""
        if len(clips) == 0:
            # The other processes still expect this one's gradients, and its part in the batch statistics.
            outputs = [self.network(clips)] if self._is_synchronized else []
            zero = torch.stack([output.sum().float() for output in (*outputs, *self._parameters)]).sum() * 0
            return zero, zero.detach()
        with set_recomputation(self.recomputes_activations), self._select_recomputation():
            logits = self.network(clips).float()
        loss = DEFAULT_TASK.compute_loss(logits, labels, self.config.label_smoothing)
        return loss, DEFAULT_TASK.count_correct(logits, labels)

    @contextmanager
    def _select_recomputation(self) -> Iterator[None]:
        """Around the first forward pass on a GPU: stop recomputing activations if there is memory to store them."""
        if self._is_memory_measured:
            yield
            return
        initial_bytes = torch.cuda.memory_allocated(self.device)
        yield
        activation_bytes = torch.cuda.memory_allocated(self.device) - initial_bytes
        self.recomputes_activations = get_free_bytes(self.device) < _STORED_ACTIVATION_HEADROOM * activation_bytes
        self._is_memory_measured = True

    def _apply_gradients(self, video_count: int, restores_statistics: bool) -> None:
        with record_function("clipping and optimizer"), torch.no_grad():
            overflow = self._step_optimizer()
        self._clear_gradients()
        for buffers, previous in zip(self._statistics, self._previous_statistics, strict=True):
            updated = _flatten_tensors(buffers)
            is_invalid = overflow | ~updated.isfinite().all()
            _unflatten_into(previous if restores_statistics else torch.where(is_invalid, previous, updated), buffers)
        self.totals += torch.where(overflow, 0.0, self._batch_totals)
        if self.group.is_main_process:  # all processes skip together, and their totals are summed
            self.totals[3] += overflow
        self._loss.copy_(self._batch_totals[0] / max(1, video_count))

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _step_optimizer(self) -> Tensor:
        """Unscale, clip and apply the gradients in one pass. Return whether the update was skipped."""
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        overflow = ~norm.isfinite()
        divisor = self.loss_scale
        if self.config.clip_norm:
            divisor = torch.maximum(divisor, norm / self.config.clip_norm)
        self.optimizer.update(divisor, overflow)
        self.consecutive_overflow_count.add_(1).mul_(overflow)
        if self.dtype == torch.float16:
            torch._amp_update_scale_(
                self.loss_scale, self._steps_at_scale, overflow.float(), 2.0, 0.5, _SCALE_GROWTH_INTERVAL
            )
        return overflow


def _set_statistics_sync(norms: list[_BatchNorm], is_synchronized: bool) -> None:
    for norm in norms:
        if hasattr(norm, "process_group"):
            norm.process_group = dist.group.WORLD if is_synchronized else None  # type: ignore[assignment]
        elif is_synchronized:
            raise UserError(f"train.sync_bn cannot synchronize this backbone's {type(norm).__name__}; turn it off")


@contextmanager
def _set_cudnn_benchmark(enabled: bool) -> Iterator[None]:
    previous = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = enabled or previous
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


def _flatten_tensors(tensors: list[Tensor], out: Tensor | None = None) -> Tensor:
    return torch.cat([tensor.view(-1) for tensor in tensors], out=out)


def _unflatten_into(flat: Tensor, tensors: list[Tensor]) -> None:
    torch._foreach_copy_([tensor.view(-1) for tensor in tensors], flat.split([tensor.numel() for tensor in tensors]))
