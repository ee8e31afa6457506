import threading
from types import SimpleNamespace

import pytest
import torch

from fastvar.ops.core import extension
from fastvar.ops.tuning.warmup import start_compilation, start_verification

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("device", "expected"), [(GPU, [torch.bfloat16, torch.float32]), (torch.device("cpu"), [])])
def test_start_compilation_requests_each_dtype_once_on_a_gpu(monkeypatch, device, expected):
    dtypes = []
    monkeypatch.setattr(extension, "precompile_cuda_kernels", lambda device, dtype: dtypes.append(dtype))
    start_compilation(device, torch.bfloat16, torch.float32, torch.float32)
    assert dtypes == expected


def test_start_verification_returns_before_the_checks_end():
    has_returned, is_complete = threading.Event(), threading.Event()
    wait_results = []
    first = SimpleNamespace(get_code_path=lambda device: wait_results.append(has_returned.wait(10)))
    start_verification(GPU, first, SimpleNamespace(get_code_path=lambda device: is_complete.set()))
    has_returned.set()
    assert is_complete.wait(10) and wait_results == [True]
