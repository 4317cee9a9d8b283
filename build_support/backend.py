"""A PEP 517 backend that builds beside the torch already installed.

An isolated build would download another torch, whose CUDA major version might not be the user's.
"""

import ast
import importlib.util
import subprocess
import sys
from typing import Any

from setuptools.build_meta import *  # noqa: F403
from toolchain import OLDEST_TORCH, cuda_for_kernels, find_toolkit

NVCC_WHEELS = "cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]"


def get_requires_for_build_sdist(config_settings: Any = None) -> list[str]:
    """An sdist compiles nothing, but setup.py imports torch."""
    return [] if importlib.util.find_spec("torch") else [f"torch>={OLDEST_TORCH}"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    if missing_torch := get_requires_for_build_sdist():
        # torch pins the toolkit's version, and the extras add its compiler. Without a bound on torch,
        # pip would keep the newest toolkit, and go back to a torch so old that it pins none.
        return [*missing_torch, NVCC_WHEELS]
    cuda = cuda_for_kernels()
    # NVIDIA's wheels hold nvcc from CUDA 13 on. For older ones setup.py asks for a toolkit.
    if cuda is None or cuda[0] < 13 or find_toolkit(cuda[0]):
        return []
    return ["{}=={}.{}.*".format(NVCC_WHEELS, *cuda)]


get_requires_for_build_editable = get_requires_for_build_wheel

# pip hides the environment's packages through environment variables, which -E ignores.
_paths = subprocess.check_output([sys.executable, "-E", "-c", "import sys; print(sys.path[1:])"], text=True)
sys.path += [path for path in ast.literal_eval(_paths) if path not in sys.path]
