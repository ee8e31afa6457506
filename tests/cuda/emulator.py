"""Builds the CUDA sources with the host compiler, under a sanitizer, as a stand-in for the extension."""

import fcntl
import importlib.util
import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parents[2]
# Fibers would interleave ThreadSanitizer's shadow call stack, so its reports have the inlined frames only.
SANITIZER_FLAGS = {
    "asan": "-fsanitize=address,alignment -fno-sanitize-recover=all",
    "tsan": "-fsanitize=thread --param=tsan-instrument-func-entry-exit=0",
}
SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    "TSAN_OPTIONS": "halt_on_error=1",
}
# The sanitizer that this process was started under, if any.
ACTIVE = next((name for name in SANITIZER_FLAGS if f"lib{name}" in os.environ.get("LD_PRELOAD", "")), None)


def get_build_directory(sanitizer):
    return ROOT / "build" / f"emulated-{sanitizer}.{sys.implementation.cache_tag}"


def build_target(sanitizer, target):
    """Builds `_C.so` or `tvl1_race_check` under `asan` or `tsan`, and returns its path."""
    import ninja
    import pybind11

    python_flags = f"-O0 -I'{pybind11.get_include()}' -I'{sysconfig.get_path('include')}'"
    kernel_flags = f"-O1 -g1 -x c++ {SANITIZER_FLAGS[sanitizer]} -fno-strict-aliasing -DFASTVAR_TARGET=emulated"
    runtime_flags = "-O2 -fno-builtin" + " -DWITH_ADDRESS_SANITIZER" * (sanitizer == "asan")
    runtime = {f"{name}.o": (f"tests/cuda/{name}.cpp", runtime_flags) for name in ("block_scheduler", "memory_order")}
    library = {"binding.o": ("csrc/binding.cpp", python_flags), "driver.o": ("csrc/driver.cpp", "-O0")}
    for path in sorted(ROOT.glob("csrc/*/cuda.cu")):
        flags = f"{kernel_flags} -include ../../tests/cuda/emulation.h"
        library[f"{path.parent.name}.o"] = path.relative_to(ROOT), flags
    steps = runtime | library | {"tvl1_race_check.o": ("tests/cuda/tvl1_race_check.cpp", kernel_flags)}
    lines = [
        "rule cxx",
        "  command = g++ -std=c++17 -fPIC -fvisibility=hidden -I../../csrc $flags -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = g++ $flags {SANITIZER_FLAGS[sanitizer]} $in -pthread -o $out",
        *(f"build {output}: cxx ../../{source}\n  flags = {flags}" for output, (source, flags) in steps.items()),
        f"build _C.so: link {' '.join(runtime | library)}\n  flags = -shared",
        f"build tvl1_race_check: link {' '.join(runtime)} tvl1_race_check.o\n",
    ]
    directory = get_build_directory(sanitizer)
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (directory / "build.ninja").write_text("\n".join(lines))
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "--quiet", "-C", directory, target], check=True)
    return directory / target


def run_pytest(*arguments, sanitizer="asan"):
    """Runs the `emulated` tests in a new process: the sanitizer has to be loaded before Python."""
    build_target(sanitizer, "_C.so")
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (f"lib{sanitizer}.so", "libstdc++.so")
    ]
    environment = os.environ | SANITIZER_OPTIONS | {"LD_PRELOAD": ":".join(preload)}
    if sanitizer == "tsan":  # it cannot see libgomp's synchronization
        environment["OMP_NUM_THREADS"] = "1"
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider", "-m", "emulated"]
    return subprocess.run([*command, *arguments], cwd=ROOT, env=environment, check=False).returncode


@cache
def load_library(real):
    """The extension, with every kernel that has a CUDA version replaced by that version."""
    spec = importlib.util.spec_from_file_location("emulated._C", get_build_directory(ACTIVE) / "_C.so")
    emulated = importlib.util.module_from_spec(spec)

    def call(name, target, *rest):
        try:
            return emulated.call(name, "emulated", *rest)
        except ValueError as error:
            if not str(error).startswith("no kernel"):
                raise
        return real.call(name, target, *rest)

    spec.loader.exec_module(emulated)
    return SimpleNamespace(**vars(real) | {"call": call})


if __name__ == "__main__":
    sys.exit(run_pytest(*sys.argv[1:]))
