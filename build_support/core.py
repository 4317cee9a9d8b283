"""Compiles the core: the kernels and the planners, with no torch on the include path."""

import os
import shlex
import subprocess
from pathlib import Path

from toolchain import Toolkit

HOST_FLAGS = ["-O2", "-std=c++20", "-fPIC", "-fvisibility=hidden"]
DEVICE_FLAGS = ["-O3", "-std=c++20", "--expt-relaxed-constexpr", "-Wno-deprecated-gpu-targets"]
DEVICE_FLAGS += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]
# Kernels compute in float32, so arithmetic on a 16-bit type is a mistake.
DEVICE_FLAGS += [
    f"-D__CUDA_NO_{name}__"
    for name in ("HALF_OPERATORS", "HALF2_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS")
]
# The static CUDA runtime stays hidden from torch's own.
LINK_FLAGS = ["-shared", "-s", "-Wl,--no-undefined,--exclude-libs,ALL"]

RULES = """
rule cpp
  command = $cxx $host_flags -MMD -MF $out.d -c $in -o $out
  description = Compiling $in
  depfile = $out.d
  deps = gcc
rule cu
  command = $nvcc $device_flags -MD -MF $out.d -c $in -o $out
  description = Compiling $in
  depfile = $out.d
  deps = gcc
rule link
  command = $cxx $in $link_flags -o $out
  description = Linking $out
"""


def build(sources: Path, folder: Path, toolkit: Toolkit | None, targets: list[str]) -> Path:
    """Without a toolkit, the library has only the planners. `targets` are such as sm_80 and compute_80."""
    variables = {
        "cxx": shlex.split(os.environ.get("CXX") or "c++"),
        "host_flags": [*HOST_FLAGS, f"-I{sources}"],
        "link_flags": LINK_FLAGS,
    }
    if toolkit:
        codes = [f"-gencode=arch=compute_{target.partition('_')[2]},code={target}" for target in targets]
        variables["nvcc"] = toolkit.compiler()
        variables["device_flags"] = [*DEVICE_FLAGS, f"-I{sources}", *toolkit.include_flags(), *codes]
        variables["link_flags"] = LINK_FLAGS + toolkit.link_flags()

    patterns = ["*.cu", "*.cpp"] if toolkit else ["*.cpp"]
    files = sorted(file for pattern in patterns for file in sources.rglob(pattern))
    objects = {file: folder / f"{file}.o" for file in files if sources / "binding" not in file.parents}
    library = folder / "core.so"
    lines = [f"builddir = {folder}", RULES]
    lines += [f"{name} = {shlex.join(words).replace('$', '$$')}" for name, words in variables.items()]
    lines += [f"build {made}: {file.suffix[1:]} {file}" for file, made in objects.items()]
    lines += [f"build {library}: link {' '.join(map(str, objects.values()))}", ""]

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines))
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    subprocess.run(["ninja", "-f", folder / "build.ninja", *jobs], check=True)
    return library
