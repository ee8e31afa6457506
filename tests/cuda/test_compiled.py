"""The machine code that NVRTC makes of the CUDA sources."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastvar.ops.core import extension

knobs = pytest.importorskip("triton").knobs

# For each architecture, the element type that --amp uses on it.
AMP_TYPES = {70: "fp16", 75: "fp16", 80: "bf16", 90: "bf16", 120: "bf16"}
VARIANTS = [
    pytest.param(architecture, element_type, marks=() if element_type == amp_type else pytest.mark.slow)
    for architecture, amp_type in AMP_TYPES.items()
    for element_type in extension.ELEMENT_TYPES.values()
]


def dump_kernel(kernel, architecture, option, directory):
    """Returns cuobjdump's output for one kernel."""
    image = extension.get_cuda_compiler().get_image(kernel, architecture)
    path = directory / f"{image.symbol[-200:]}.cubin"
    path.write_bytes(image.code)
    environment = os.environ | {"NVDISASM_PATH": str(Path(knobs.nvidia.nvdisasm.path).parent)}
    command = [knobs.nvidia.cuobjdump.path, option, "--function", image.symbol, path]
    return subprocess.check_output(command, text=True, env=environment)


@pytest.mark.parametrize(("architecture", "element_type"), VARIANTS)
def test_no_kernel_spills_or_needs_too_much_shared_memory(nvrtc, architecture, element_type, tmp_path):
    if architecture not in nvrtc.architectures:
        pytest.skip(f"NVRTC {nvrtc.version} does not compile for sm_{architecture}")
    kernels = extension.get_cuda_compiler().select_kernels(element_type)
    assert len(kernels) > 10
    with ThreadPoolExecutor(2) as pool:
        dumps = pool.map(lambda kernel: dump_kernel(kernel, architecture, "--dump-resource-usage", tmp_path), kernels)
        for kernel, dump in zip(kernels, dumps, strict=True):
            stack, shared, local = map(int, re.search(r"STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", dump).groups())
            assert stack == local == 0 and shared <= 49 * 1024, (kernel.expression, dump)


@pytest.mark.parametrize(
    "name", ["batch_norm_row_kernel", "pool_kernel", "md3d_forward_kernel", "bias_relu_forward_kernel"]
)
def test_bandwidth_bound_kernels_use_wide_loads(nvrtc, name, tmp_path):
    kernel = next(
        kernel for kernel in extension.get_cuda_compiler().select_kernels("bf16") if name in kernel.expression
    )
    assert re.search(r"LDG(STS)?\.E(\.\w+)*\.128", dump_kernel(kernel, 90, "--dump-sass", tmp_path))
