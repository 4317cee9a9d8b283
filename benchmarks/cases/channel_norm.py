"""layer_norm over dim 1, where a contiguous input must give a contiguous result."""

import math

import torch
from torch import Tensor, bfloat16, float16, float32

import paddle_ops as po
from benchmarks.harness.case import Case, Function, compiled, dtype_name, randn, row_passes, shape_name


def stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    result = torch.nn.functional.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)
    return result.contiguous() if x.is_contiguous() else result


def case(shape: tuple[int, ...], dtype: torch.dtype) -> Case:
    def contenders() -> dict[str, Function]:
        return {
            "paddle_ops": lambda x, w, b: po.layer_norm(x, w.shape, w, b, dim=1),
            "torch": stock,
            "torch.compile": compiled(stock),
        }

    return Case(
        f"{shape_name(shape)},{dtype_name(dtype)}",
        lambda: [randn(*each, dtype=dtype) for each in (shape, shape[1:2], shape[1:2])],
        contenders,
        row_passes(math.prod(shape) * dtype.itemsize),
    )


CASES = [
    case((64, 96, 56, 56), bfloat16),
    case((8, 256, 64, 64), float32),
    case((16, 512, 1500), float16),
    case((24, 192, 45, 45), float32),
]
