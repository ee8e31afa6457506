import pytest
import torch

from fastvar.devices import selection
from fastvar.utils.ranks import get_rank, get_world_size


def test_world_size_is_ignored_without_a_rank(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (get_rank(), get_world_size()) == (0, 1)
    monkeypatch.setenv("RANK", "3")
    assert (get_rank(), get_world_size()) == (3, 4)


@pytest.mark.parametrize(
    ("name", "world_size", "can_share_gpu", "expected_index"),
    [("cuda:1", 1, False, 1), ("cuda:1", 3, False, 2), ("cuda:1", 3, True, 1), ("cuda", 3, True, 0)],
)
def test_process_device_follows_the_local_rank(monkeypatch, name, world_size, can_share_gpu, expected_index):
    for variable, value in {"RANK": world_size - 1, "LOCAL_RANK": world_size - 1, "WORLD_SIZE": world_size}.items():
        monkeypatch.setenv(variable, str(value))
    monkeypatch.setattr(selection, "resolve_device", torch.device)
    monkeypatch.setattr(selection, "select_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert selection.select_process_device(name, can_share_gpu=can_share_gpu) == torch.device("cuda", expected_index)
