"""Loads the binding that fits this torch, and then the core."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

import torch

from paddle_ops._loading.cache import binding_for

_BUILD = Path(__file__).parent.with_name("_build")
CORE, SOURCES = _BUILD / "core.so", _BUILD / "sources"
# What a binding fits. A torch that was built from source can change and keep its version.
_THIS_TORCH = [torch.__version__, torch.version.git_version, torch.version.cuda]
_REINSTALL = "run `pip install --force-reinstall --no-deps --no-build-isolation .` in its source folder"


def _read_facts() -> dict[str, Any]:
    try:
        return json.loads((_BUILD / "facts.json").read_text())
    except FileNotFoundError:
        raise ImportError(
            "paddle_ops has not been compiled: run `pip install .` in its source folder."
        ) from None


def _check_torch(facts: dict[str, Any]) -> None:
    if torch.__version__ < facts["oldest_torch"]:
        raise ImportError(
            f"paddle_ops needs torch {facts['oldest_torch']} or later, but {torch.__version__} is installed: "
            "upgrade torch."
        )
    built_for, cuda = facts["cuda_major"], torch.version.cuda
    if built_for and cuda and not cuda.startswith(f"{built_for}."):
        raise ImportError(f"paddle_ops was built for CUDA {built_for} but torch uses {cuda}: {_REINSTALL}.")


def _load_binding(facts: dict[str, Any]) -> Any:
    # Decided first, because loading against another torch fails on a mangled symbol, or crashes.
    if facts["torch"] == _THIS_TORCH:
        return importlib.import_module("paddle_ops._C")
    library = binding_for(SOURCES, _THIS_TORCH)
    spec = importlib.util.spec_from_file_location("paddle_ops._C", library)
    assert spec and spec.loader
    binding = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(binding)
    return binding


def _load(facts: dict[str, Any]) -> Any:
    _check_torch(facts)
    binding = _load_binding(facts)
    # Kernels link to the cuBLAS that a CUDA build of torch brings, and no other torch could run them.
    if torch.version.cuda or not facts["cuda_major"]:
        try:
            binding.load_core(str(CORE))
        except RuntimeError as error:
            raise ImportError(f"paddle_ops cannot load its core ({error}): {_REINSTALL}.") from None
    return binding


build = _read_facts()
extension = _load(build)
