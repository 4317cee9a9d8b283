"""Compiles csrc/ into paddle_ops._C. The package's metadata is in pyproject.toml."""

import os
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

sys.path.insert(0, str(Path(__file__).parent / "build_support"))
from toolchain import DEFAULT_ARCHITECTURES, find_cuda_home, wheel_folders, with_wgmma

CSRC = Path("csrc")
HOST_FLAGS = ["-O2", "-g0", "-std=c++20", "-fvisibility=hidden"]
DEVICE_FLAGS = ["-O3", "-std=c++20", "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]


def files(*patterns: str) -> list[str]:
    return [str(path) for pattern in patterns for path in sorted(CSRC.rglob(pattern))]


def architectures() -> str:
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST") or "native"
    if asked != "native":
        return asked
    visible = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    if (9, 0) in visible:  # named, because torch would leave wgmma out
        return ";".join(f"{major}.{minor}" for major, minor in sorted(visible))
    return "native" if visible else DEFAULT_ARCHITECTURES


def reference_extension() -> Extension:
    """Checks, schemas and plans, with no kernels."""
    return cpp_extension.CppExtension("paddle_ops._C", files("*.cpp"), extra_compile_args={"cxx": HOST_FLAGS})


def cuda_extension(cuda_major: str) -> Extension:
    cuda_home = find_cuda_home(cuda_major)
    if cuda_home is None:
        sys.exit(
            f"paddle_ops needs nvcc {cuda_major}.x to build its kernels for torch {torch.__version__}: "
            "install that CUDA toolkit, and put nvcc on PATH or set CUDA_HOME."
        )
    cpp_extension.CUDA_HOME = str(cuda_home)
    os.environ["TORCH_CUDA_ARCH_LIST"] = with_wgmma(architectures())

    wheels = wheel_folders(cuda_major)
    extension = cpp_extension.CUDAExtension(
        "paddle_ops._C",
        files("*.cu", "*.cpp"),
        define_macros=[("PADDLE_OPS_WITH_CUDA", None)],
        extra_compile_args={"cxx": HOST_FLAGS, "nvcc": DEVICE_FLAGS},
        extra_link_args=[f"-l:libcublasLt.so.{cuda_major}", "-s"],
    )
    # After the toolkit's own folders: the wheels supply only what it lacks.
    extension.include_dirs += [str(folder / "include") for folder in wheels]
    extension.library_dirs += [str(folder / "lib") for folder in wheels]
    # The static runtime matches nvcc, whichever minor version torch ships.
    extension.libraries[extension.libraries.index("cudart")] = "cudart_static"
    return extension


class StampedBuild(cpp_extension.BuildExtension):
    """Records what the extension was built for beside it, where that can be read without loading it."""

    def run(self) -> None:
        # ninja decides what is stale: setuptools would overlook new headers, architectures or torch.
        self.force, self.build_temp = True, f"build/torch-{torch.__version__}"
        super().run()
        built = Path(self.get_ext_fullpath("paddle_ops._C"))
        # The source folder gets a copy too, because Python run from here imports that one.
        if not self.inplace:
            self.copy_extensions_to_source()
        flags = cpp_extension._get_cuda_arch_flags() if torch.version.cuda else []
        facts = {
            "VERSION": self.distribution.get_version(),
            "TORCH_VERSION": torch.__version__,
            "ARCHITECTURES": ", ".join(flag.rpartition("=")[2] for flag in flags),
        }
        stamp = "".join(f'{name} = "{value}"\n' for name, value in facts.items())
        for package in (built.parent, Path("paddle_ops")):
            (package / "_built_for.py").write_text(stamp)


cuda = torch.version.cuda
extension = cuda_extension(cuda.split(".")[0]) if cuda else reference_extension()
extension.include_dirs.insert(0, str(CSRC.resolve()))
setup(ext_modules=[extension], cmdclass={"build_ext": StampedBuild})
