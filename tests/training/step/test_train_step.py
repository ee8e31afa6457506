import re
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastvar
from fastvar.config.training import TrainConfig
from fastvar.recipes.config import load_config
from fastvar.training.step import out_of_memory
from fastvar.training.step.optimizer import compute_learning_rate, group_parameters
from fastvar.training.step.train_step import TrainStep

CPU = torch.device("cpu")


def create_small_network(norm=True):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8) if norm else nn.Identity(),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32, 3),
    ]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def make_batch(size=6, seed=0):
    return torch.randn(size, 3, 4, 4, generator=torch.Generator().manual_seed(seed)), torch.arange(size) % 3


def copy_state(step):
    return {name: tensor.clone() for name, tensor in step.get_state().items() if not name.startswith("scaler")}


@pytest.mark.parametrize("clip_norm", [0.0, 0.1, 1e3])
@pytest.mark.parametrize(("name", "optimizer_type"), [("sgd", "SGD"), ("adam", "Adam"), ("adamw", "AdamW")])
def test_step_matches_a_plain_pytorch_loop(name, optimizer_type, clip_norm):
    network, plain = create_small_network(norm=False), create_small_network(norm=False)
    step = TrainStep(network, TrainConfig(optimizer=name, weight_decay=0.1, clip_norm=clip_norm), CPU)
    groups = [{"params": [p for p in plain.parameters() if p.dim() > 1], "weight_decay": 0.1}]
    groups.append({"params": [p for p in plain.parameters() if p.dim() == 1], "weight_decay": 0})
    optimizer = getattr(torch.optim, optimizer_type)(groups, **{"momentum": 0.9} if name == "sgd" else {})
    for number, rate in enumerate([0.05, 0.02, 0.01]):
        clips, labels = make_batch(seed=number)
        step.optimizer.set_learning_rate(rate)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(plain(clips), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), clip_norm or torch.inf)
        optimizer.step()
        torch.testing.assert_close(step(clips, labels), loss)
    torch.testing.assert_close(network.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("parts", [2, 4, 6])
def test_accumulation_matches_a_full_batch_update(parts):
    steps = [
        TrainStep(create_small_network(norm=False), TrainConfig(lr=0.1, batch_size=6, accumulate=n), CPU)
        for n in (1, parts)
    ]
    torch.testing.assert_close(*(step(*make_batch(5)) for step in steps))
    torch.testing.assert_close(*(step.get_state() for step in steps))


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_overflow_skips_the_update_even_on_the_first_step(name):
    step, expected_step = (TrainStep(create_small_network(), TrainConfig(optimizer=name), CPU) for _ in range(2))
    clips, labels = make_batch()
    for _ in range(2):
        step(clips * torch.inf, labels)
        assert step.consecutive_overflow_count == 1
        step(clips, labels), expected_step(clips, labels)
    torch.testing.assert_close(step.get_state(), expected_step.get_state(), atol=0, rtol=0)
    assert step.totals.tolist() == [*expected_step.totals[:3].tolist(), 2]


def test_fp16_lowers_its_scale_until_it_matches_fp32():
    half, full = (
        TrainStep(create_small_network(), TrainConfig(lr=0.1), CPU, dtype) for dtype in (torch.float16, torch.float32)
    )
    half.loss_scale.fill_(2**24)
    while half(*make_batch()) and half.consecutive_overflow_count:
        assert half.loss_scale == 2**24 / 2**half.consecutive_overflow_count
    full(*make_batch())
    assert 1 < half.loss_scale < 2**24
    torch.testing.assert_close(copy_state(half), copy_state(full), atol=2e-3, rtol=0)


@pytest.mark.parametrize("kernels", ["fused", "reference"])
def test_last_batch_of_one_trains_without_updating_statistics(kernels):
    network = fastvar.create_model("mcn", 3, backbone="resnet18", width=0.125, kernels=kernels)
    step, before = TrainStep(network, TrainConfig(), CPU), deepcopy(network.state_dict())
    assert step(torch.randn(1, 1, 3, 32, 32), torch.tensor([1]), 16).isfinite()
    changed = [name for name, tensor in network.state_dict().items() if not torch.equal(tensor, before[name])]
    assert "head.bias" in changed
    assert not [name for name in changed if "running" in name]


@pytest.mark.parametrize(("name", "dtype"), [("sgd", torch.bfloat16), ("adamw", torch.float16)])
def test_step_reads_no_value_on_the_host(name, dtype):
    """Reading one would stall a GPU, and a CUDA graph would freeze it, the learning rate in particular."""
    called = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(str(function))
            return function(*args, **kwargs or {})

    network = fastvar.create_model("mcn", 3, width=0.125)
    step, labels = TrainStep(network, TrainConfig(optimizer=name), CPU, dtype), torch.arange(2)
    with OperatorRecorder():
        step(torch.randn(2, 2, 3, 32, 32), labels)
    assert f"aten._fused_{name}_.tensor_lr" in called
    assert not called & {"aten._local_scalar_dense.default", "aten.nonzero.default", "aten.lift_fresh.default"}


def test_flow_stream_uses_the_published_learning_rates():
    network = fastvar.create_model("flow", 3, width=0.125)
    groups = group_parameters(network, load_config("flow").streams["flow"].train)
    settings = {parameter: key for key, parameters in groups.items() for parameter in parameters}
    first, head = network.first_convolution, network.head
    assert [settings[p] for p in (first.weight, first.bias, head.weight, head.bias)] == [
        (5, 1e-4),
        (10, 0),
        (1, 1e-4),
        (2, 0),
    ]
    assert settings[next(m for m in network.modules() if hasattr(m, "running_mean")).bias] == (1, 0)


def test_schedules_yield_expected_learning_rates():
    def list_learning_rates(plateaus=None, **settings):
        return [compute_learning_rate(TrainConfig(lr=1, **settings), step, 100, plateaus) for step in range(100)]

    assert list_learning_rates(plateaus=2) == pytest.approx([0.01] * 100)
    assert list_learning_rates() == pytest.approx([1] * 60 + [0.1] * 25 + [0.01] * 15)
    assert list_learning_rates(schedule="steps", decay_steps=50) == pytest.approx([1] * 50 + [0.1] * 50)
    combined = list_learning_rates(plateaus=1, schedule="plateau_and_steps", decay_steps=50)
    assert combined == pytest.approx([0.1] * 50 + [0.01] * 50)
    cycle = list_learning_rates(schedule="one_cycle")
    assert cycle[:21] == sorted(cycle[:21]) and cycle[20:] == sorted(cycle[20:], reverse=True)
    assert cycle[20] == pytest.approx(1, abs=1e-3) and 0 < cycle[-1] < 1e-3


@pytest.mark.parametrize(
    ("max_batch_size", "message"), [(5, "train.accumulate=4 .* train.batch_size=4"), (0, "Not even one")]
)
def test_memory_hint_names_a_setting_that_fits(max_batch_size, message):
    def allocate(_, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError

    network = create_small_network()
    network.register_forward_pre_hook(allocate)
    assert re.search(message, out_of_memory.create_memory_hint(TrainStep(network, TrainConfig(), CPU), *make_batch(16)))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "sgd"), (torch.float16, "adamw")])
def test_cuda_graph_matches_eager_steps(dtype, name):
    device, steps = torch.device("cuda", 0), []
    for uses_graph in (False, True):
        step = TrainStep(
            create_small_network().to(device), TrainConfig(optimizer=name, cuda_graph=uses_graph), device, dtype
        )
        for number, size in enumerate([6, 6, 6, 6, 3, 6, 6, 6]):
            step.optimizer.set_learning_rate(0.01 * number)
            clips, labels = (tensor.to(device) for tensor in make_batch(size, number))
            step(clips * (torch.inf if number == 6 else 1), labels, 6)
        assert bool(step.graphs and step.graphs.captured) == uses_graph
        steps.append(step)
    torch.testing.assert_close(*(step.get_state() for step in steps), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(*(step.totals for step in steps), atol=1e-2, rtol=1e-3)
