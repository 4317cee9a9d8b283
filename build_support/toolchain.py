"""Finds the CUDA compiler and libraries, and says which cards to compile for."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

OLDEST_TORCH = "2.11"
OLDEST_NVCC = (12, 5)  # the first with cudaGetDriverEntryPointByVersion

# Used with no GPU in sight. 8.0 code also runs on 8.6 and 8.9, and newer cards compile the PTX.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"

# The names that torch accepts in TORCH_CUDA_ARCH_LIST.
FAMILIES = {
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",  # nvcc 12.8 knows neither 10.3 nor 12.1, and this code runs on those too
    "Blackwell+Tegra": "11.0",
}


class Toolkit(NamedTuple):
    home: Path
    version: tuple[int, int]

    def compiler(self) -> list[str]:
        host = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
        return [str(self.home / "bin" / "nvcc"), *host]

    def include_flags(self) -> list[str]:
        """The wheels come last: they supply only what the toolkit lacks."""
        return [f"-I{folder / 'include'}" for folder in [self.home, *wheel_folders(self.version[0])]]

    def link_flags(self) -> list[str]:
        """The static runtime matches nvcc, whichever minor version torch ships."""
        major = self.version[0]
        folders = [self.home / "lib64", *(folder / "lib" for folder in [self.home, *wheel_folders(major)])]
        libraries = ["cudart_static", f":libcublasLt.so.{major}", "dl", "rt", "pthread"]
        return [f"-L{folder}" for folder in folders] + [f"-l{library}" for library in libraries]

    def architectures_for(self, cards: set[tuple[int, int]]) -> str:
        """Cards that are older than all that this nvcc knows are left out, so that the others still work."""
        listed = subprocess.check_output([*self.compiler(), "--list-gpu-arch"], text=True)
        known = {divmod(int(number), 10) for number in re.findall(r"compute_(\d+)", listed)}
        names = []
        for card in sorted(card for card in cards if card >= min(known)):
            # The code of an x.0 runs on every x.y, and its PTX on every later card.
            target = card if card in known else max(each for each in known if each < card and not each[1])
            # 9.0 is the exception, since PTX beside 9.0a would take a second compilation.
            has_ptx = target[0] < card[0] or (card == max(cards) and card != (9, 0))
            names.append("{}.{}".format(*target) + "+PTX" * has_ptx)
        return ";".join(names) or DEFAULT_ARCHITECTURES


def targets_of(architectures: str) -> list[str]:
    """From the form of TORCH_CUDA_ARCH_LIST to nvcc's."""
    targets = []
    for asked in architectures.replace(";", " ").split():
        for name in FAMILIES.get(asked, asked).split(";"):
            parts = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", name)
            if not parts:
                sys.exit(f'TORCH_CUDA_ARCH_LIST must be a list such as "8.0;9.0+PTX", but holds "{name}".')
            number = parts[1] + parts[2]
            # 9.0a adds wgmma. No later card runs its PTX, so a request for PTX stays as it is.
            targets.append("sm_90a" if number == "90" else f"sm_{number}")
            targets += [f"compute_{number}"] if parts[3] else []
    return list(dict.fromkeys(targets))


def cuda_for_kernels() -> tuple[int, int] | None:
    """torch's CUDA version, or None for a build without kernels."""
    import torch  # the backend loads this file before it has asked for torch

    if torch.version.cuda is None or os.environ.get("PADDLE_OPS_SKIP_KERNELS") == "1":
        return None
    major, minor = torch.version.cuda.split(".")[:2]
    return int(major), int(minor)


def wheel_folders(cuda_major: int) -> list[Path]:
    """The folders of NVIDIA's wheels that hold cuBLAS and, from CUDA 13, nvcc."""
    names = (f"cu{cuda_major}", "cublas")
    folders = (Path(entry, "nvidia", name) for entry in sys.path for name in names)
    return [folder for folder in folders if folder.is_dir()]


def find_toolkit(cuda_major: int) -> Toolkit | None:
    """The first whose nvcc has this major version, and can compile us."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    compilers = [Path(home, "bin", "nvcc") for home in homes if home]
    compilers += [Path(found) for found in [shutil.which("nvcc")] if found]
    compilers += [home / "bin" / "nvcc" for home in [Path("/usr/local/cuda"), *wheel_folders(cuda_major)]]
    for nvcc in filter(Path.is_file, compilers):
        # nvcc may be a wrapper script: only a dry run says where its toolkit is.
        steps = subprocess.run([nvcc, "--dryrun", "-c", "probe.cu"], capture_output=True, text=True).stderr
        top = re.search(r"^#\$ TOP=(.*)$", steps, re.MULTILINE)
        minor = re.search(rf"-D__CUDACC_VER_MAJOR__={cuda_major} -D__CUDACC_VER_MINOR__=(\d+)", steps)
        if top and minor and (cuda_major, int(minor[1])) >= OLDEST_NVCC:
            return Toolkit(Path(top[1]).resolve(), (cuda_major, int(minor[1])))
    return None


def require_toolkit(cuda_major: int) -> Toolkit:
    if toolkit := find_toolkit(cuda_major):
        return toolkit
    oldest = "{}.{}".format(*max(OLDEST_NVCC, (cuda_major, 0)))
    sys.exit(
        f"paddle_ops needs nvcc {oldest} or a later {cuda_major}.x to build its kernels for this torch: "
        "install that CUDA toolkit, and put nvcc on PATH or set CUDA_HOME."
    )
