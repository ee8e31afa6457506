"""The stored form of a video's fingerprint, which `video.fingerprint` computes and `datasets.matching` compares."""

import base64
from collections.abc import Iterable

import numpy as np

from fastvar.structures.samples import ClipMetadata

# Model files store these records, so neither the layout nor the meaning of a field may change.
FINGERPRINT_DTYPE = np.dtype(
    [
        ("content", "S16"),  # exact hash of the frames, without their timestamps
        ("frame_count", "<u4"),
        ("duration", "<f8"),  # in seconds
        ("color", "u1", 3),  # mean Y, U and V, in limited range
        ("motion_level", "<f4"),  # root mean square of the thumbnails' changes over time, in luma levels
        ("appearance_level", "<f4"),  # standard deviation of the mean thumbnail, in luma levels
        ("motion", "i1", 128),  # each of these three is a random projection, of which only the direction counts
        ("appearance", "i1", 48),
        ("view", "i1", 96),
    ]
)
# An interval of a video. `start` and `end` are fractions of its duration.
CLIP_DTYPE = np.dtype([("video", FINGERPRINT_DTYPE), ("start", "<f8"), ("end", "<f8")])
TRAINING_CLIPS_KEY = ":training_clips"  # the uint8 tensor of such records in a model file


def encode_records(records: np.ndarray) -> str:
    """Return `records` of `FINGERPRINT_DTYPE` or `CLIP_DTYPE` as text."""
    return base64.b64encode(records.tobytes()).decode()


def decode_clip_records(text: str) -> np.ndarray:
    """Return `CLIP_DTYPE` [N] for `text` from `encode_records`."""
    return np.frombuffer(base64.b64decode(text), CLIP_DTYPE)


def merge_clip_records(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Return the distinct records of `parts`, each `CLIP_DTYPE` [N], in an order that depends only on their bytes."""
    records = np.concatenate([np.zeros(0, CLIP_DTYPE), *parts])
    return np.unique(records.view(f"V{CLIP_DTYPE.itemsize}")).view(CLIP_DTYPE)


def decode_fingerprints(texts: Iterable[str]) -> np.ndarray:
    """Return `FINGERPRINT_DTYPE` [N] for `texts` from `encode_records`."""
    return np.frombuffer(b"".join(map(base64.b64decode, texts)), FINGERPRINT_DTYPE)


def create_clip_records(clips: Iterable[ClipMetadata]) -> np.ndarray:
    """Return `CLIP_DTYPE` [N] for `clips`."""
    clips = list(clips)
    records = np.zeros(len(clips), CLIP_DTYPE)
    records["video"] = decode_fingerprints(clip.fingerprint for clip in clips)
    records["start"], records["end"] = [clip.start_fraction for clip in clips], [clip.end_fraction for clip in clips]
    return records
