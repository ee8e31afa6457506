"""Each check of the simulator fails on a planted bug, and passes once it is fixed. These run on the simulator only."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastvar.devices.cuda_graph import capture_graph
from fastvar.devices.cuda_runtime import allocate_host_tensor, use_stream, wait_for_stream
from fastvar.ops.core import extension
from tests.devices.simulator import device
from tests.devices.simulator.device import GPU, ViolationError

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def violations(monkeypatch):
    messages = []
    monkeypatch.setattr(device, "write_log", lambda violation: messages.append(violation))
    return messages


def capture_function(function, pool=None):
    with use_stream(torch.cuda.Stream()):
        return capture_graph(function, pool)


def test_host_and_device_memory_do_not_mix():
    x = torch.ones(1, 2, 2, 8, device=GPU)
    assert (x + torch.tensor(1.0)).device == GPU and x.cpu().is_cpu
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(8)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(ViolationError, match="CPU kernel"):
        extension.call("average_pool", x.cpu(), x)


@pytest.mark.parametrize("is_write", [False, True])
def test_another_stream_must_wait(is_write):
    x, side_stream = torch.ones(4, device=GPU), torch.cuda.Stream()
    if is_write:
        torch.cuda.synchronize()
        x.sum()
    access = x.zero_ if is_write else x.sum
    with use_stream(side_stream):
        with pytest.raises(ViolationError, match="without waiting"):
            access()
        side_stream.wait_stream(torch.cuda.default_stream())
        access()
    torch.cuda.synchronize()


def test_a_cuda_kernel_must_wait():
    x = torch.ones(1, 2, 2, 8, device=GPU)
    with use_stream(torch.cuda.Stream()), pytest.raises(ViolationError, match="without waiting"):
        extension.call("average_pool", x, torch.empty_like(x))
    torch.cuda.synchronize()


def test_the_host_must_wait_for_a_download():
    pinned = allocate_host_tensor([4], torch.float32, GPU).copy_(torch.ones(4, device=GPU), non_blocking=True)
    with pytest.raises(ViolationError, match="the host reads"):
        pinned.numpy()
    wait_for_stream(GPU)
    assert pinned.numpy().sum() == 4


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_of_another_stream_needs_record_stream(violations, is_recorded):
    with use_stream(torch.cuda.Stream()):
        x = torch.ones(4, device=GPU)
        wait_for_stream(GPU)
    x.sum()
    if is_recorded:
        x.record_stream(torch.cuda.current_stream())
    del x
    assert ["record_stream" in message for message in violations] == [True] * (not is_recorded)


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor([1.0]),
        lambda _: ThreadPoolExecutor(1).submit(torch.cuda.synchronize).exception(),
    ],
)
def test_synchronization_invalidates_a_capture(synchronize):
    x = torch.ones(4, device=GPU)
    synchronize(x)
    with pytest.raises(RuntimeError, match="captur"):
        capture_function(lambda: synchronize(x))


def test_an_earlier_autograd_graph_invalidates_a_capture():
    weight = torch.ones(4, device=GPU, requires_grad=True)
    loss = weight.sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="still alive"):
        capture_function(lambda: weight.sum().backward())
    del loss
    capture_function(lambda: weight.sum().backward())


def test_a_replay_repeats_python_values_and_addresses():
    total, state = torch.zeros((), device=GPU), {"rate": 1, "x": torch.ones((), device=GPU)}
    graph = capture_function(lambda: total.add_(state["rate"] * state["x"]))
    assert total.item() == 0
    state["rate"] = 100
    state["x"].fill_(2)
    graph.replay()
    assert total.item() == 2
    state["x"] = torch.ones((), device=GPU)
    with pytest.raises(ViolationError, match="freed after the capture"):
        graph.replay()


def test_a_replay_overwrites_later_graphs_of_its_pool():
    x, outputs = torch.ones(4, device=GPU), []
    first = capture_function(lambda: x * 2)
    second = capture_function(lambda: outputs.append(x * 3), first.pool())
    second.replay()
    assert outputs[0].tolist() == [3] * 4
    first.replay()
    assert outputs[0].isnan().all()


def test_a_freed_address_is_rejected():
    x = torch.ones(4, device=GPU)
    address = x.data_ptr() + 4
    assert device.find_allocation(address).kind == "device"
    del x
    with pytest.raises(ViolationError, match="freed"):
        device.find_allocation(address)
