"""A recurrent module with default flags, so float32 may use TF32. The input projection is included."""

import copy
from typing import Any

import torch
from torch import Tensor, float32
from torch.nn.utils.rnn import PackedSequence

import paddle_ops as po
from benchmarks.case import DEVICE, Case, Function, dtype_name, randn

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
    dtypes = (float32, torch.bfloat16)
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
