"""Flow records in memory, addressed by video and field. One store serves all the loaders of a process on a device.

Nothing is evicted, since training reads fields at random. A video's records are freed with the last reference to its
`VideoFlow`.
"""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from fastvar.config.data import DataConfig
from fastvar.devices.capture_lock import use_gpu
from fastvar.devices.cuda_runtime import resolve_device_index
from fastvar.ops.flow.flow_records import RECORD_ALIGNMENT
from fastvar.ops.tvl1.solver import TVL1
from fastvar.optical_flow.batch_solver import IndexPair
from fastvar.optical_flow.fields import FieldFormat, get_spans, read_records
from fastvar.optical_flow.memory import GpuMemory, HostMemory
from fastvar.optical_flow.resampling import count_required_fields
from fastvar.utils.errors import UserError
from fastvar.video.source import VideoSource


@dataclass(eq=False)
class VideoFlow:
    """The retained records of one video in one format."""

    video_key: str | None
    field_format: FieldFormat
    addresses: np.ndarray  # int64 [fields]: where each record starts, or 0 if it is not retained
    blocks: list[Tensor] = field(default_factory=list)  # the owners of that memory


class LoadedFields(NamedTuple):
    """The result of `FlowStore.load_fields`."""

    addresses: np.ndarray  # int64, one for each requested field
    transient_blocks: list[Tensor]  # the owners of the records that were not retained
    is_stored: bool  # every field is now retained or on disk


class FlowStore:
    """The flow records on `device`. Threads may share it.

    Attributes:
        anchor: A small allocation on the device. Plans hold addresses as offsets from it.
        prepared_videos: Keeps flow that was solved ahead of training until the loaders refer to it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with use_gpu():
            self._memory = GpuMemory(device) if device.type == "cuda" else HostMemory()
            self.anchor = torch.empty(RECORD_ALIGNMENT, dtype=torch.uint8, device=device)
        self.prepared_videos: list[VideoFlow] = []
        self._videos: WeakValueDictionary[tuple[str, FieldFormat, str], VideoFlow] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get_video_flow(self, video: VideoSource, config: DataConfig) -> VideoFlow:
        """Return the entry of `video` in the format of `config`. Raises VideoError if the video has no flow."""
        field_count = count_required_fields(video, config.flow_rate)
        flow = VideoFlow(
            video.cache_key, FieldFormat.from_config(config, video.aspect_ratio), np.zeros(field_count, np.int64)
        )
        if flow.video_key is None:
            return flow
        key = flow.video_key, flow.field_format, TVL1.get_code_path(self.device)
        with self._lock:
            return self._videos.setdefault(key, flow)

    def load_fields(self, flow: VideoFlow, video: VideoSource, field_indices: np.ndarray, retain: bool) -> LoadedFields:
        """Make the fields `field_indices` of `video` readable on the device. With `retain`, add them to `flow`."""
        addresses = flow.addresses[field_indices]
        is_missing = addresses == 0
        missing_indices, inverse = np.unique(field_indices[is_missing], return_inverse=True)
        if not len(missing_indices):
            return LoadedFields(addresses, [], True)
        spans = get_spans(video, missing_indices.tolist(), flow.field_format.fps)
        span_addresses: dict[IndexPair, int] = {}
        retained_spans: set[IndexPair] = set()
        transient_blocks: list[Tensor] = []
        is_stored = True
        for block in read_records(video, spans, flow.field_format, self.device):
            records, is_retained = self._place_records(block.records, retain)
            span_addresses.update(zip(block.spans, list_record_addresses(records), strict=True))
            (flow.blocks if is_retained else transient_blocks).append(records)
            retained_spans.update(block.spans if is_retained else ())
            is_stored &= is_retained or block.is_on_disk
        new_addresses = np.array([span_addresses[span] for span in spans], np.int64)
        is_new_retained = np.array([span in retained_spans for span in spans])
        flow.addresses[missing_indices[is_new_retained]] = new_addresses[is_new_retained]
        addresses[is_missing] = new_addresses[inverse]
        return LoadedFields(addresses, transient_blocks, is_stored)

    def _place_records(self, records: Tensor, retain: bool) -> tuple[Tensor, bool]:
        try:
            return self._memory.place_records(records, retain)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"{self.device} has no free memory for {records.nbytes / 1e6:.0f} MB of optical flow. "
                "Stop other programs on it, or lower train.batch_size"
            ) from error


def list_record_addresses(block: Tensor) -> Sequence[int]:
    """Return the address of each row of `block`, uint8 [records, record length]."""
    return range(block.data_ptr(), block.data_ptr() + block.nbytes, block.shape[1])


_stores: dict[tuple[int, torch.device], FlowStore] = {}  # keyed by process id too, since locks do not survive a fork


def get_flow_store(device: torch.device | str) -> FlowStore:
    """Return this process's store on `device`."""
    key = os.getpid(), resolve_device_index(device)
    return _stores.get(key) or _stores.setdefault(key, FlowStore(key[1]))


def release_prepared_flow() -> None:
    """Let flow that was solved ahead of training be freed once no loader refers to it."""
    for store in list(_stores.values()):
        store.prepared_videos = []
