import pytest
import torch

from fastvar.ops.core.nvrtc import load_nvrtc


@pytest.fixture(scope="session")
def nvrtc():
    if torch.version.cuda is None:
        pytest.skip("needs the NVRTC of a CUDA build of torch")
    return load_nvrtc()
