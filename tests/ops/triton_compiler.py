"""Compiles Triton kernels without a GPU."""

import subprocess

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def compile_without_spills(kernel, types, constants, architecture, output_directory, warp_count, stage_count=3):
    """Return `kernel` compiled for aligned arguments. A parameter that is not in `types` or `constants` is an i32."""
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    aligned = [p.num for p in kernel.params if signature[p.name][0] in "*i" and not p.do_not_specialize]
    source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned})
    options = {"num_warps": warp_count, "num_stages": stage_count}
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    path = output_directory / "cubin"
    path.write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    assert "STACK:0 " in usage and "LOCAL:0 " in usage
    return compiled
