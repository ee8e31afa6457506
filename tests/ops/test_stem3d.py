import pytest
import torch
from torch import nn

from fastvar.ops.batch_norm.layer import BatchNorm
from fastvar.ops.convolution import Conv3d
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.core.memory_format import to_channels_last
from fastvar.ops.dispatch import set_kernels
from fastvar.ops.stem3d import stem3d

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernels", ["fused", "reference"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("batch_size", "segments", "channels"), [(2, 4, 32), (1, 5, 96), (3, 1, 32), (2, 3, 24)])
def test_stem3d_matches_torch_layers(batch_size, segments, channels, training, kernels, device):
    torch.manual_seed(0)
    layers = nn.Sequential(Conv3d(channels, 64, 3, padding=1), BatchNorm(64)).to(device).train(training)
    torch_layers = nn.Sequential(nn.Conv3d(channels, 64, 3, padding=1), nn.BatchNorm3d(64)).double().train(training)
    torch_layers.load_state_dict(layers.state_dict())
    set_kernels(layers, kernels)
    frames = torch.randn(batch_size * segments, channels, 9, 10, requires_grad=True)
    output_gradients = torch.randn(2, batch_size, 64, segments, 9, 10)

    def compute_results(u, a, modules):
        loss = (torch.stack([u, a]) * output_gradients.to(u)).sum()
        return u, a, *torch.autograd.grad(loss, [frames, *modules.parameters()]), *modules.buffers()

    conv_output = torch_layers[0](
        frames.double().view(batch_size, segments, channels, 9, 10).transpose(1, 2).contiguous()
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = compute_results(*stem3d(frames.to(device), segments, *layers), layers)
    assert (
        max(
            map(
                compute_relative_error,
                actual,
                compute_results(conv_output, torch_layers[1](conv_output).relu(), torch_layers),
            )
        )
        < 1e-4
    )
    assert all(out.movedim(1, -1).is_contiguous() for out in actual[:2])


@pytest.mark.parametrize("device", DEVICES)
def test_stem3d_does_not_copy_frames(device):
    frames = to_channels_last(torch.randn(8, 32, 8, 8, device=device))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        stem3d(frames, 4, Conv3d(32, 32, 3, padding=1).to(device), BatchNorm(32).to(device))
    assert frames.data_ptr() in saved
