"""The SwiGLU of Llama 3.2 1B and Qwen3 0.6B, in decoding and in training."""

import torch
from torch import Tensor, bfloat16
from torch.nn import functional

import paddle_ops as po
from benchmarks.harness.case import Case, compiled, dtype_name, randn


def stock(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def case(m: int, k: int, n: int, dtype: torch.dtype) -> Case:
    return Case(
        f"{m}x{k}x{n},{dtype_name(dtype)}",
        lambda: [randn(m, k, dtype=dtype), *(randn(n, k, dtype=dtype) * k**-0.5 for _ in range(2))],
        lambda: {"paddle_ops": po.gated_linear, "torch": stock, "torch.compile": compiled(stock)},
        {"forward": None, "forward+backward": None} if m > 16 else {"forward": 2 * k * n * dtype.itemsize},
    )


CASES = [case(m, *sizes, bfloat16) for sizes in [(2048, 8192), (1024, 3072)] for m in (1, 16, 4096)]
