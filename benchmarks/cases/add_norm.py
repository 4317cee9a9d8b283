"""A norm of the sum of two tensors. Both results get a gradient."""

import torch
from torch import Tensor, bfloat16

import paddle_ops as po
from benchmarks.harness.case import Case, Function, compiled, dtype_name, randn


def case(name: str, rows: int, width: int, dtype: torch.dtype) -> Case:
    ours, norm = getattr(po, f"add_{name}"), getattr(torch.nn.functional, name)
    shapes = [(rows, width)] * 2 + [(width,)] * (2 if name == "layer_norm" else 1)

    def stock(x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total, (width,), *parameters, eps=1e-5), total

    def contenders() -> dict[str, Function]:
        return {
            "paddle_ops": lambda x, residual, *parameters: ours(x, residual, (width,), *parameters, eps=1e-5),
            "torch": stock,
            "torch.compile": compiled(stock),
        }

    size = rows * width * dtype.itemsize
    return Case(
        f"{name},{rows}x{width},{dtype_name(dtype)}",
        lambda: [randn(*shape, dtype=dtype) for shape in shapes],
        contenders,
        {"forward": 4 * size, "forward+backward": 8 * size},
    )


CASES = [
    case(name, *sizes, bfloat16)
    for name in ("layer_norm", "rms_norm")
    for sizes in [(8, 4096), (16384, 768), (16384, 4096)]
]
