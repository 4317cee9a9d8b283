"""`nn.GRU` with default flags, so float32 may use TF32. The input projection is included."""

import copy

import torch
from torch import bfloat16, float16, float32

import paddle_ops as po
from benchmarks.case import Case, Function, dtype_name, randn

TF32_UNIT = 2**-10
STEPS_PER_GRAPH = 256  # cuDNN launches kernels at every step, and large graphs are slow to build


class OutputOf(torch.nn.Module):
    def __init__(self, gru: torch.nn.GRU) -> None:
        super().__init__()
        self.gru = gru

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.gru(input)[0]


def case(
    steps: int, batch: int, size: int, hidden: int, layers: int, directions: int, dtype: torch.dtype
) -> Case:
    def contenders() -> dict[str, Function]:
        options = {"bidirectional": directions == 2, "device": "cuda", "dtype": dtype}
        ours, stock = (nn.GRU(size, hidden, layers, **options) for nn in (po.nn, torch.nn))
        ours.load_state_dict(stock.state_dict())
        before = copy.deepcopy(ours)
        before.reset_after = False
        return {"paddle_ops": OutputOf(ours), "torch": OutputOf(stock), "reset-before": OutputOf(before)}

    return Case(
        f"T={steps},B={batch},I={size},H={hidden},L={layers},D={directions},{dtype_name(dtype)}",
        lambda: [randn(steps, batch, size, dtype=dtype)],
        contenders,
        {"forward": None, "forward+backward": None},
        tolerance=TF32_UNIT if dtype == float32 else None,
        variants=("reset-before",),
        most_sets=max(1, STEPS_PER_GRAPH // steps),
    )


CASES = [
    case(1000, 1, 256, 256, 1, 1, float32),
    case(1000, 1, 256, 256, 1, 1, float16),
    case(200, 32, 256, 256, 2, 1, float32),
    case(200, 32, 256, 256, 2, 1, bfloat16),
    case(250, 256, 64, 128, 1, 2, float16),
    case(500, 512, 16, 16, 1, 1, float32),
    case(100, 1024, 64, 64, 1, 1, float32),
    case(512, 16, 512, 512, 1, 1, float16),
    case(256, 64, 1024, 1024, 1, 1, bfloat16),
    case(512, 1, 384, 256, 1, 2, float32),
    case(1, 1, 256, 256, 1, 1, float32),
    case(2000, 128, 384, 384, 1, 1, float32),
    case(1375, 32, 512, 512, 1, 1, float32),
    case(50, 2048, 64, 128, 1, 1, float32),
    case(33, 5008, 8, 4, 1, 2, float32),
]
