"""Builds `fastvar._C` from `csrc` with ninja. It needs neither libtorch nor a CUDA toolkit."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"

# Every cpu.cpp is compiled once per target. The narrowest is first: where objects share an inline function,
# the linker keeps the first copy, and that one has to run on every processor.
CPU_TARGETS = {"portable": ""}
if platform.machine() == "x86_64":
    CPU_TARGETS["avx2"] = "-mavx2 -mfma -mf16c"
    CPU_TARGETS["avx512"] = CPU_TARGETS["avx2"] + " -mavx512f -mavx512bw -mavx512vl -mavx512dq"
    CPU_TARGETS["avx512bf16"] = CPU_TARGETS["avx512"] + " -mavx512bf16 -mavx512vnni"

RULES = """\
rule cxx
  command = {cxx} -std=c++17 -O3 -fPIC -fopenmp -fvisibility=hidden -fno-math-errno -Wall -Wno-psabi \
-I{csrc} $flags -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = {cxx} -shared $in {openmp} -ldl -lpthread -o $out
"""

# The compiler parses a .cu file's device code too, and -O1 or higher discards it.
CUDA_HOST_FLAGS = "-O2 -x c++ -DFASTVAR_TARGET=cuda -Wno-unknown-pragmas -Wno-strict-aliasing"


def embed_sources(path: Path) -> None:
    """Writes the files of `csrc` as a C++ constant, so that NVRTC and the host compiler get the same sources."""
    files = sorted(file for file in CSRC.rglob("*") if file.suffix in (".h", ".cuh", ".cu", ".cpp"))
    sources = json.dumps({file.relative_to(CSRC).as_posix(): file.read_text("utf-8") for file in files})
    text = f'extern "C" const char fastvar_sources[] = R"fastvar({sources})fastvar";\n'
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def quote_path(path: object) -> str:
    """Returns `path` quoted for the shell and escaped for ninja."""
    return shlex.quote(str(path)).replace("$", "$$")


def is_clang(compiler: str) -> bool:
    return b"__clang__" in subprocess.check_output([*shlex.split(compiler), "-dM", "-E", "-x", "c++", os.devnull])


def generate_ninja_file(compiler: str, library_name: str) -> str:
    """Returns the text of a build.ninja that compiles `csrc` with `compiler` and links `library_name`."""
    python_flags = f"-O1 -I{quote_path(pybind11.get_include())} -I{quote_path(sysconfig.get_path('include'))}"
    build_edges = [
        (f"binding.{sys.implementation.cache_tag}.o", CSRC / "binding.cpp", python_flags),
        ("driver.o", CSRC / "driver.cpp", ""),
        ("sources.o", Path("sources.cpp"), ""),
    ]
    openmp = "-fopenmp"
    if is_clang(compiler):
        build_edges.append(("clang_openmp.o", CSRC / "clang_openmp.cpp", ""))
        openmp = "-l:libgomp.so.1"
    for source in sorted(CSRC.glob("*/cuda.cu")):
        name = source.parent.name
        build_edges.append((f"{name}.cuda.o", source, f"{CUDA_HOST_FLAGS} -DFASTVAR_SOURCE={name}/cuda.cu"))
    for target, flags in CPU_TARGETS.items():
        for source in sorted(CSRC.glob("*/cpu.cpp")):
            build_edges.append((f"{source.parent.name}.{target}.o", source, f"{flags} -DFASTVAR_TARGET={target}"))

    text = RULES.format(cxx=compiler, csrc=quote_path(CSRC), openmp=openmp)
    for output, source, flags in build_edges:
        escaped = str(source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        text += f"build {output}: cxx {escaped}\n  flags = {flags}\n"
    return text + f"build {library_name}: link {' '.join(edge[0] for edge in build_edges)}\n"


def check_build_tools(compiler: str) -> None:
    """Exits with installation instructions if `compiler` or Python.h is missing."""
    if not shutil.which(shlex.split(compiler)[0]):
        sys.exit(
            f"fastvar needs a C++ compiler, and {compiler} was not found. Install one "
            "(Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++), or set CXX to its path."
        )
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        sys.exit(
            "fastvar needs Python's header files, and Python.h was not found. Install them "
            "(Debian, Ubuntu: apt install python3-dev; Fedora: dnf install python3-devel)."
        )


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compiler = os.environ.get("CXX") or next(filter(shutil.which, ("g++", "clang++")), "g++")
        check_build_tools(compiler)
        destination = Path(self.get_ext_fullpath(ext.name))
        build_directory = ROOT / "build/ninja"
        build_directory.mkdir(parents=True, exist_ok=True)
        embed_sources(build_directory / "sources.cpp")
        (build_directory / "build.ninja").write_text(generate_ninja_file(compiler, destination.name))
        subprocess.run(["ninja", "-C", build_directory], check=True)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build_directory / destination.name, destination)


def list_packages() -> list[str]:
    """Returns each directory of `fastvar`, and those of `configs` as `fastvar.configs`."""
    packages = []
    for directory, name in (("fastvar", "fastvar"), ("configs", "fastvar.configs")):
        children = find_namespace_packages(ROOT / directory)
        packages += [name, *(f"{name}.{child}" for child in children)]
    return packages


setup(packages=list_packages(), ext_modules=[Extension("fastvar._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
