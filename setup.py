"""Compiles csrc/ into the core and the binding. The package's metadata is in pyproject.toml."""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from setuptools import setup
from torch.utils import cpp_extension

sys.path.insert(0, str(Path(__file__).parent / "build_support"))
import binding
import core
import toolchain

CSRC = Path("csrc")


def targets_for(toolkit: toolchain.Toolkit) -> list[str]:
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST") or "native"
    if asked == "native":
        visible = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
        asked = toolkit.architectures_for(visible)
    return toolchain.targets_of(asked)


def install(folder: Path, library: Path, facts: dict[str, object]) -> None:
    """Fills the package's `_build`: the core, what it was built for, and what is compiled later.

    That is the binding, beside another torch, and the recurrent kernels, for `scan`.
    """
    shutil.rmtree(folder, ignore_errors=True)
    for part in ("api", "binding", "device", "ops/rnn"):
        shutil.copytree(CSRC / part, folder / "sources" / part, ignore=shutil.ignore_patterns("*.cu"))
    shutil.copy(binding.__file__, folder / "sources")
    shutil.copy(library, folder)
    (folder / "facts.json").write_text(json.dumps(facts))


class BuildBoth(cpp_extension.BuildExtension):
    def run(self) -> None:
        cuda = toolchain.cuda_for_kernels()
        toolkit = toolchain.require_toolkit(cuda[0]) if cuda else None
        targets = targets_for(toolkit) if toolkit else []
        print("Compiling the core, for", ", ".join(targets) or "no GPU", flush=True)
        library = core.build(CSRC, Path("build", "core"), toolkit, targets)

        print("Compiling the binding, for torch", torch.__version__, flush=True)
        # ninja decides what is stale: setuptools would overlook new headers, or a new torch.
        self.force, self.build_temp = True, f"build/torch-{torch.__version__}"
        super().run()

        facts = {
            "version": self.distribution.get_version(),
            "torch": [torch.__version__, torch.version.git_version, torch.version.cuda],
            "oldest_torch": toolchain.OLDEST_TORCH,
            "cuda_major": cuda[0] if cuda else None,
            "architectures": targets,
        }
        install(Path(self.get_ext_fullpath("paddle_ops._C")).with_name("_build"), library, facts)
        # The source folder gets a copy too, because Python run from here imports that one.
        if not self.inplace:
            self.copy_extensions_to_source()
            install(Path("paddle_ops", "_build"), library, facts)


if torch.__version__ < toolchain.OLDEST_TORCH:
    sys.exit(
        f"paddle_ops needs torch {toolchain.OLDEST_TORCH} or later, but {torch.__version__} is installed."
    )

extension = cpp_extension.CppExtension(
    "paddle_ops._C",
    binding.units(CSRC),
    include_dirs=[str(CSRC.resolve())],
    extra_compile_args={"cxx": binding.COMPILE_FLAGS},
    extra_link_args=binding.LINK_FLAGS,
)
setup(ext_modules=[extension], cmdclass={"build_ext": BuildBoth})
