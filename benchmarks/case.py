from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.timing import MOST_SETS

Function = Callable[..., Tensor | tuple[Tensor, ...]]


@dataclass
class Case:
    """One problem, and everyone who can solve it."""

    name: str
    make_inputs: Callable[[], list[Tensor]]
    # Built on demand. Holds at least "paddle_ops" and "torch"; a module's parameters get gradients too.
    make_contenders: Callable[[], dict[str, Function]]
    # By pass, the bytes that the op must move, or None where memory is not the bound.
    passes: dict[str, int | None]
    tolerance: float | None = None  # a rounding unit, where that is not the dtype's own
    variants: tuple[str, ...] = ()  # contenders of ours that compute something torch cannot
    most_sets: int = MOST_SETS
    exact: bool = False  # results must equal torch's


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def randn(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


ROW_TENSORS_MOVED = {"forward": 2, "forward+backward": 5}


def row_passes(tensor_bytes: int) -> dict[str, int | None]:
    return {name: tensors * tensor_bytes for name, tensors in ROW_TENSORS_MOVED.items()}


def compiled(function: Function) -> Function:
    return torch.compile(function, dynamic=False, fullgraph=True)
