"""The modules of one step with default flags, under which float32 does not use TF32."""

import torch
from torch import bfloat16, float32

import paddle_ops as po
from benchmarks.harness.case import DEVICE, Case, Function, dtype_name, randn


class WithMemory(torch.nn.Module):
    """An LSTM's cell, on one tensor for both states."""

    def __init__(self, cell: torch.nn.LSTMCell) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, input: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        return self.cell(input, (state, state))[0]


def case(kind: str, batch: int, hidden: int, dtype: torch.dtype) -> Case:
    def contenders() -> dict[str, Function]:
        ours, stock = (
            getattr(nn, kind)(hidden, hidden, device=DEVICE, dtype=dtype) for nn in (po.nn, torch.nn)
        )
        ours.load_state_dict(stock.state_dict())
        wrap = WithMemory if kind == "LSTMCell" else lambda cell: cell
        return {"paddle_ops": wrap(ours), "torch": wrap(stock)}

    return Case(
        f"B={batch},H={hidden},{dtype_name(dtype)}",
        lambda: [randn(batch, hidden, dtype=dtype) for _ in range(2)],
        contenders,
        {"forward": None},
    )


def cases(kind: str) -> list[Case]:
    return [
        case(kind, batch, hidden, dtype)
        for dtype in (float32, bfloat16)
        for hidden in (256, 1024)
        for batch in (1, 16, 200, 1024, 4096)
    ]
