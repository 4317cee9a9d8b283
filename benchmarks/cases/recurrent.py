"""A recurrent module with default flags, so float32 may use TF32. The input projection is included."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32
from torch.nn.utils.rnn import PackedSequence

import paddle_ops as po
from benchmarks.harness.case import DEVICE, Case, Function, dtype_name, randn

TF32_UNIT = 2**-10
STEPS_PER_GRAPH = 256  # cuDNN launches kernels at every step, and large graphs are slow to build


class OutputOf(torch.nn.Module):
    def __init__(self, layers: torch.nn.RNNBase, batch_sizes: Tensor | None) -> None:
        super().__init__()
        self.layers, self.batch_sizes = layers, batch_sizes

    def forward(self, input: Tensor) -> Tensor:
        if self.batch_sizes is None:
            return self.layers(input)[0]
        return self.layers(PackedSequence(input, self.batch_sizes))[0].data


def contenders(
    kind: str, *sizes: int, batch_sizes: Tensor | None = None, **options: Any
) -> dict[str, Function]:
    ours, stock = (getattr(nn, kind)(*sizes, device=DEVICE, **options) for nn in (po.nn, torch.nn))
    ours.load_state_dict(stock.state_dict())
    modules = {"paddle_ops": ours, "torch": stock}
    if kind == "GRU":
        modules["reset-before"] = copy.deepcopy(ours)
        modules["reset-before"].reset_after = False
    return {name: OutputOf(module, batch_sizes) for name, module in modules.items()}


def case(
    kind: str,
    steps: int,
    batch: int,
    size: int,
    hidden: int,
    layers: int,
    directions: int,
    dtype: torch.dtype,
) -> Case:
    return Case(
        f"T={steps},B={batch},I={size},H={hidden},L={layers},D={directions},{dtype_name(dtype)}",
        lambda: [randn(steps, batch, size, dtype=dtype)],
        lambda: contenders(kind, size, hidden, layers, bidirectional=directions == 2, dtype=dtype),
        {"forward": None, "forward+backward": None},
        tolerance=TF32_UNIT if dtype == float32 else None,
        variants=("reset-before",),
        most_sets=max(1, STEPS_PER_GRAPH // steps),
    )


def sweep(kind: str) -> list[Case]:
    """Over hidden sizes, odd ones too, and batches, for many steps and for one: a search for cliffs."""
    dtypes = (float32, bfloat16)
    return [
        case(kind, 64, batch, hidden, hidden, 1, 1, dtype)
        for dtype in dtypes
        for hidden in (1, 16, 33, 100, 255, 512, 777, 1024)
        for batch in (1, 16, 200, 1024, 4096)
    ] + [
        case(kind, 1, batch, hidden, hidden, 1, 1, dtype)
        for dtype in dtypes
        for hidden in (255, 1024)
        for batch in (16, 200, 4096)
    ]


# Each row is T, B, I, H, layers, directions and dtype.
GRU_SIZES = [
    (1000, 1, 256, 256, 1, 1, float32),
    (1000, 1, 256, 256, 1, 1, float16),
    (200, 32, 256, 256, 2, 1, float32),
    (200, 32, 256, 256, 2, 1, bfloat16),
    (250, 256, 64, 128, 1, 2, float16),
    (500, 512, 16, 16, 1, 1, float32),
    (100, 1024, 64, 64, 1, 1, float32),
    (512, 16, 512, 512, 1, 1, float16),
    (256, 64, 1024, 1024, 1, 1, bfloat16),
    (512, 1, 384, 256, 1, 2, float32),
    (1, 1, 256, 256, 1, 1, float32),
    (2000, 128, 384, 384, 1, 1, float32),
    (1375, 32, 512, 512, 1, 1, float32),
    (50, 2048, 64, 128, 1, 1, float32),
    (33, 5008, 8, 4, 1, 2, float32),
]
# Most follow public speech models. The last is where cuDNN is at its best.
LSTM_SIZES = [
    (1000, 1, 256, 256, 1, 1, float32),
    (160, 640, 40, 256, 3, 1, float32),
    (589, 32, 60, 128, 4, 2, float32),
    (250, 520, 128, 128, 1, 2, float16),
    (400, 1, 640, 256, 1, 2, float32),
    (160, 64, 512, 256, 1, 2, bfloat16),
    (35, 20, 650, 650, 2, 1, float32),
    (500, 32, 1024, 1024, 1, 2, bfloat16),
    (1000, 64, 384, 384, 1, 1, float16),
    (2048, 40, 1, 32, 1, 1, float32),
    (192, 256, 16, 40, 2, 1, float32),
    (128, 8, 512, 128, 1, 1, float32),
    (1024, 16, 768, 768, 1, 1, float16),
]
STACK_SIZES = [
    (300, 32, 128, 128, 2, 1, float16),
    (1000, 1, 256, 256, 3, 1, float32),
    (96, 128, 32, 64, 3, 1, float32),
    (400, 16, 80, 96, 4, 1, float16),
]

# Short one-way stacks, forward, where there is least time to overlap.
STACK_SWEEP = [
    dataclasses.replace(each, name=f"{kind},{each.name}", passes={"forward": None})
    for kind in ("GRU", "LSTM")
    for dtype in (float32, float16)
    for layers in (2, 4)
    for hidden in (32, 64, 100, 256)
    for batch in (1, 16, 128)
    for each in [case(kind, 100, batch, hidden, hidden, layers, 1, dtype)]
]
