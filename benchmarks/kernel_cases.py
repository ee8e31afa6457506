"""Inputs and baselines of the kernel benchmarks, shared by the pytest cases and the GPU report."""

import copy

import numpy as np
import torch
from torch import nn

from benchmarks.plain_mdf import PlainMD3DCNN
from benchmarks.timing import DEVICE
from fastvar import read_frames
from fastvar.devices.selection import use_autocast
from fastvar.models.motion import view_as_clips, view_as_frames
from fastvar.ops.autotune import tune_kernels
from fastvar.ops.batch_norm.layer import BatchNorm
from fastvar.ops.convolution import Conv3d
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.core.memory_format import to_channels_last
from fastvar.ops.dispatch import TOLERANCES
from fastvar.ops.md3d import MD3DCNN
from fastvar.ops.stem3d import stem3d
from fastvar.ops.tvl1.frames import resize_frame

MD3D_SHAPES = [(64, 112), (128, 56), (128, 28), (128, 14)]  # channels and side of MDF's taps
MD3D_FRAMES = 17
FLOW_SIZE = (340, 256)


def tune_layer(function, x):
    """Select the kernels of `function(x)` for training, as the train command does, and return the selections."""
    with use_autocast(DEVICE, x.dtype):
        return tune_kernels(lambda: function(x), DEVICE).get("choices", [])


def create_forward_backward(function, parameters, x, gradient):
    """Return a function that gives `function(x)` and the gradients of `x` and `parameters`."""
    x = x.detach().requires_grad_()

    def run():
        with use_autocast(DEVICE, x.dtype):
            output = function(x)
        return output.detach(), *torch.autograd.grad(output, [x, *parameters], gradient)

    return run


class MD3DCase:
    """MD3DCNN on `clip_count` clips of MD3D_FRAMES frames [channels, side, side], forward and backward."""

    def __init__(self, clip_count, channels, side, dtype):
        torch.manual_seed(0)
        self.clip_count, self.layer = clip_count, MD3DCNN(channels).to(DEVICE)
        self.layer.weight.data += torch.randn_like(self.layer.weight) / 4
        self.x, self.gradient = (
            torch.randn(clip_count * frames, side, side, count, device=DEVICE, dtype=dtype).movedim(-1, 1)
            for frames, count in ((MD3D_FRAMES, channels), (MD3D_FRAMES - 1, 3 * channels))
        )
        # Forward reads x and writes the output. Backward reads x and the output's gradient, and writes x's.
        self.min_bytes = 3 * self.x.nbytes + 2 * self.gradient.nbytes
        self.run_fastvar = create_forward_backward(self._forward, [self.layer.weight], self.x, self.gradient)

    def _forward(self, x):
        return view_as_frames(self.layer(view_as_clips(x, MD3D_FRAMES)))

    def tune(self):
        return tune_layer(self._forward, self.x.detach().requires_grad_())

    def create_baseline(self, form, layout=torch.channels_last, compiled=False):
        """Return the same computation by `PlainMD3DCNN(form)`, on tensors that are already in `layout`."""
        module = PlainMD3DCNN(self.layer, form)
        forward = torch.compile(module, dynamic=False) if compiled else module
        x, gradient = (tensor.contiguous(memory_format=layout) for tensor in (self.x, self.gradient))
        return create_forward_backward(lambda x: forward(x, self.clip_count), list(module.parameters()), x, gradient)

    def check(self, baseline):
        """Assert that the output and the gradients agree with those of `baseline`."""
        output, x_gradient, *filter_gradients = baseline()
        expected = output, x_gradient, torch.cat([tensor.flatten(1) for tensor in filter_gradients], dim=1).T
        error = max(compute_relative_error(*pair) for pair in zip(self.run_fastvar(), expected, strict=True))
        assert error < max(TOLERANCES[self.x.dtype], 2e-3), f"the relative error of MD3DCNN is {error:.3g}"


class PlainStem(nn.Module):
    def __init__(self, segments, layout):
        super().__init__()
        self.segments, self.layout = segments, layout
        self.conv, self.norm = nn.Conv3d(96, 128, 3, padding=1), nn.BatchNorm3d(128)

    def forward(self, frames):
        clip = frames.view(-1, self.segments, *frames.shape[1:]).transpose(1, 2).contiguous(memory_format=self.layout)
        return self.norm(self.conv(clip)).relu_()


class FusedStem(nn.Module):
    def __init__(self, segments):
        super().__init__()
        self.segments = segments
        self.conv, self.norm = Conv3d(96, 128, 3, padding=1), BatchNorm(128)

    def forward(self, frames):
        return stem3d(frames, self.segments, self.conv, self.norm)[1]


class StemCase:
    """The reshape, 3×3×3 convolution, batch norm and ReLU that open MCN's 3D net, forward and backward.

    `functions` holds "fastvar", "vanilla" (PyTorch's default layout), "channels-last" and, if `compiled`, "compiled".
    """

    def __init__(self, videos, segments, side, dtype, compiled):
        torch.manual_seed(0)
        frames = torch.randn(videos * segments, 96, side, side, device=DEVICE, dtype=dtype).relu()
        gradient = torch.randn(videos, 128, segments, side, side, device=DEVICE, dtype=dtype)
        self.flop_count = 3 * 2 * gradient.numel() * 96 * 27
        plain, fused = PlainStem(segments, torch.contiguous_format).to(DEVICE), FusedStem(segments).to(DEVICE)
        fused.load_state_dict(plain.state_dict())
        tuned = copy.deepcopy(plain).to(memory_format=torch.channels_last_3d)
        tuned.layout = torch.channels_last_3d
        stems = {"fastvar": fused, "channels-last": tuned, **({"compiled": torch.compile(tuned)} if compiled else {})}
        inputs = to_channels_last(frames), to_channels_last(gradient)
        self.functions = {
            name: create_forward_backward(stem, list(stem.parameters()), *inputs) for name, stem in stems.items()
        }
        self.functions["vanilla"] = create_forward_backward(plain, list(plain.parameters()), frames, gradient)
        self._fused, self._frames = fused, inputs[0]

    def tune(self):
        return tune_layer(self._fused, self._frames.detach().requires_grad_())

    def check(self):
        """Assert that every function's output and gradients of the input and the filters agree with vanilla's."""
        expected = self.functions["vanilla"]()[:3]
        for name, function in self.functions.items():
            output_error, *gradient_errors = map(compute_relative_error, function(), expected)
            # Rounding moves a few values across the ReLU's threshold, which changes their gradients.
            assert output_error < 1e-2 and max(gradient_errors) < 6e-2, (name, output_error, gradient_errors)


def read_gray_frames(path, indices=None, size=FLOW_SIZE):
    """Return frames of a video as uint8 [T, H, W], at `size` (width, height)."""
    return torch.from_numpy(
        np.stack([resize_frame(frame, size, to_gray=True) for frame in read_frames(path, indices).numpy()])
    )


def read_frame_pairs(paths, pairs_per_video, size=FLOW_SIZE):
    """Return the first and second frames, uint8 [P, H, W] on DEVICE, of consecutive pairs from frame 20 on."""
    clips = [read_gray_frames(path, range(20, 21 + pairs_per_video), size) for path in paths]
    return torch.cat([clip[:-1] for clip in clips]).to(DEVICE), torch.cat([clip[1:] for clip in clips]).to(DEVICE)
