"""How the binding is compiled: by setup.py, and by this script when an import meets another torch.

A wheel holds this file beside the binding's sources. Run there, it writes `_C.so` into a given folder.
"""

import os
import sys
from pathlib import Path

import torch
from torch.utils import cpp_extension

COMPILE_FLAGS = ["-O2", "-g0", "-std=c++20", "-fvisibility=hidden", "-DNDEBUG"]
LINK_FLAGS = ["-s", "-ldl"]
if torch.version.cuda:
    COMPILE_FLAGS.append("-DPADDLE_OPS_WITH_CUDA")
    LINK_FLAGS.append("-ltorch_cuda")


def units(sources: Path) -> list[str]:
    return sorted(map(str, sources.glob("binding/units/*.cpp")))


def compile_into(folder: str) -> None:
    import ninja

    # An environment that was not activated has its ninja off PATH.
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR
    sources = Path(__file__).parent
    cpp_extension.load(
        "_C",
        units(sources),
        extra_cflags=COMPILE_FLAGS,
        extra_ldflags=LINK_FLAGS,
        extra_include_paths=[str(sources)],
        build_directory=folder,
    )


if __name__ == "__main__":
    compile_into(sys.argv[1])
