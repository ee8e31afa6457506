"""The extension's sources under Clang, with torch's OpenMP runtime in place of LLVM's."""

import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ADAPTER = ROOT / "csrc/clang_openmp.cpp"
CLANG = shutil.which("clang++")

pytestmark = pytest.mark.skipif(CLANG is None, reason="needs clang++")


def compile_object(source, directory, *flags):
    output = directory / f"{source.parent.name}.{source.stem}.o"
    command = [CLANG, "-std=c++17", "-fopenmp", f"-I{ROOT / 'csrc'}", *flags, "-x", "c++", "-c", source, "-o", output]
    subprocess.run(command, check=True)
    return output


def list_openmp_symbols(objects, option):
    return set(re.findall(r"__kmpc_\w+", subprocess.check_output(["nm", option, *objects], text=True)))


def test_openmp_constructs_run_on_libgomp(tmp_path):
    objects = [compile_object(source, tmp_path) for source in (ADAPTER, ROOT / "tests/openmp_check.cpp")]
    subprocess.run([CLANG, *objects, "-l:libgomp.so.1", "-o", tmp_path / "check"], check=True)
    environment = os.environ | {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
    subprocess.run([tmp_path / "check"], env=environment, check=True, timeout=60)


def test_every_kernel_compiles_and_needs_only_implemented_openmp_calls(tmp_path):
    flags = ["-DFASTVAR_TARGET=check", "-DFASTVAR_SOURCE=check", "-Xclang", "-disable-llvm-passes", "-Wno-psabi"]
    if platform.machine() == "x86_64":
        flags += ["-mavx2", "-mfma", "-mf16c"]
    sources = [*ROOT.glob("csrc/*/cpu.cpp"), *ROOT.glob("csrc/*/cuda.cu")]
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(lambda source: compile_object(source, tmp_path, *flags), sources))
    required = list_openmp_symbols(objects, "--undefined-only")
    assert "__kmpc_fork_call" in required
    assert required <= list_openmp_symbols([compile_object(ADAPTER, tmp_path)], "--defined-only")
