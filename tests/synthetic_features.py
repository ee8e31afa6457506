"""Features with the structure of an encoder's: classes, groups of similar clips, and correlated dimensions."""

from pathlib import Path

import torch

from fastvar.structures.samples import Sample

CLASSES = list("abcde")


def create_features(group_count, group_size=1, signal=1.0, seed=0, domain=0, width=300):
    """Return features and samples, with `group_count` groups for each of `CLASSES`.

    A `domain` fixes the classes and the mean.
    """
    domain_generator, generator = torch.Generator().manual_seed(10_000 + domain), torch.Generator().manual_seed(seed)
    basis, centers = (
        torch.randn(rows, columns, generator=domain_generator) for rows, columns in ((24, width), (5, 24))
    )
    labels = torch.arange(len(CLASSES)).repeat_interleave(group_count)
    factors = signal * centers[labels] + torch.randn(len(labels), 24, generator=generator)
    factors = factors.repeat_interleave(group_size, 0)
    factors += 0.3 * torch.randn(factors.shape, generator=generator)
    features = (
        torch.randn(width, generator=domain_generator) * 4
        + factors @ basis
        + 3 * torch.randn(len(factors), width, generator=generator)
    )
    samples = [
        Sample(Path(f"{row}.mp4"), int(labels[row // group_size]), str(row // group_size))
        for row in range(len(features))
    ]
    return features, samples
