"""Synthetic fingerprints, for matching more videos than a test can encode."""

import numpy as np

from fastvar.structures.fingerprints import FINGERPRINT_DTYPE

_DESCRIPTORS = ("motion", "appearance", "view")


def create_random_fingerprints(count, seed=0):
    """Return `count` unrelated videos of equal length and color."""
    random = np.random.default_rng(seed)
    videos = np.zeros(count, FINGERPRINT_DTYPE)
    videos["content"] = np.frombuffer(random.bytes(16 * count), "S16")
    videos["frame_count"], videos["duration"], videos["motion_level"], videos["appearance_level"] = 100, 4, 5, 30
    for name in _DESCRIPTORS:
        videos[name] = random.normal(0, 30, videos[name].shape).clip(-127, 127)
    return videos


def create_noisy_copies(videos, relative_error):
    """Return `videos` as if re-encoded: with other exact hashes, and descriptors that differ by `relative_error`."""
    copies = create_random_fingerprints(len(videos), seed=1)
    for name in _DESCRIPTORS:
        copies[name] = (videos[name] + relative_error * copies[name]).round().clip(-127, 127)
    return copies
