"""Lower bounds on the time of a training step or a forward pass that uses the library's convolutions."""

import torch
from torch import nn

from benchmarks.timing import measure_copy_bandwidth, time_interleaved, wrap_in_cuda_graph
from fastvar.devices.selection import use_autocast
from fastvar.ops.core.memory_format import to_channels_last


def record_convolutions(plain_model, clips, dtype, backward=True):
    """Return a function that runs only the convolutions of `plain_model(clips)`, and the bytes of their outputs."""
    calls = []

    def record(layer, inputs, output):
        x, weight = (to_channels_last(tensor.detach().to(dtype)) for tensor in (inputs[0], layer.weight))
        calls.append((x, weight, layer.stride, layer.padding, to_channels_last(output.detach().to(dtype))))

    layers = [layer for layer in plain_model.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    with torch.no_grad(), use_autocast(clips.device, dtype):
        plain_model(clips)
    for hook in hooks:
        hook.remove()

    def run_convolutions():
        for index, (x, weight, stride, padding, output) in enumerate(calls):
            geometry = stride, padding, [1] * len(stride), False, [0] * len(stride), 1
            torch.ops.aten.convolution(x, weight, None, *geometry)
            if backward:
                torch.ops.aten.convolution_backward(output, x, weight, None, *geometry, [index > 0, True, False])

    return run_convolutions, sum(call[-1].nbytes for call in calls)


def measure_lower_bound(plain_model, clips, dtype, backward=True):
    """Return (seconds, description) of the model's convolutions alone, plus one read and write of each output."""
    run_convolutions, output_bytes = record_convolutions(plain_model, clips, dtype, backward)
    seconds = time_interleaved({"convolutions": wrap_in_cuda_graph(run_convolutions)}, 3, max_seconds=1)["convolutions"]
    return seconds + 2 * output_bytes / measure_copy_bandwidth(), "PyTorch's convolutions"
