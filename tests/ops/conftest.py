import pytest
import torch


@pytest.fixture
def cpu_target(target):
    if target.type != "cpu":
        pytest.skip("this kernel runs on the CPU only")


@pytest.fixture
def set_thread_count():
    thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(thread_count)
