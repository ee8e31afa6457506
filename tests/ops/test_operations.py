from pathlib import Path

import pytest
import torch

import fastvar
from fastvar.ops import dispatch
from fastvar.ops.catalog import load_operations
from fastvar.ops.core import extension
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.dispatch import Operation
from fastvar.ops.tvl1.solver import TVL1
from tests.ops.tuning.fake_operations import WrongGradient


@pytest.mark.parametrize("name", load_operations())
def test_kernel_matches_reference(name, target):
    operation = load_operations()[name]
    if target.type not in operation.devices:
        pytest.skip("no kernel for this device")
    assert operation.verify_examples(target) is None


def test_catalog_lists_every_operation():
    assert set(load_operations()) == {
        *("average_pool", "batch_norm", "bias_relu", "bias_relu_pool", "depthwise_norm", "first_convolution"),
        *("flow_render", "gemm_conv", "lstm", "max_pool", "md3d", "rgb_conv_relu", "sd3d"),
        *("stem3d", "tvl1", "winograd", "int8_attention", "int8_feed_forward", "int8_linear"),
        *("add_layer_norm", "linear_activation", "rotary"),
    }


@pytest.mark.parametrize("module_path", ["pool.py", "convolution_kernels/conv7x7_triton.py", "core/tilings.py"])
def test_build_id_depends_on_modules_in_subpackages(module_path, monkeypatch):
    build_id, modified_path = extension.get_build_id(), Path(dispatch.__file__).parent / module_path
    monkeypatch.setattr(
        Path, "read_bytes", lambda path, read=Path.read_bytes: read(path) + b"#" * (path == modified_path)
    )
    assert extension.get_build_id.__wrapped__() != build_id


def make_doubling_operation(kernel, monkeypatch):
    monkeypatch.setattr(dispatch, "OPERATIONS", {})
    return Operation("double", kernel, lambda x: 2 * x, lambda generator, dtype: [make_ramp(dtype)])


def make_ramp(dtype):
    return torch.arange(9, dtype=dtype).requires_grad_()


@pytest.mark.parametrize(
    "kernel", [lambda x: 2.1 * x, lambda x: x / x * x * 2, lambda x: 2 * x[1:], WrongGradient.apply, lambda x: 1 / 0]
)
def test_verify_examples_rejects_incorrect_kernel(kernel, monkeypatch):
    assert make_doubling_operation(kernel, monkeypatch).verify_examples(torch.device("cpu"))


def test_verify_examples_accepts_correct_kernel(monkeypatch):
    assert make_doubling_operation(lambda x: x + x, monkeypatch).verify_examples(torch.device("cpu")) is None


def test_relative_error_is_infinite_for_nan():
    assert compute_relative_error(torch.tensor([torch.nan]), torch.ones(1)) == torch.inf


@pytest.mark.parametrize(("name", "training"), [("mcn", True), ("mcn", False), ("mdf", True)])
def test_disable_kernels_prevents_every_extension_call(name, training, monkeypatch):
    model = fastvar.create_model(name, 3, size=32, width=0.25, pretrained=False).train(training)
    dispatch.disable_kernels()
    monkeypatch.setattr(extension, "call", lambda kernel, *_: pytest.fail(f"{kernel} was called"))
    with torch.set_grad_enabled(training):
        assert model(torch.randn(2, 2, 3, 32, 32)).isfinite().all()
    assert fastvar.tvl1(torch.zeros(2, 8, 8, dtype=torch.uint8)).shape == (1, 2, 8, 8)
    assert TVL1.get_code_path(torch.device("cpu")) == "reference"
