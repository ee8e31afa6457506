"""Loading and launching through the driver API: against a mock driver, and on a GPU."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fastvar.ops.core import extension
from fastvar.utils.errors import CudaKernelError

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def events(nvrtc, tmp_path_factory):
    """What mock_session.py printed, as {marker event: [the marker, the events up to the next marker]}."""
    headers = sorted(Path(torch.__file__).parents[1].glob("nvidia/*/include/cuda.h"))
    if not headers:
        pytest.skip("needs cuda.h from torch's CUDA runtime wheel")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers[0].parent}"]
    subprocess.run(["g++", *flags, ROOT / "tests/cuda/mock_driver.cpp", "-o", library], check=True)
    if torch.cuda.is_available():
        pytest.skip("the real driver would be loaded in place of the mock")
    output = subprocess.check_output([sys.executable, "-m", "tests.cuda.mock_session", library], cwd=ROOT, timeout=300)
    sections = {}
    for event in map(json.loads, output.splitlines()):
        if event["event"] not in ("load", "launch", "error"):
            section = sections[event["event"]] = []
        section.append(event)
    return sections


def test_driver_errors_are_raised_and_not_cached(events):
    _, out_of_memory, invalid_image, invalid_device = events["start"]
    assert out_of_memory["type"] == "OutOfMemoryError"
    assert invalid_image["type"] == invalid_device["type"] == "CudaKernelError"
    assert invalid_image["message"] == "md3d_forward: cuModuleLoadData failed with CUDA error 218: mock failure"
    assert "cuDeviceGet" in invalid_device["message"]


def test_threads_without_a_context_load_once_and_launch_on_their_streams(events):
    _, load, *launches = events["threads"]
    assert load == {"event": "load", "architecture": 90}
    assert sorted(launch["stream"] for launch in launches) == [1, 2, 3, 4]
    for launch in launches:
        assert "md3d_forward_kernelIfLi3E" in launch["name"]
        assert (launch["grid"], launch["block"]) == ([132, 1, 1], [256, 1, 1])
        assert launch["shared_bytes"] > 48 * 1024
        assert launch["pointers"] == events["start"][0]["pointers"]


def test_a_second_device_gets_its_own_code_and_limits_and_the_context_is_restored(events):
    _, load, launch = events["second_device"]  # the empty batch launches nothing
    assert load["architecture"] == 75
    assert (launch["device"], launch["grid"][0], launch["shared_bytes"]) == (1, 40, 64 * 1024)
    assert events["end"][0]["context_depth"] == 1


def test_a_missing_driver_raises_cuda_kernel_error():
    if torch.cuda.device_count():
        pytest.skip("there is a driver")
    with pytest.raises(CudaKernelError, match=r"md3d_task_count: .*(NVIDIA driver|cuInit)"):
        extension.load_library().call("md3d_task_count", "cuda", 0, 0, (torch.empty(1, 2, 4, 4, 8),))


def check_average_pool(x, out):
    expected = torch.nn.functional.avg_pool2d(x.permute(0, 3, 1, 2), 3, 1, 1).permute(0, 2, 3, 1)
    torch.testing.assert_close(out, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.gpu
def test_a_new_thread_launches_on_its_current_stream():
    x, out = torch.zeros(2, 2, 9, 9, 16, device="cuda")
    stream = torch.cuda.Stream()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(extension.call, "average_pool", x, out).result()  # before any CUDA call in that thread
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.normal_()
        extension.call("average_pool", x, out)
    stream.synchronize()
    check_average_pool(x, out)


@pytest.mark.gpu
def test_a_kernel_is_compiled_and_loaded_during_graph_capture():
    script = """
import torch
from fastvar.ops.core import extension
from tests.cuda.test_driver import check_average_pool
x, out = torch.zeros(2, 2, 9, 9, 16, device="cuda", dtype=torch.bfloat16)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    extension.call("average_pool", x, out)
x.normal_()
graph.replay()
check_average_pool(x, out)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_round_as_torch_does(dtype):
    generator = torch.Generator().manual_seed(0)
    x = (torch.randn(1, 8, 8, 64, generator=generator) * 100).to("cuda", dtype)
    bias, out = torch.randn(64, generator=generator).cuda(), torch.empty_like(x)
    extension.call("bias_relu_forward", x, bias, out, None)
    assert torch.equal(out, (x.float() + bias).relu().to(dtype))
