"""fc with bias and relu, in torch's weight layout and in Paddle's."""

import torch
from torch import bfloat16, float16, float32

import paddle_ops as po
from benchmarks.harness.case import Case, Function, compiled, dtype_name, randn


def operands(m: int, k: int, n: int, dtype: torch.dtype, layout: str) -> list[torch.Tensor]:
    weight = randn(*((n, k) if layout == "NK" else (k, n)), dtype=dtype) / k**0.5
    return [randn(m, k, dtype=dtype), weight, randn(n, dtype=dtype)]


def case(m: int, k: int, n: int, dtype: torch.dtype, layout: str) -> Case:
    def contenders() -> dict[str, Function]:
        ours, as_kn = (po.linear, torch.t) if layout == "NK" else (po.fc, lambda w: w)
        found = {
            "paddle_ops": lambda x, w, b: ours(x, w, b, "relu"),
            "torch": lambda x, w, b: torch.addmm(b, x, as_kn(w)).relu(),
            "cublaslt": lambda x, w, b: torch._addmm_activation(b, x, as_kn(w)),
        }
        return {**found, "torch.compile": compiled(found["torch"])}

    passes = {"forward": (m * k + k * n + m * n) * dtype.itemsize}
    return Case(
        f"{m}x{k}x{n},{dtype_name(dtype)},{layout}",
        lambda: operands(m, k, n, dtype, layout),
        contenders,
        passes,
    )


CASES = [
    case(*problem, layout)
    for layout in ("NK", "KN")
    for problem in [
        (1, 4096, 4096, bfloat16),
        (8, 4096, 11008, bfloat16),
        (16, 768, 3072, float16),
        (32, 4096, 4096, bfloat16),
        (1, 1024, 1024, float32),
        (8, 2048, 1000, float32),
        (65536, 256, 1, float32),
        (65536, 512, 10, float16),
        (262144, 64, 64, float16),
        (128, 3072, 768, float16),
        (4096, 768, 3072, bfloat16),
        (4096, 1023, 1001, float16),
        (8192, 8192, 8192, bfloat16),
    ]
]
# Few rows, at common and odd sizes.
SWEEP = [
    case(m, k, n, dtype, layout)
    for dtype in (bfloat16, float32)
    for k, n in [(4096, 4096), (768, 3072), (3072, 768), (1023, 1001), (768, 50257)]
    for layout in ("NK", "KN")
    for m in (1, 3, 8, 17, 64, 129, 256, 512)
]
