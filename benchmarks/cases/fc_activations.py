"""`linear` against torch's linear and then its activation, at a large size and in small calls."""

from collections.abc import Callable

import torch
from torch import bfloat16, float16, float32
from torch.nn import functional

import paddle_ops as po
from benchmarks.cases.fc import operands
from benchmarks.harness.case import Case, Function, dtype_name

ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "gelu": functional.gelu,
    "silu": functional.silu,
}


def case(m: int, k: int, n: int, dtype: torch.dtype, activation: str | None) -> Case:
    def contenders() -> dict[str, Function]:
        return {
            "paddle_ops": lambda x, w, b: po.linear(x, w, b, activation),
            "torch": lambda x, w, b: ACTIVATIONS[activation](functional.linear(x, w, b)),
        }

    name = f"{m}x{k}x{n},{dtype_name(dtype)},{activation}"
    return Case(
        name, lambda: operands(m, k, n, dtype, "NK"), contenders, {"forward": None, "forward+backward": None}
    )


CASES = [
    case(4096, 768, 3072, bfloat16, "gelu"),
    case(4096, 768, 3072, bfloat16, "silu"),
    case(4096, 1023, 1001, float16, "gelu"),
] + [
    case(*problem, activation)
    for activation in ("gelu", None)
    for problem in [
        (1, 256, 256, float32),
        (16, 768, 768, float16),
        (512, 256, 256, float32),
        (512, 256, 256, bfloat16),
    ]
]
