"""`nn.GRUCell` with default flags, under which float32 does not use TF32."""

import torch
from torch import bfloat16, float32

import paddle_ops as po
from benchmarks.case import Case, Function, dtype_name, randn


def case(batch: int, hidden: int, dtype: torch.dtype) -> Case:
    def contenders() -> dict[str, Function]:
        ours, stock = (nn.GRUCell(hidden, hidden, device="cuda", dtype=dtype) for nn in (po.nn, torch.nn))
        ours.load_state_dict(stock.state_dict())
        return {"paddle_ops": ours, "torch": stock}

    return Case(
        f"B={batch},H={hidden},{dtype_name(dtype)}",
        lambda: [randn(batch, hidden, dtype=dtype) for _ in range(2)],
        contenders,
        {"forward": None},
    )


CASES = [
    case(batch, hidden, dtype)
    for dtype in (float32, bfloat16)
    for hidden in (256, 1024)
    for batch in (1, 16, 200, 1024, 4096)
]
