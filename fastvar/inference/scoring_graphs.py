"""Replays a network's inference passes from CUDA graphs."""

import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import chain
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastvar.devices.cuda_graph import EAGER_CALL_COUNT, CudaGraph, capture_graphs
from fastvar.devices.cuda_runtime import CudaEvent, get_current_stream
from fastvar.devices.selection import use_autocast
from fastvar.models.network import Network


@dataclass
class _CapturedPass:
    graph: CudaGraph
    clips: Tensor
    features: Tensor


class _NetworkGraphs:
    """The graphs of one network. It holds no reference to the network, so both are freed together."""

    def __init__(self, addresses: list[int]) -> None:
        self.addresses = addresses
        self.captured: dict[Hashable, _CapturedPass | None] = {}  # None where the capture failed
        self._call_counts: Counter[Hashable] = Counter()
        self._lock = threading.Lock()  # threads share each graph's input and output
        self._last_use = CudaEvent()

    def embed_clips(self, network: Network, clips: Tensor, dtype: torch.dtype) -> Tensor:
        signature = clips.shape, clips.dtype, dtype
        with self._lock:
            self._call_counts[signature] += 1
            if self._call_counts[signature] == EAGER_CALL_COUNT + 1:
                self.captured[signature] = _capture_pass(network, clips.clone(), dtype)
            if captured := self.captured.get(signature):
                stream = get_current_stream(clips.device)
                stream.wait_event(self._last_use)
                captured.clips.copy_(clips)
                captured.graph.replay()
                features = captured.features.clone()
                self._last_use.record(stream)
                return features
        return _embed_eagerly(network, clips, dtype)


_graphs: WeakKeyDictionary[Network, _NetworkGraphs] = WeakKeyDictionary()


def embed_passes(network: Network, passes: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return the float32 features [B, D] of each pass's clips [B, N, C, H, W], computed in `dtype`.

    On a GPU, a network in evaluation mode is captured once a shape recurs. Weights may change in place between calls.
    """
    if not passes[0].is_cuda or network.training:
        return [_embed_eagerly(network, clips, dtype) for clips in passes]
    addresses = [tensor.data_ptr() for tensor in chain(network.parameters(), network.buffers())]
    graphs = _graphs.get(network)
    if graphs is None or graphs.addresses != addresses:
        graphs = _graphs[network] = _NetworkGraphs(addresses)
    with torch.cuda.device(passes[0].device), torch.inference_mode(False), torch.no_grad():
        return [graphs.embed_clips(network, clips, dtype) for clips in passes]


def release_graphs(network: Network) -> None:
    """Free the graphs of `network`, and the GPU memory that they reserve."""
    _graphs.pop(network, None)


def _embed_eagerly(network: Network, clips: Tensor, dtype: torch.dtype) -> Tensor:
    with use_autocast(clips.device, dtype):
        return network.embed(clips).float()


def _capture_pass(network: Network, clips: Tensor, dtype: torch.dtype) -> _CapturedPass | None:
    outputs: list[Tensor] = []
    graphs = capture_graphs([lambda: outputs.append(_embed_eagerly(network, clips, dtype))], clips.device, "Scoring")
    return _CapturedPass(graphs[0], clips, outputs[0]) if graphs else None
