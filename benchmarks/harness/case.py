import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.harness.timing import MOST_SETS

Function = Callable[..., Tensor | tuple[Tensor, ...]]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # the tests check cases without timing them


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
    make_gradient: Callable[[Tensor], Tensor] = torch.randn_like  # of an output


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_name(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def draw_size(generator: random.Random, low: int, high: int, unit: int = 8, ragged: float = 0.15) -> int:
    """Uniform in its logarithm. As in real models, only a `ragged` share are not rounded to a `unit`."""
    size = round(math.exp(generator.uniform(math.log(low), math.log(high))))
    return size if size < 2 * unit or generator.random() < ragged else size // unit * unit


def randn(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


ROW_TENSORS_MOVED = {"forward": 2, "forward+backward": 5}


def row_passes(tensor_bytes: int) -> dict[str, int | None]:
    return {name: tensors * tensor_bytes for name, tensors in ROW_TENSORS_MOVED.items()}


def compiled(function: Function) -> Function:
    return torch.compile(function, dynamic=False, fullgraph=True)
