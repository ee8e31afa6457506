"""The disk cache of frozen streams' features. A key covers the clip and everything that its features depend on."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import av
import numpy as np
import torch
from torch import Tensor

from fastvar.config.conversion import to_plain
from fastvar.data.dali.description import describe_scoring_rule
from fastvar.models.network import Network
from fastvar.ops.core.extension import get_cpu_target
from fastvar.ops.dispatch import FusedModule, are_kernels_enabled
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Sample
from fastvar.utils.disk_cache import DiskCache
from fastvar.utils.errors import VideoError
from fastvar.utils.serialization import compute_checksum
from fastvar.video.factory import open_video
from fastvar.video.file_source import VideoFileSource
from fastvar.video.index_cache import index_videos
from fastvar.video.source import VideoSource

_CODE_PATTERNS = ("_C*.so", "data/**/*.py", "inference/scoring*.py", "models/**/*.py", "ops/**/*.py", "video/*.py")
# These select and label the clips, or affect only training. Any other `data.*` setting is part of the key.
_UNRELATED_DATA_KEYS = {
    "holdout",
    "partition",
    "test_share",
    "background",
    "window",
    "workers",
    "prepared",
    "root",
    "columns",
    "time_unit",
    "label_fps",
    "group_pattern",
}
_weight_checksums: WeakKeyDictionary[Network, tuple[object, str]] = WeakKeyDictionary()


class FeatureCache:
    """The features of `stream` in `dtype`, by clip identity. It holds nothing for a network that is not frozen."""

    def __init__(self, stream: Stream, dtype: torch.dtype) -> None:
        self.is_enabled = (description := stream.network.describe_features()) is not None
        self._store = DiskCache("features")
        self._prefix = _compute_stream_digest(stream, dtype, description) if self.is_enabled else ""

    def get_many(self, identities: Sequence[str | None]) -> list[Tensor | None]:
        """Return the float32 features [D] for each of `identities`, or None for a miss."""
        if not self.is_enabled:
            return [None] * len(identities)
        values = self._store.get_many([f"{self._prefix}|{identity}" for identity in identities])
        return [torch.from_numpy(np.frombuffer(value, np.float32).copy()) if value else None for value in values]

    def put_many(self, features: Mapping[str, Tensor]) -> None:
        """Store float32 CPU `features` [D] by clip identity."""
        self._store.put_many({f"{self._prefix}|{key}": row.numpy().tobytes() for key, row in features.items()})


def compute_clip_identity(source: VideoSource) -> str:
    """Return text that is equal for the same frames of copies of one file or frame directory. Raises VideoError."""
    assert source.path is not None
    metadata = source.metadata if isinstance(source, VideoFileSource) else index_videos([source.path])[source.path]
    if isinstance(metadata, VideoError):
        raise metadata
    return f"{metadata.digest}|{source.frame_offset}|{hashlib.sha256(source.timestamps.tobytes()).hexdigest()}"


def list_clip_identities(samples: Sequence[Sample]) -> list[str | None]:
    """Return the identity that each of `samples` has on disk now, or None if it cannot be opened."""
    index_videos(sample.path for sample in samples)  # in parallel
    identities: list[str | None] = [None] * len(samples)
    for index, sample in enumerate(samples):
        with suppress(VideoError):
            identities[index] = compute_clip_identity(open_video(sample))
    return identities


def compute_backbone_checksum(network: Network) -> str:
    """Return the checksum of all weights of `network` but its head's. It is recomputed only after they change."""
    tensors = {name: tensor for name, tensor in network.state_dict().items() if not name.startswith("head.")}
    versions = [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors.values()]
    if network not in _weight_checksums or _weight_checksums[network][0] != versions:
        checksum = compute_checksum({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, "")
        _weight_checksums[network] = versions, checksum
    return _weight_checksums[network][1]


def _compute_stream_digest(stream: Stream, dtype: torch.dtype, description: object) -> str:
    device = stream.device
    rule = describe_scoring_rule(stream.data, device)
    parts = [
        description,
        compute_backbone_checksum(stream.network),
        {key: value for key, value in to_plain(stream.data).items() if key not in _UNRELATED_DATA_KEYS}
        | {"scales": bool(stream.data.scales)},
        to_plain(stream.normalization),
        str(dtype),
        [
            are_kernels_enabled(),
            *(module.fused for module in stream.network.modules() if isinstance(module, FusedModule)),
        ],
        [rule["pipeline"], rule.get("dali_version"), rule.get("nvdec") is not None],
        # Rounding depends on the kernels that a device selects, and on how threads divide a sum.
        torch.cuda.get_device_name(device) if device.type == "cuda" else [get_cpu_target(), torch.get_num_threads()],
        _compute_code_digest(),
    ]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


@cache
def _compute_code_digest() -> str:
    digest = hashlib.sha256(repr((torch.__version__, sorted(av.library_versions.items()))).encode())
    for pattern in _CODE_PATTERNS:
        for path in sorted(Path(__file__).parents[1].glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
