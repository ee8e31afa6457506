"""The GPU tier's decisions, with CUDA calls replaced so that they run on the CPU."""

from contextlib import nullcontext

import pytest
import torch

from fastvar.optical_flow import memory

GIB = 1 << 30


@pytest.mark.parametrize(
    ("free", "total", "expected"), [(79, 80, True), (33, 80, True), (32, 80, False), (4, 4, True), (3.5, 4, False)]
)
def test_gpu_keeps_memory_free_for_training(monkeypatch, free, total, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIB, total * GIB))
    assert memory.has_gpu_capacity(torch.device("cuda", 0), GIB) == expected


def test_processes_share_the_host_capacity(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    capacity_bytes = memory.get_host_capacity()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert 0 < memory.get_host_capacity() < capacity_bytes / 2


@pytest.mark.parametrize(("capacity_bytes", "max_slab_count"), [(192, 9), (9999, 2)])
def test_records_spill_to_slabs_until_capacity_or_pinning_runs_out(monkeypatch, capacity_bytes, max_slab_count):
    slabs, gpu_capacity = [], iter([True])

    def allocate_slab(_, byte_count):
        if len(slabs) == max_slab_count:
            raise RuntimeError("CUDA error: out of memory")
        slabs.append(torch.empty(byte_count, dtype=torch.uint8))
        return slabs[-1]

    for name in ("use_stream", "get_default_stream"):
        monkeypatch.setattr(memory, name, nullcontext)
    monkeypatch.setattr(memory, "create_background_stream", lambda _: None)
    monkeypatch.setattr(memory, "has_gpu_capacity", lambda *_: next(gpu_capacity, False))
    monkeypatch.setattr(memory, "get_host_capacity", lambda: capacity_bytes)
    monkeypatch.setattr(memory, "allocate_slab", allocate_slab)
    monkeypatch.setattr(memory, "SLAB_BYTES", 128)
    record_memory = memory.GpuMemory(torch.device("cpu"))
    blocks = [torch.full((3, 16), index, dtype=torch.uint8) for index in range(7)]
    placed = [record_memory.place_records(block, retain=True) for block in blocks]
    assert [is_retained for _, is_retained in placed] == [True] * 5 + [False] * 2
    assert all(torch.equal(records, block) for (records, _), block in zip(placed, blocks, strict=True))
    expected_addresses = [slab.data_ptr() + offset for slab in slabs for offset in (0, 48)]
    assert [records.data_ptr() for records, _ in placed[1:5]] == expected_addresses
    assert record_memory.host_bytes == 192
    placed.clear()
    assert record_memory.host_bytes == 0
