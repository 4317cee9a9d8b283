import importlib.util
import math

import torch
from torch import bfloat16, float16, float32

import paddle_ops as po
from benchmarks.cases import widths
from benchmarks.harness.case import Case, Function, compiled, dtype_name, randn, row_passes, shape_name


def case(shape: tuple[int, ...], dim: int, dtype: torch.dtype) -> Case:
    def contenders() -> dict[str, Function]:
        found = {"paddle_ops": lambda x: po.softmax(x, dim), "torch": lambda x: torch.softmax(x, dim)}
        found["torch.compile"] = compiled(found["torch"])
        if dim == -1 and importlib.util.find_spec("liger_kernel"):
            found["liger"] = importlib.import_module("liger_kernel.ops.softmax").LigerSoftmaxFunction.apply
        return found

    name = f"{shape_name(shape)},dim={dim},{dtype_name(dtype)}"
    return Case(
        name, lambda: [randn(*shape, dtype=dtype)], contenders, row_passes(math.prod(shape) * dtype.itemsize)
    )


CASES = [
    case((1, 32000), -1, float32),
    case((1, 32000), -1, bfloat16),
    case((1, 151936), -1, float32),
    case((32, 128256), -1, bfloat16),
    case((4096, 50257), -1, bfloat16),
    case((4096, 131072), -1, bfloat16),
    case((16384, 4096), -1, bfloat16),
    case((98304, 512), -1, float16),
    case((151296, 197), -1, float16),
    case((1048576, 10), -1, float32),
    case((8, 19, 512, 512), 1, float32),
    case((8192, 1024), 0, float32),
]

OTHER_AXES = [
    (1 << 20, 4, 5),
    (32768, 21, 49),
    (64, 3, 50401),
    (64, 256, 4096),
    (32, 1000, 1001),
    (16, 100000, 8),
]

SWEEP = [case(shape, -1, bfloat16) for shape in widths.SHAPES] + [
    case(shape, 1, bfloat16) for shape in OTHER_AXES
]
