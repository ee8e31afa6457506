"""The autotuner, with real subprocesses. Fake operations replace GPU kernels on the CPU."""

import copy
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode

import fastvar
from fastvar.check import format_timings
from fastvar.ops import autotune, dispatch
from fastvar.ops.batch_norm.layer import BatchNorm
from fastvar.ops.catalog import load_operations
from fastvar.ops.core import dry_run, extension
from fastvar.ops.core.comparison import compute_relative_error, measure_error
from fastvar.ops.dispatch import set_kernels
from fastvar.ops.tuning import selection
from fastvar.ops.tuning.client import ServerProcess
from fastvar.ops.tuning.selection import KernelSelector, select_fastest
from fastvar.ops.tuning.signature import TensorSpec, Tuning, create_arguments, describe_call
from fastvar.ops.tuning.store import ResultStore
from fastvar.ops.tuning.tasks import BASELINE, Result, ResultKey
from fastvar.ops.tvl1.solver import TVL1, solve_tvl1
from fastvar.utils.console import print_notice_once
from tests.flows import make_translating_frames
from tests.ops.tuning.fake_operations import FAKE_OPERATIONS

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def shared_server():
    """One server for the CPU tests, since each would import torch."""
    server = ServerProcess(CPU)
    yield server
    server.close()


@pytest.fixture
def create_selector(shared_server, tmp_path, monkeypatch):
    """Returns a function that installs a new selector, as a new process would have. They share one cache."""
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path))
    monkeypatch.setattr(dispatch, "OPERATIONS", load_operations() | FAKE_OPERATIONS)
    monkeypatch.setattr(autotune, "OPERATIONS", dispatch.OPERATIONS)
    monkeypatch.setattr(selection, "_selectors", {})
    monkeypatch.setattr(KernelSelector, "_schedule_shutdown", lambda *_: None)
    print_notice_once.cache_clear()

    def install_selector(device=CPU, timeout_seconds=60, allow_server=True):
        selector = selection._selectors[device] = KernelSelector(device, timeout_seconds)
        if not allow_server:
            monkeypatch.setattr(selector, "_run_on_server", lambda tasks: pytest.fail(f"{tasks} ran"))
        elif device == CPU:
            selector._server = shared_server
            monkeypatch.setattr(selector, "close", lambda: None)
        return selector

    yield install_selector
    for selector in selection._selectors.values():
        selector.close()


def select_candidate(name, batch_size=4, width=8, device=CPU):
    return FAKE_OPERATIONS[name].select_candidate(torch.ones(batch_size, width, device=device, requires_grad=True))


def tune_operation(selector, name, widths=(8,), recorded=None):
    def run_model():
        return [select_candidate(name, width=width, device=selector.device) for width in widths]

    return autotune.tune_with_selector(run_model, selector, recorded)


def get_errors(selector):
    return {key.candidate.removeprefix("triton "): value.error_message for key, value in selector.store.results.items()}


def test_failing_candidates_are_reported_once_and_stored(create_selector, capsys):
    selector = create_selector(timeout_seconds=4)
    selected = tune_operation(selector, "mixed", widths=(8, 16))
    assert [row["candidate"] for row in selected["choices"]] == ["triton fast"] * 2
    errors = get_errors(selector)
    assert errors[BASELINE] is errors["slow"] is errors["fast"] is None
    assert "error in torch.float32" in errors["wrong"] and "error in torch.float32" in errors["wrong_gradient"]
    assert "no kernel image" in errors["raises"] and "Segmentation" in errors["crashes"] and "4 s" in errors["hangs"]
    assert capsys.readouterr().err.count("is not used") == 5

    warm_selector = create_selector(allow_server=False)
    assert tune_operation(warm_selector, "mixed", widths=(8, 16)) == selected == json.loads(json.dumps(selected))
    assert get_errors(warm_selector) == errors


@pytest.mark.parametrize(("name", "expected"), [("fast", "cuda"), ("slow", None), ("wrong", None)])
def test_default_kernel_is_selected_only_if_correct_and_faster(create_selector, name, expected):
    tune_operation(create_selector(), name)
    assert select_candidate(name) == select_candidate(name, batch_size=3) == expected


def test_untuned_call_uses_only_verified_default_kernels(create_selector):
    create_selector()
    names = ["slow", "wrong", "crashes", "tilings"]
    assert [select_candidate(name) for name in names] == ["cuda", None, None, None]
    create_selector(allow_server=False)
    assert [select_candidate(name) for name in names] == ["cuda", None, None, None]


def test_failure_at_one_shape_disables_untuned_shapes(create_selector):
    tune_operation(create_selector(), "wrong_when_large", widths=(8, 200))
    assert [select_candidate("wrong_when_large", width=width) for width in (8, 200, 300)] == ["cuda", None, None]


def test_tuning_for_training_does_not_change_scoring(create_selector):
    tune_operation(create_selector(), "tilings")
    assert select_candidate("tilings") == "triton fast"
    with torch.no_grad():
        assert select_candidate("tilings") is None


def test_verification_is_skipped_inside_backward(create_selector):
    create_selector(allow_server=False)
    x, choices = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: choices.append(select_candidate("fast")))
    x.sum().backward()
    assert choices == [None]
    create_selector()
    assert select_candidate("fast") == "cuda"


def test_recorded_choices_are_repeated_unless_they_fail(create_selector):
    recorded = tune_operation(create_selector(), "tilings")
    recorded["choices"][0]["candidate"] = "triton slow"
    assert tune_operation(create_selector(allow_server=False), "tilings", recorded=recorded) == recorded
    assert select_candidate("tilings") == "triton slow"

    recorded["environment"]["device"] = "another GPU"
    tune_operation(create_selector(allow_server=False), "tilings", recorded=recorded)
    assert select_candidate("tilings") == "triton fast"

    recorded = tune_operation(create_selector(), "wrong")
    recorded["choices"][0]["candidate"] = "cuda"
    tune_operation(create_selector(), "wrong", recorded=recorded)
    assert select_candidate("wrong") is None


def test_out_of_memory_is_not_stored(create_selector, capsys):
    tune_operation(create_selector(), "out_of_memory")
    assert select_candidate("out_of_memory") is None
    assert "out of memory" in capsys.readouterr().err
    assert set(get_errors(create_selector())) == {BASELINE}


def test_server_startup_failure_prints_notice(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "torch.py").write_text("raise ImportError('broken installation')")
    assert not KernelSelector(CPU).is_verified(FAKE_OPERATIONS["fast"], torch.float32)
    assert "broken installation" in capsys.readouterr().err
    assert not KernelSelector(CPU).store.results


def test_idle_subprocesses_exit(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path))
    monkeypatch.setattr(selection, "SERVER_IDLE_SECONDS", 0.01)
    selector = KernelSelector(CPU)
    with selector._lock:
        selector.start_server()
        pid = selector._server._process.pid
    for timer in selector._timers:
        timer.join(60)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_concurrent_stores_lose_no_results_and_ignore_corrupt_files(tmp_path):
    keys = [ResultKey("operation", "signature", batch_size, "cuda") for batch_size in range(1, 17)]
    (tmp_path / "results-0.json").write_text('[{"operation"')
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: ResultStore(tmp_path).add_results({key: Result(None, 1.5, 2)}), keys))
    assert ResultStore(tmp_path).results == dict.fromkeys(keys, Result(None, 1.5, 2))
    ResultStore(tmp_path).delete_results()
    assert not ResultStore(tmp_path).results


@given(st.lists(st.none() | st.floats(0.01, 100), min_size=1, max_size=5), st.sampled_from([1.0, 1.05]))
def test_select_fastest_requires_the_margin(times, min_speedup):
    names = [BASELINE, *map(str, range(len(times) - 1))]
    results = {name: Result("failed" if ms is None else None, ms, 1) for name, ms in zip(names, times, strict=True)}
    qualifying_times = [
        ms for ms in times[1:] if ms is not None and times[0] is not None and times[0] > min_speedup * ms
    ]
    assert results[select_fastest(results, min_speedup)].milliseconds == min(qualifying_times, default=times[0])


@given(st.lists(st.integers(2, 5), min_size=2, max_size=5), st.booleans(), st.integers(0, 3), st.booleans())
def test_created_arguments_have_their_signature(shape, is_channels_last, extra_channels, requires_grad):
    x = torch.empty(shape, dtype=torch.bfloat16)
    if is_channels_last and len(shape) >= 4:
        x = x.new_empty(shape[0], *shape[2:], shape[1] + extra_channels).movedim(-1, 1)[:, : shape[1]].detach()
    tuning = Tuning(parameter_indices=(1,))
    signature, batch_size = describe_call("name", tuning, [x.requires_grad_(requires_grad), torch.ones(3), None, 2])
    arguments = create_arguments(signature, tuning, batch_size + 1, CPU)
    assert describe_call("name", tuning, arguments) == (signature, shape[0] + 1)
    assert arguments[0].stride() == x.stride()
    assert (arguments[0].float() * 128 % 2 == 1).all()


def test_dry_run_skips_kernels_and_restores_state(monkeypatch):
    model = nn.Sequential(BatchNorm(8), nn.BatchNorm2d(8), nn.Dropout())
    x = torch.randn(2, 8, 4, 4)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    monkeypatch.setattr(extension, "call", lambda kernel, *_: pytest.fail(f"{kernel} was called"))
    with dry_run.record_calls(CPU):
        y = model(x)
    assert y.shape == x.shape and torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="only the forward pass"):
        y.sum().backward()


def test_format_timings_shows_the_selection_and_failures(create_selector, monkeypatch):
    monkeypatch.setattr(autotune, "load_operations", lambda: FAKE_OPERATIONS)
    tune_operation(create_selector(), "wrong_when_large", widths=(8, 200))
    text = format_timings(autotune.list_timings(CPU))
    assert "wrong_when_large N=4 float32[N,8]*" in text
    assert text.count("[cuda 0.") == text.count("[baseline ") == text.count("cuda FAILED (its error") == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mcn", {"batch_norm", "average_pool", "max_pool", "stem3d"}),
        ("mdf", {"batch_norm", "bias_relu", "bias_relu_pool", "md3d", "lstm", "rgb_conv_relu"}),
    ],
)
def test_recorded_model_calls_pass_verification(name, expected):
    """Records the calls on a fake GPU, where autograd cannot run, then checks the CPU kernels at those signatures."""
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad(), dry_run.record_calls(CPU) as calls:
        model = fastvar.create_model(name, 3, size=64, width=0.25)
        torch.set_autocast_enabled("cuda", True)
        try:
            model(torch.empty(4, 3, 3, 64, 64, dtype=torch.float16))
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert {signature.operation for signature, _ in calls.signatures} >= expected
    for signature, batch_size in calls.signatures:
        operation = load_operations()[signature.operation]
        if operation.is_default_kernel:
            specs = [x._replace(requires_grad=True) if isinstance(x, TensorSpec) else x for x in signature.arguments]
            signature = signature._replace(arguments=tuple(specs), grad_enabled=True)
            arguments = create_arguments(signature, operation.tuning, batch_size, CPU)
            error = measure_error(operation.kernel, operation.reference, arguments, torch.float32)
            assert error < operation.tolerances[signature.dtype], signature


def test_large_tvl1_example_reuses_slots_and_does_not_amplify_rounding():
    first, second, *settings = TVL1.large_examples[0](torch.Generator().manual_seed(0), torch.uint8)
    assert len(first) > 64 and settings[2] > 8
    assert TVL1.measure_kernel_error([first[-8:], second[-8:], *settings]) < TVL1.tolerances[torch.uint8] / 10


@pytest.mark.parametrize("name", ["mcn", "mdf"])
def test_dry_run_preserves_model_state_in_training(name):
    model = fastvar.create_model(name, 3, size=32, width=0.25)
    state = copy.deepcopy(model.state_dict())
    with dry_run.record_calls(CPU):
        logits = model(torch.empty(2, 2, 3, 32, 32))
        output = dry_run.allocate_output([2, 8, 3, 3], torch.float16, logits, None).relu_()
    assert logits.shape == (2, 3) and output.requires_grad and output.stride(1) == 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.gpu
def test_illegal_address_on_gpu_does_not_stop_other_candidates(create_selector):
    selector = create_selector(torch.device("cuda", 0))
    assert tune_operation(selector, "gpu_mixed")["choices"][0]["candidate"] == "triton fast"
    assert "CUDA error" in get_errors(selector)["illegal_address"]
    assert FAKE_OPERATIONS["wrong"](torch.ones(1, 1, device="cuda")).item() == 2


@pytest.mark.gpu
def test_tvl1_falls_back_to_the_cpu_kernel(create_selector):
    device, frames = torch.device("cuda", 0), make_translating_frames(3, 30, 37)
    key = selection.create_verify_task(TVL1, torch.uint8).key
    create_selector(device, allow_server=False).store.add_results({key: Result("no kernel image")})
    flow = solve_tvl1(frames[:-1].to(device), frames[1:].to(device))
    assert flow.device == device and torch.equal(flow.cpu(), solve_tvl1(frames[:-1], frames[1:]))
    assert TVL1.get_code_path(device) == TVL1.get_code_path(CPU)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "channels"), [("mcn", 3), ("flow", 10), ("mdf", 3)])
def test_tuned_model_matches_reference(name, channels):
    torch.manual_seed(0)
    device = torch.device("cuda", 0)
    model = fastvar.create_model(name, 5, size=64).to(device)
    reference, clips = copy.deepcopy(model), torch.randn(4, 4, channels, 64, 64, device=device)
    set_kernels(reference, "reference")

    def run_model(network=model):
        torch.manual_seed(1)
        with torch.autocast("cuda", torch.float16):
            return network.embed(clips)

    try:
        choices = autotune.tune_kernels(run_model, device)["choices"]
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
        assert any(row["candidate"] == "cuda" for row in choices)
        assert not [row for row in autotune.list_timings(device) if row["error_message"]]
        features = run_model()
        assert compute_relative_error(features, run_model(reference)) < 0.1
        features.sum().backward()
    finally:
        selection.get_selector(device)._installed.clear()


@pytest.mark.gpu
def test_check_passes_with_tf32(run_command, monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    status, output, _ = run_command("check", "--json")
    paths = {row["name"]: row["path"] for row in json.loads(output)["operations"] if row["device"] == "cuda:0"}
    assert status == 0, output
    assert paths["lstm"] == paths["tvl1"] == "cuda"
