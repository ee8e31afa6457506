"""The int8 kernels of the transformer layers, on each CPU build."""

import copy
import gc
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastvar.ops.core import extension
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.dispatch import set_kernels
from fastvar.ops.transformer import int8, reference
from fastvar.ops.transformer.layers import FeedForward, SelfAttention, TokenLinear, TransformerBlock

property_settings = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])


def create_block(width=128, head_count=2, hidden_width=200, activation="gelu"):
    torch.manual_seed(0)
    return TransformerBlock(width, head_count, hidden_width, activation).requires_grad_(False)


def run_reference(layer, *arguments):
    layer = copy.deepcopy(layer)
    set_kernels(layer, "reference")
    return layer(*arguments)


def measure_update_error(layer, x, *arguments):
    """Excludes the residual, which would hide an error."""
    return compute_relative_error(layer(x, *arguments) - x, run_reference(layer, x, *arguments) - x)


def measure_linear_error(x, weight):
    return compute_relative_error(int8.INT8_LINEAR(x, weight, None), x.double() @ weight.double().T)


@property_settings
@given(st.integers(1, 300), st.integers(128, 1200), st.integers(8, 270), st.sampled_from(list(int8.TOLERANCES)))
def test_linear_matches_reference_at_any_shape(cpu_target, row_count, input_count, output_count, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(input_count, row_count).T, torch.randn(output_count, input_count).to(dtype)
    assert 0 < measure_linear_error(x, weight) < 0.035


@property_settings
@given(st.integers(1, 150), st.sampled_from([(2, 64), (2, 80), (13, 10), (1, 136)]), st.booleans())
def test_attention_matches_reference_at_any_shape(cpu_target, token_count, heads, has_rotary):
    (head_count, head_width), width = heads, heads[0] * heads[1]
    layer = create_block(width, head_count).attention
    layer.qkv.weight.mul_(2)  # so that attention is far from uniform
    angles = 6 * torch.rand(token_count, head_width)
    rotary = (angles.cos(), angles.sin()) if has_rotary else None
    assert 0 < measure_update_error(layer, torch.randn(2, token_count, width), rotary) < 0.06


@pytest.mark.parametrize("nonzero_count", [1, 2, 3, 4, 16, 64, 128])
def test_accumulators_do_not_overflow_for_parallel_operands(cpu_target, nonzero_count):
    """Each row is parallel or opposite to a weight row, which attains the bound of the int16 sums."""
    torch.manual_seed(0)
    indices = torch.arange(128).view(4, 32).T.flatten()[:nonzero_count]  # in the order of a word's bytes
    patterns = torch.zeros(64, 128)
    patterns[:, indices] = torch.cat([torch.ones(1, nonzero_count), torch.randn(63, nonzero_count)])
    x = torch.cat([patterns, -patterns]).repeat(1, 2)
    x[:, 128:] = 1  # raises the mean magnitude, so that the patterns are not outliers
    weight = torch.cat([patterns, -patterns]).repeat(1, 2)
    weight[:, 128:] = 0
    norms = weight.norm(dim=1)
    errors = (int8.INT8_LINEAR(x, weight, None) - x @ weight.T) / (norms[:, None] * norms)
    assert errors.abs().max() < 0.03


@pytest.mark.parametrize(("outlier_count", "max_error"), [(1, 0.025), (8, 0.025), (20, 0.1)])
def test_outlier_channels_do_not_reduce_precision(cpu_target, outlier_count, max_error):
    """The weights ignore the outliers, so the other channels determine the result. Only the largest 8 are separated."""
    torch.manual_seed(0)
    x, weight, channels = torch.randn(7, 1024), torch.randn(64, 1024), torch.randperm(1024)[:outlier_count]
    x[:, channels], weight[:, channels] = torch.tensor([100.0] * 8 + [18.0] * 12)[:outlier_count], 0
    assert measure_linear_error(x, weight) < max_error
    assert measure_linear_error(x, torch.randn(64, 1024)) < 0.025


def test_attention_keeps_many_small_probabilities(cpu_target):
    """One key has half of the probability, and 999 others share the rest."""
    layer = SelfAttention(128, 1).requires_grad_(False)
    for parameter in (*layer.qkv.parameters(), layer.projection.bias):
        parameter.zero_()
    x = torch.tensor([1.0, -1.0]).repeat(1, 1000, 64)
    x[0, 0] *= -1
    layer.qkv.bias[0], layer.qkv.weight[128, 0] = -(128**0.5) * torch.tensor(999.0).log() / 2, 1
    layer.qkv.weight[256, 0], layer.qkv.bias[256] = 1, 1  # the value is 0 for the first token, and 2 for the others
    layer.projection.weight.copy_(torch.eye(128))
    assert (layer(x) - x)[0, :, 0].tolist() == pytest.approx([1] * 1000, abs=0.02)


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_activation_matches_pytorch(cpu_target, name):
    """Only one hidden channel is nonzero, so that quantization is exact."""
    layer, values = FeedForward(128, 128, name).requires_grad_(False), [-1e4, -20, *range(-6, 7), -0.5, 2.7, 20, 1e4]
    for parameter in layer.parameters():
        parameter.zero_()
    layer.projection.weight[0, 0] = 1
    for value in values:
        layer.expansion.bias[0] = value
        expected = reference.ACTIVATIONS[name].function(layer.expansion.bias[0]).item()
        assert layer(torch.zeros(1, 1, 128))[0, 0, 0].item() == pytest.approx(expected, abs=5e-5, rel=1e-5)


def test_result_is_independent_of_batch_and_thread_count(cpu_target, set_thread_count):
    block, x = create_block(), torch.randn(5, 37, 128)
    x[1], x[2, 3, 4], x[3] = 0, torch.nan, 1e4 * x[3]
    set_thread_count(1)
    expected = torch.cat([block(sequence[None]) for sequence in x])
    set_thread_count(3)
    torch.testing.assert_close(block(x), expected, rtol=0, atol=0, equal_nan=True)
    assert expected[2].isnan().all() and expected[[0, 1, 3, 4]].isfinite().all()


def test_targets_agree(cpu_target, monkeypatch):
    """Only the rounding of float32 differs, which rarely changes an integer."""
    block, x = create_block(), torch.randn(2, 20, 128)
    actual = block(x) - x
    monkeypatch.setattr(extension, "get_cpu_target", lambda: "portable")
    assert compute_relative_error(actual, block(x) - x) < 0.2 * measure_update_error(block, x)


def test_packed_weight_follows_its_parameter():
    layer, x = TokenLinear(128, 16).requires_grad_(False), torch.randn(3, 128)
    gc.collect()
    entry_count = len(int8._packed_weights)
    assert int8.pack_weight(layer.weight) is int8.pack_weight(layer.weight)
    for modify in (partial(layer.load_state_dict, TokenLinear(128, 16).state_dict()), layer.weight.neg_, layer.half):
        modify()
        assert 0 < compute_relative_error(layer(x), run_reference(layer, x)) < 0.035
    del layer, modify
    gc.collect()
    assert len(int8._packed_weights) == entry_count


def test_gradients_and_trainable_layers_use_reference():
    block, x = create_block().half(), torch.randn(1, 5, 128, requires_grad=True)
    assert block(x).requires_grad and torch.equal(block(x), run_reference(block, x))
    with torch.no_grad():
        assert not torch.equal(block(x), run_reference(block, x))
        assert torch.equal(block.requires_grad_()(x), run_reference(block, x))


@pytest.mark.parametrize(("width", "table_shape"), [(192, (5, 64)), (128, (4, 64)), (128, (5, 32))])
def test_mismatched_shapes_raise(width, table_shape):
    with pytest.raises(RuntimeError, match=r"shape|size"):
        create_block()(torch.randn(1, 5, width), (torch.ones(table_shape),) * 2)


@pytest.mark.parametrize(
    "operation", [int8.INT8_LINEAR, int8.INT8_ATTENTION, int8.INT8_FEED_FORWARD], ids=lambda x: x.name
)
def test_operators_pass_opcheck(operation):
    arguments = operation.example(torch.Generator(), torch.float32)
    torch.library.opcheck(
        getattr(torch.ops.fastvar, operation.name), arguments, test_utils=["test_schema", "test_faketensor"]
    )
