import torch
from torch import bfloat16, float8_e4m3fn, float16, float32, float64

import paddle_ops as po
from benchmarks.case import Case, Function, compiled, dtype_name, randn


def case(count: int, source: torch.dtype, target: torch.dtype) -> Case:
    def inputs() -> list[torch.Tensor]:
        values = randn(count, dtype=float32)
        return [values > 0 if source == torch.bool else (values * 30).to(source)]

    def contenders() -> dict[str, Function]:
        found = {"paddle_ops": lambda x: po.cast(x, target), "torch": lambda x: x.to(target)}
        return {**found, "torch.compile": compiled(found["torch"])}

    passes = {"forward": count * (source.itemsize + target.itemsize)}
    return Case(f"{count},{dtype_name(source)},{dtype_name(target)}", inputs, contenders, passes, exact=True)


CASES = [
    case(1 << 26, float32, bfloat16),
    case(1 << 26, float32, float16),
    case(1 << 26, bfloat16, float32),
    case(1 << 26, float16, float32),
    case(1 << 26, bfloat16, float16),
    case(1 << 26, bfloat16, float8_e4m3fn),
    case(1 << 26, float8_e4m3fn, bfloat16),
    case(1 << 26, torch.uint8, float32),
    case(1 << 26, torch.int64, torch.int32),
    case(1 << 26, torch.bool, bfloat16),
    case(1 << 26, float64, float32),
    case(1 << 16, float32, float16),
]
