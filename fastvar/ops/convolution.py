"""2D and 3D convolutions on channels-last tensors, with a kernel selected by shape, dtype and device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastvar.ops.convolution_kernels import conv3d_stats, conv7x7
from fastvar.ops.convolution_kernels.cpu import CpuConvolution, Epilogue, get_output_shape, is_size_preserving
from fastvar.ops.convolution_kernels.gemm import GEMM_CONV
from fastvar.ops.convolution_kernels.winograd import WINOGRAD
from fastvar.ops.core.dry_run import allocate_output, is_dry_run
from fastvar.ops.core.memory_format import to_channels_last
from fastvar.ops.dispatch import FusedModule, get_compute_dtype, needs_gradient

Sizes = tuple[int, ...]

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, fused: bool = True
) -> Tensor:
    """Return the result of `conv2d` or `conv3d` in channels-last memory format.

    Args:
        x: [B,C,H,W] or [B,C,T,H,W].
        weight: [K,C,*kernel size]. Under autocast, pass the float32 weights uncast.
        bias: [K].
        stride: One value for each axis after C.
        padding: Likewise, in zeros on each side.
        fused: False selects PyTorch's operators.
    """
    if not fused:
        return _convolve_with_pytorch(x, weight, bias, stride, padding)
    return _convolve(x, weight, bias, stride, padding, False)[0]


def convolve_with_sums(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, fused: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Like `convolve`. Also return partial sums [parts,2,K] of the output and its squares, if the kernel has them."""
    if not fused:
        return _convolve_with_pytorch(x, weight, bias, stride, padding), None
    return _convolve(x, weight, bias, stride, padding, True)


def select_epilogue_kernel(
    x: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    residual: Tensor | None = None,
    parameters: Sequence[Tensor | None] = (),
) -> Callable[[Epilogue], Tensor] | None:
    """Return a function that convolves `x` and applies an epilogue in the same pass, or None if no kernel can.

    Such kernels have no gradient. `residual` is the epilogue's, and `parameters` are the other tensors it depends on.
    """
    if not x.is_cpu or needs_gradient(x, weight, residual, *parameters):
        return None
    x = x.to(get_compute_dtype(x))
    weight, stride, padding = _drop_unused_time_taps(x, weight, stride, padding)
    operation = _select_cpu_operation(x, weight, stride, padding)
    if operation is None or (residual is not None and residual.dtype != x.dtype):
        return None
    return partial(operation.convolve_with_epilogue, x, weight, stride, padding)


def _convolve_with_pytorch(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes) -> Tensor:
    function = torch.conv2d if x.dim() == 4 else torch.conv3d
    dtype = get_compute_dtype(x)
    if x.is_cuda and is_dry_run():  # skips cuDNN's search, which would delay the autotuner
        return allocate_output(get_output_shape(x, weight, bias, [*stride, *padding]), dtype, x, weight, bias)
    if x.is_cpu and x.shape[1] < 16 and max(weight.shape[2:]) == 1 and max(stride) > 1 and max(padding) == 0:
        # On several threads, oneDNN's weight gradient for these shapes writes past its buffer.
        x, stride = x[tuple(slice(None, None, step) for step in (1, 1, *stride))], (1,) * len(stride)
    if x.is_cpu and dtype.itemsize == 2 and _has_onednn_defect(x, weight, stride):
        float_operands = [None if tensor is None else tensor.to(dtype).float() for tensor in (x, weight, bias)]
        with torch.autocast("cpu", enabled=False):
            return _convolve_with_pytorch(*float_operands, stride, padding).to(dtype)  # type: ignore[arg-type, call-arg]
    return to_channels_last(function(to_channels_last(x), weight, bias, stride, padding))


def _has_onednn_defect(x: Tensor, weight: Tensor, stride: Sizes) -> bool:
    """Return whether oneDNN's 16-bit kernels may be wrong, because the kernel is longer than `x` along an axis.

    In PyTorch 2.14, the weight gradient for a clip of two frames, or a strided input of one column, holds
    uninitialized memory. Only a forward pass of stride 1 is correct.
    """
    is_too_short = any(size < tap_count for size, tap_count in zip(x.shape[2:], weight.shape[2:], strict=True))
    return is_too_short and (torch.is_grad_enabled() or max(stride) > 1)


def _drop_unused_time_taps(x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes) -> tuple[Tensor, Sizes, Sizes]:
    """For a clip of one frame, remove the outer time taps of `weight`, which read only padding."""
    if x.dim() == 5 and x.shape[2] == 1 and weight.shape[2] == 3 and padding[0] == 1:
        return weight[:, :, 1:2], (1, *stride[1:]), (0, *padding[1:])
    return weight, stride, padding


def _select_cpu_operation(x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes) -> CpuConvolution | None:
    if x.is_cpu and weight.is_cpu:  # PyTorch reports a device mismatch
        for operation in (WINOGRAD, GEMM_CONV):
            if operation.can_use_kernel(x, weight, None, stride, padding):
                return operation
    return None


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, with_sums: bool
) -> tuple[Tensor, Tensor | None]:
    x = x.to(get_compute_dtype(x))
    weight, stride, padding = _drop_unused_time_taps(x, weight, stride, padding)
    if (operation := _select_cpu_operation(x, weight, stride, padding)) is not None:
        y, sums = operation.convolve(x, weight, bias, stride, padding, with_sums)
        return y, sums if with_sums else None
    if x.is_cuda:
        is_same_size = with_sums and is_size_preserving(weight, stride, padding)
        if is_same_size and (candidate := conv3d_stats.STEM3D.select_candidate(x, weight, bias)):
            return conv3d_stats.convolve(x, weight, bias, candidate)
        is_stem = bias is None and (*stride, *padding) == conv7x7.GEOMETRY
        if is_stem and (candidate := conv7x7.CONV7X7.select_candidate(x, weight, with_sums)):
            return conv7x7.convolve(x, weight, candidate)
    if x.dim() == 5 and len(x) == 1 and x.is_cpu and x.dtype == weight.dtype == torch.float32 and _HAS_ONEDNN:
        # For one small clip, PyTorch would select its native kernel, which is several times slower.
        y = torch.mkldnn_convolution(to_channels_last(x), weight, bias, padding, stride, (1, 1, 1), 1)
        return to_channels_last(y), None
    if x.dtype.itemsize == 2 and weight.dtype == torch.float32:  # the kernels accept this mix without autocast
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return _convolve_with_pytorch(x, weight, bias, stride, padding), None


class _Convolution(FusedModule):
    weight: Tensor
    bias: Tensor | None
    stride: Sizes
    padding: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, bias=bias)
        self.weight.data = to_channels_last(self.weight.data)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, self.stride, self.padding, self.fused)


class Conv2d(_Convolution, nn.Conv2d):
    """`nn.Conv2d` without groups or dilation, computed by `convolve`."""


class Conv3d(_Convolution, nn.Conv3d):
    """`nn.Conv3d` without groups or dilation, computed by `convolve`."""
