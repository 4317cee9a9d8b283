"""Loads the compiled extension, and chooses the way into it."""

from importlib import import_module
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

_REINSTALL = (
    "reinstall it with `pip install --force-reinstall --no-deps --no-cache-dir .` in its source folder"
)


def _read_build() -> Any:
    try:
        stamp = import_module("paddle_ops._built_for")
    except ModuleNotFoundError:
        raise ImportError(
            "paddle_ops has not been compiled: run `pip install .` in its source folder."
        ) from None
    # Checked first, because loading against another torch fails on a mangled symbol, or crashes.
    if (built_for := stamp.TORCH_VERSION) != torch.__version__:
        raise ImportError(
            f"paddle_ops was built for torch {built_for} but torch {torch.__version__} is installed: "
            f"{_REINSTALL}."
        )
    return stamp


build = _read_build()
extension: Any = import_module("paddle_ops._C")


def operators(*tensors: object) -> Any:
    """The namespace to call an operator in: pybind11 is faster, but tracers see only `torch.ops`."""
    if is_dynamo_compiling() or has_torch_function_variadic(*tensors):
        return torch.ops.paddle_ops
    return extension
