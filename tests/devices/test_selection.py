"""Device selection on simulated drivers, GPUs and torch builds."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

from fastvar.devices import gpu_support, selection
from fastvar.devices.distributed import join_process_group
from fastvar.devices.nvml import Driver, Gpu, query_driver
from fastvar.utils.console import print_notice_once
from fastvar.utils.errors import UserError

V100, T4, H100, B200 = Gpu("V100", 70), Gpu("T4", 75), Gpu("H100", 90), Gpu("B200", 100)
CU130_TARGETS = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "compute_120"]


@pytest.fixture
def simulate_host(monkeypatch):
    """Installs a driver and a torch 2.14.1 build. Returns the list of the devices whose context gets created."""

    def simulate(gpus, driver_version=(13, 0), torch_cuda="13.0", initializes=True):
        available = bool(gpus and torch_cuda and initializes) and float(torch_cuda) < driver_version[0] + 1
        properties = [
            SimpleNamespace(name=gpu.name, major=gpu.architecture // 10, minor=gpu.architecture % 10) for gpu in gpus
        ]
        opened_devices = []
        monkeypatch.setattr(gpu_support, "query_driver", lambda: Driver(driver_version, tuple(gpus)) if gpus else None)
        monkeypatch.setattr(gpu_support, "get_installed_version", lambda name: None)
        monkeypatch.setattr(torch, "__version__", "2.14.1+cu130" if torch_cuda else "2.14.1+cpu")
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus) if torch_cuda else 0)  # torch asks NVML
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CU130_TARGETS)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "mem_get_info", opened_devices.append)
        return opened_devices

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    print_notice_once.cache_clear()
    return simulate


@pytest.mark.parametrize(
    ("host", "reason", "fix"),
    [
        (([H100], (13, 0), None), "built without CUDA", "pip install torch==2.14.1+cu130 --extra-index-url"),
        (([V100], (13, 0), None), "built without CUDA", "torch==2.14.1+cu126"),
        (([T4], (12, 4)), "for CUDA 13.0, and this one supports 12.4", "torch==2.14.1+cu126"),
        (([B200], (12, 8)), "supports 12.8", "torch==2.11.0+cu128"),
        (([T4], (11, 8)), "supports 11.8", "Update the NVIDIA driver"),
        (([V100],), "no code for sm_70", "torch==2.14.1+cu126"),
        (([Gpu("K80", 37)],), "no code for sm_37", "No torch build"),
        (([H100], (13, 0), "13.0", False), "could not initialize CUDA", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_an_unusable_gpu_is_explained(simulate_host, capsys, host, reason, fix):
    simulate_host(*host)
    problem = gpu_support.get_gpu_problem()
    assert host[0][0].name in problem and reason in problem and fix in problem
    assert gpu_support.list_usable_gpus() == []
    assert selection.select_device("auto") == selection.select_device() == torch.device("cpu")
    assert capsys.readouterr().err == f"Running on the CPU. {problem}\n"
    for request in (lambda: selection.select_device("cuda"), lambda: selection.validate_gpu_count(1)):
        with pytest.raises(UserError) as raised:
            request()
        assert problem in str(raised.value)


@pytest.mark.parametrize("arguments", [("train", "--gpus", "2"), ("train", "--device", "cuda")])
def test_commands_print_the_pip_command_without_a_traceback(simulate_host, run_command, arguments, tmp_path):
    simulate_host([T4, T4], (12, 4))
    status, _, errors = run_command(*arguments, "--out", tmp_path / "run")
    assert status == 2 and "pip install torch==2.14.1+cu126" in errors and "Traceback" not in errors


def test_an_installed_torchvision_is_replaced_with_torch(simulate_host, monkeypatch):
    simulate_host([V100])
    monkeypatch.setattr(gpu_support, "get_installed_version", {"torchvision": "0.29.1"}.get)
    assert "torch==2.14.1+cu126 torchvision==0.29.1+cu126" in gpu_support.get_gpu_problem()


def test_absent_and_hidden_gpus_are_not_reported(simulate_host, monkeypatch, capsys):
    simulate_host([])
    assert selection.select_device().type == "cpu"
    simulate_host([H100], initializes=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert selection.select_device().type == "cpu" and capsys.readouterr().err == ""
    with pytest.raises(UserError, match="PyTorch sees 0 GPUs"):
        selection.select_device("cuda")


def test_mixed_gpus(simulate_host):
    opened_devices = simulate_host([V100, Gpu("RTX 4090", 89), H100, Gpu("Future", 130)])
    assert gpu_support.list_usable_gpus() == [1, 2, 3]
    assert [selection.select_device()] == opened_devices == [torch.device("cuda", 1)]
    for name, message in (("cuda:0", "V100"), ("cuda:4", "sees 3 GPUs")):
        with pytest.raises(UserError, match=message):
            selection.select_device(name)


def test_a_busy_gpu_is_an_error(simulate_host, monkeypatch):
    def fail(device):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nFor debugging consider")

    simulate_host([H100])
    monkeypatch.setattr(torch.cuda, "mem_get_info", fail)
    with pytest.raises(UserError, match=r"cuda:0 could not be opened \(.*busy or unavailable\).*exclusive mode"):
        selection.select_device()


def test_a_distributed_process_opens_only_its_own_gpu(simulate_host, monkeypatch):
    def stop(device):
        raise InterruptedError

    opened_devices = simulate_host([H100, H100])
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "set_device", stop)
    with pytest.raises(InterruptedError), join_process_group(None):
        pass
    assert opened_devices == [torch.device("cuda", 1)]


MOCK_NVML = """
#include <string.h>
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion(int* version) { return *version = 12040, 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 2, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, const char** gpu) { return *gpu = "Tesla T4", index ? 0 : 4; }
int nvmlDeviceGetName(const char* gpu, char* name, unsigned size) { return strncpy(name, gpu, size), 0; }
int nvmlDeviceGetCudaComputeCapability(void* gpu, int* major, int* minor) { return *major = 7, *minor = 5, 0; }
"""


def test_nvml_lists_the_accessible_gpus(tmp_path):
    library = str(tmp_path / "nvml.so")
    assert query_driver(library) is None
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=MOCK_NVML, text=True, check=True)
    assert query_driver(library) == Driver((12, 4), (Gpu("Tesla T4", 75),))


@pytest.mark.gpu
def test_nvml_agrees_with_torch():
    major, minor = torch.cuda.get_device_capability(0)
    assert 10 * major + minor in [gpu.architecture for gpu in query_driver().gpus]
    assert 0 in gpu_support.list_usable_gpus() and gpu_support.get_gpu_problem(0) is None
    assert selection.select_device() == torch.device("cuda", 0)
