import importlib.util

import torch
from torch import bfloat16

import paddle_ops as po
from benchmarks.harness.case import Case, Function, compiled, dtype_name, randn, row_passes


def case(rows: int, width: int, dtype: torch.dtype) -> Case:
    def contenders() -> dict[str, Function]:
        found = {
            "paddle_ops": lambda x, w: po.rms_norm(x, (width,), w, 1e-6),
            "torch": lambda x, w: torch.nn.functional.rms_norm(x, (width,), w, 1e-6),
        }
        found["torch.compile"] = compiled(found["torch"])
        if importlib.util.find_spec("liger_kernel"):
            liger = importlib.import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
            found["liger"] = lambda x, w: liger.apply(x, w, 1e-6)
        return found

    return Case(
        f"{rows}x{width},{dtype_name(dtype)}",
        lambda: [randn(rows, width, dtype=dtype), randn(width, dtype=dtype)],
        contenders,
        row_passes(rows * width * dtype.itemsize),
    )


CASES = [
    case(8, 4096, bfloat16),
    case(8192, 2048, bfloat16),
    case(16384, 4096, bfloat16),
    case(524288, 128, bfloat16),
]
