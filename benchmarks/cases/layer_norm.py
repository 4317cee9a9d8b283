import importlib.util

import torch
from torch import bfloat16, float16, float32

import paddle_ops as po
from benchmarks.cases import widths
from benchmarks.harness.case import Case, Function, compiled, dtype_name, randn, row_passes


def case(rows: int, width: int, dtype: torch.dtype) -> Case:
    def inputs() -> list[torch.Tensor]:
        return [randn(rows, width, dtype=dtype), randn(width, dtype=dtype), randn(width, dtype=dtype)]

    def contenders() -> dict[str, Function]:
        found = {
            "paddle_ops": lambda x, w, b: po.layer_norm(x, (width,), w, b),
            "torch": lambda x, w, b: torch.nn.functional.layer_norm(x, (width,), w, b),
        }
        found["torch.compile"] = compiled(found["torch"])
        if importlib.util.find_spec("liger_kernel"):
            liger = importlib.import_module("liger_kernel.ops.layer_norm").LigerLayerNormFunction
            found["liger"] = lambda x, w, b: liger.apply(x, w, b, 1e-5)
        return found

    return Case(
        f"{rows}x{width},{dtype_name(dtype)}", inputs, contenders, row_passes(rows * width * dtype.itemsize)
    )


CASES = [
    case(8, 4096, bfloat16),
    case(8192, 768, bfloat16),
    case(16384, 1024, float32),
    case(16384, 4096, bfloat16),
    case(4096, 16384, bfloat16),
    case(401408, 96, float16),
    case(1048576, 32, float32),
    case(32, 802816, float32),
]
SWEEP = [case(*shape, bfloat16) for shape in widths.SHAPES]
