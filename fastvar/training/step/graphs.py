"""Decides how a training step runs on a GPU: eagerly at first, then replayed from CUDA graphs."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastvar.data.batch import DeferredClips
from fastvar.devices.cuda_graph import EAGER_CALL_COUNT, CudaGraph, capture_graphs

MAX_SIGNATURE_COUNT = 4  # with graphs at one time; an epoch has a full batch and a last one

Clips = Tensor | DeferredClips
Phase = Callable[[], object]


def get_input_tensor(clips: Clips) -> Tensor:
    """Return the tensor that differs from one batch to the next."""
    return clips.plans if isinstance(clips, DeferredClips) else clips


@dataclass
class _CapturedStep:
    inputs: Tensor
    labels: Tensor
    graphs: list[CudaGraph]


class StepGraphs:
    """The graphs of a step, for each batch signature that recurs. All share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.captured: dict[Hashable, _CapturedStep] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._has_failed = False
        self._is_memory_scarce = False

    def prepare_phases(
        self, create_phases: Callable[..., Sequence[Phase]], clips: Clips, labels: Tensor, *options: Hashable
    ) -> Sequence[Phase]:
        """Return `create_phases(clips, labels, *options)`, or functions that replay the same work from graphs."""
        inputs = get_input_tensor(clips)
        render = clips.render if isinstance(clips, DeferredClips) else None
        signature = inputs.shape, inputs.dtype, render, options
        if signature not in self.captured:
            self._call_counts[signature] += 1
            if self._call_counts[signature] > EAGER_CALL_COUNT and len(labels) and not self._has_failed:
                self._capture(signature, lambda *batch: create_phases(*batch, *options), clips, labels)
        if step := self.captured.get(signature):
            step.inputs.copy_(inputs, non_blocking=True)
            step.labels.copy_(labels, non_blocking=True)
            return [graph.replay for graph in step.graphs]
        self.release_scarce_memory()
        return create_phases(clips, labels, *options)

    def release_scarce_memory(self) -> None:
        """Drop the graphs if eager work might not fit beside their pool. The next step captures its own again."""
        if self._is_memory_scarce and self.captured:
            torch.cuda.synchronize(self.device)
            self.captured.clear()
            torch.cuda.empty_cache()

    def _capture(
        self, signature: Hashable, create_phases: Callable[..., Sequence[Phase]], clips: Clips, labels: Tensor
    ) -> None:
        inputs, labels = get_input_tensor(clips).clone(), labels.clone()
        static_clips = replace(clips, plans=inputs) if isinstance(clips, DeferredClips) else inputs
        pool = next((step.graphs[0].pool() for step in self.captured.values()), None)
        graphs = capture_graphs(create_phases(static_clips, labels), self.device, "The training step", pool)
        if graphs is None:
            self._has_failed = self._is_memory_scarce = True
            return
        self.captured[signature] = _CapturedStep(inputs, labels, graphs)
        if len(self.captured) > MAX_SIGNATURE_COUNT:
            del self.captured[next(iter(self.captured))]
        pool_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        self._is_memory_scarce = torch.cuda.mem_get_info(self.device)[0] < pool_bytes
