import pytest
import torch
import torch.nn.functional as F

from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.lstm import LSTM, LayerNormLSTMs


def make_arguments(lstm_count, batch_size, step_count, hidden_size):
    generator = torch.Generator().manual_seed(0)
    projected = torch.randn(step_count, batch_size, lstm_count, 4 * hidden_size, generator=generator).transpose(0, 2)
    recurrent = torch.randn(lstm_count, 4, hidden_size, hidden_size, generator=generator) / hidden_size**0.5
    gain, shift = torch.randn(2, lstm_count, 5, hidden_size, generator=generator) / 4
    return [tensor.requires_grad_() for tensor in (projected, recurrent, gain + 1, shift.clone())]


@pytest.mark.parametrize("sizes", [(1, 1, 1, 5), (2, 1, 3, 101), (1, 3, 16, 16), (1, 1, 2, 130)])
def test_kernel_matches_reference_at_irregular_shapes(target, sizes):
    assert LSTM.measure_kernel_error(make_arguments(*sizes), target) < 1e-4


def test_each_lstm_matches_its_equations():
    torch.manual_seed(0)
    layer, sequences = LayerNormLSTMs([3, 7], 6), [torch.randn(2, 5, 3), torch.randn(2, 5, 7)]
    for parameter in (layer.gain, layer.shift):
        parameter.data += torch.randn_like(parameter) / 4
    states = layer(*sequences).split(6, dim=2)
    for n, sequence in enumerate(sequences):
        h = c = torch.zeros(2, 6)
        for t in range(5):
            parts = layer.projections[n](sequence[:, t]).chunk(4, dim=1)
            i, f, g, o = (
                F.layer_norm(parts[k] + h @ layer.recurrent[n, k].T, (6,), layer.gain[n, k], layer.shift[n, k])
                for k in range(4)
            )
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * F.layer_norm(c, (6,), layer.gain[n, 4], layer.shift[n, 4]).tanh()
            assert compute_relative_error(states[n][:, t], h) < 1e-4


def test_layer_initializes_parameters():
    layer = LayerNormLSTMs([9], 101)
    assert sum(parameter.numel() for parameter in layer.parameters()) == 404 * (9 + 101) + 1010
    assert layer.shift.mean(2).tolist() == [[0, 1, 0, 0, 0]]
    torch.testing.assert_close(layer.recurrent @ layer.recurrent.mT, torch.eye(101).expand(1, 4, -1, -1))


def test_operators_pass_opcheck():
    arguments = make_arguments(2, 2, 3, 5)
    torch.library.opcheck(torch.ops.fastvar.lstm, arguments)
    arguments = [tensor.detach() for tensor in arguments]
    hidden, saved = torch.ops.fastvar.lstm(*arguments)
    torch.library.opcheck(torch.ops.fastvar.lstm_backward, (hidden, *arguments[1:], saved))
