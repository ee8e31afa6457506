"""What the tests of the flow data path share."""

import pytest
import torch
from PIL import Image

from fastvar.optical_flow import batch_solver
from fastvar.optical_flow.fields import FieldFormat, get_spans, read_records

SIZE = (64, 48)
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def count_solved_pairs(monkeypatch):
    """Return a list that receives the pair count of each call to the solver."""
    counts, solver = [], batch_solver.solve_tvl1
    monkeypatch.setattr(batch_solver, "solve_tvl1", lambda a, b: counts.append(len(a)) or solver(a, b))
    return counts


def read_fields(video, indices, size, bound, device, fps=0, is_lossless=False):
    """Return the fields `indices` as uint8 [len(indices), h, w, 2] on the CPU."""
    spans, fields = get_spans(video, indices, fps), {}
    for block in read_records(video, spans, FieldFormat(size, bound, fps, is_lossless), torch.device(device)):
        fields.update(zip(block.spans, block.records.cpu(), strict=True))
    return torch.stack([fields[span][: 2 * size[0] * size[1]].view(size[1], size[0], 2) for span in spans])


def write_flow(directory, count, name="flow_{}_{:05d}.jpg", first=0, frames=0):
    """Field i is (140 + i, 100 − i) everywhere."""
    directory.mkdir(exist_ok=True)
    for index in range(count):
        for axis, value in (("x", 140 + index), ("y", 100 - index)):
            Image.new("L", SIZE, value).save(directory / name.format(axis, first + index), quality=100)
    for index in range(frames):
        Image.new("RGB", SIZE).save(directory / f"img_{first + index:05d}.jpg")
    return directory
