import math

import torch
from torch import bfloat16, float32

import paddle_ops as po
from benchmarks.harness.case import DEVICE, Case, Function, compiled, dtype_name, randn, shape_name


def case(shape: tuple[int, ...], dtype: torch.dtype) -> Case:
    def contenders() -> dict[str, Function]:
        target = torch.randint(shape[1], (shape[0], *shape[2:]), device=DEVICE)
        found = {
            "paddle_ops": lambda x: po.cross_entropy(x, target),
            "torch": lambda x: torch.nn.functional.cross_entropy(x, target),
        }
        return found | {"torch.compile": compiled(found["torch"])}

    size = math.prod(shape) * dtype.itemsize
    return Case(
        f"{shape_name(shape)},{dtype_name(dtype)}",
        lambda: [randn(*shape, dtype=dtype)],
        contenders,
        {"forward": size, "forward+backward": 3 * size},
    )


CASES = [
    case((8192, 50257), bfloat16),
    case((4096, 151936), bfloat16),
    case((16384, 32000), float32),
    case((1024, 1000), float32),
    case((8, 19, 512, 1024), float32),
]
