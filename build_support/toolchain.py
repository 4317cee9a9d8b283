"""Finds the CUDA compiler and libraries that match the installed torch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# Used with no GPU in sight. 8.0 code also runs on 8.6 and 8.9, and newer cards compile the PTX.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"


def with_wgmma(architectures: str) -> str:
    """Compiles 9.0 as 9.0a, which adds wgmma. No later card runs 9.0a's PTX, so a request for PTX stays."""
    hopper = {"9.0": "9.0a", "9.0+PTX": "9.0a;9.0+PTX", "Hopper": "9.0a;9.0+PTX"}
    return ";".join(hopper.get(name, name) for name in re.split("[ ;]", architectures))


def wheel_folders(cuda_major: str) -> list[Path]:
    """The folders of NVIDIA's wheels that hold cuBLAS and, from CUDA 13, nvcc."""
    names = (f"cu{cuda_major}", "cublas")
    folders = (Path(entry, "nvidia", name) for entry in sys.path for name in names)
    return [folder for folder in folders if folder.is_dir()]


def find_cuda_home(cuda_major: str) -> Path | None:
    """The first toolkit whose nvcc has this major version."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    compilers = [Path(home, "bin", "nvcc") for home in homes if home]
    compilers += [Path(found) for found in [shutil.which("nvcc")] if found]
    compilers += [home / "bin" / "nvcc" for home in [Path("/usr/local/cuda"), *wheel_folders(cuda_major)]]
    for nvcc in filter(Path.is_file, compilers):
        # nvcc may be a wrapper script: only a dry run says where its toolkit is.
        steps = subprocess.run([nvcc, "--dryrun", "-c", "probe.cu"], capture_output=True, text=True).stderr
        top = re.search(r"^#\$ TOP=(.*)$", steps, re.MULTILINE)
        if top and f"-D__CUDACC_VER_MAJOR__={cuda_major} " in steps:
            return Path(top[1]).resolve()
    return None
