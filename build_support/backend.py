"""A PEP 517 backend that builds against the torch already installed.

An extension fits one torch version. An isolated build would fetch the newest torch, and the result
would not import beside the user's own.
"""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from setuptools.build_meta import *  # noqa: F403
from toolchain import find_cuda_home

SUPPORTED_TORCH = "torch>=2.11,<2.15"


def _expose_packages_of(python: str | Path) -> None:
    # pip isolates a build through environment variables, which -E ignores.
    command = [python, "-E", "-c", "import sys; print((sys.version_info[:2], sys.path[1:]))"]
    version, paths = ast.literal_eval(subprocess.check_output(command, text=True))
    if version == sys.version_info[:2]:
        sys.path += [path for path in paths if path not in sys.path]


def _target_of_uv() -> Path:
    """uv builds in an environment of its own, first on PATH, and does not say which one it installs into.

    This follows its order: the active environment, then `.venv`, then the system's.
    """
    later_folders = os.environ["PATH"].partition(os.pathsep)[2]
    on_path = Path(shutil.which("python3", path=later_folders) or sys.executable)
    local = Path(os.environ.get("PWD", ""), ".venv", "bin", "python")
    return local if local.exists() and not (on_path.parents[1] / "pyvenv.cfg").exists() else on_path


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    if importlib.util.find_spec("torch") is None:
        # torch pins the toolkit's version; the extras add its compiler.
        return [SUPPORTED_TORCH, "cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]"]

    import torch

    # pip would build for this torch, and then replace it with one that the result does not fit.
    if not Requirement(SUPPORTED_TORCH).specifier.contains(str(torch.__version__), prereleases=True):
        sys.exit(
            f"paddle_ops needs {SUPPORTED_TORCH}, but torch {torch.__version__} is installed. "
            "To try it untested, add --no-build-isolation --no-deps."
        )

    cuda = torch.version.cuda
    # NVIDIA's wheels hold nvcc from CUDA 13 on. For older ones setup.py asks for a toolkit.
    if cuda is None or cuda.startswith("12.") or find_cuda_home(cuda.split(".")[0]):
        return []
    return [f"cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]=={cuda}.*"]


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel

_expose_packages_of(sys.executable)
if "UV" in os.environ and importlib.util.find_spec("torch") is None:
    _expose_packages_of(_target_of_uv())
