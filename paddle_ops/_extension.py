"""Loads the compiled extension."""

from importlib import import_module
from typing import Any

import torch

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
