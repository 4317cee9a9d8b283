import itertools
import math

import torch
from torch import bfloat16, float8_e4m3fn, float16, float32, float64

import paddle_ops as po
from benchmarks.harness.case import Case, Function, compiled, dtype_name, randn, shape_name


def case(shape: tuple[int, ...], source: torch.dtype, target: torch.dtype) -> Case:
    def inputs() -> list[torch.Tensor]:
        values = randn(*shape, dtype=float32)
        return [values > 0 if source == torch.bool else (values * 30).to(source)]

    def contenders() -> dict[str, Function]:
        found = {"paddle_ops": lambda x: po.cast(x, target), "torch": lambda x: x.to(target)}
        return {**found, "torch.compile": compiled(found["torch"])}

    passes = {"forward": math.prod(shape) * (source.itemsize + target.itemsize)}
    name = f"{shape_name(shape)},{dtype_name(source)},{dtype_name(target)}"
    return Case(name, inputs, contenders, passes, exact=True)


LARGE = (1 << 26,)

CASES = [
    case(LARGE, float32, bfloat16),
    case(LARGE, float32, float16),
    case(LARGE, bfloat16, float32),
    case(LARGE, float16, float32),
    case(LARGE, bfloat16, float16),
    case(LARGE, bfloat16, float8_e4m3fn),
    case(LARGE, float8_e4m3fn, bfloat16),
    case(LARGE, torch.uint8, float32),
    case(LARGE, torch.int64, torch.int32),
    case(LARGE, torch.bool, bfloat16),
    case(LARGE, float64, float32),
    case((1 << 16,), float32, float16),
]

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]

SWEEP = [case(LARGE, *pair) for pair in itertools.permutations(INTEGERS + FLOATS, 2)]
