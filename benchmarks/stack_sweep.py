"""Short one-way stacks, forward, where there is least time to overlap."""

import dataclasses

from torch import float16, float32

from benchmarks.recurrent import case

CASES = [
    dataclasses.replace(each, name=f"{kind},{each.name}", passes={"forward": None})
    for kind in ("GRU", "LSTM")
    for dtype in (float32, float16)
    for layers in (2, 4)
    for hidden in (32, 64, 100, 256)
    for batch in (1, 16, 128)
    for each in [case(kind, 100, batch, hidden, hidden, layers, 1, dtype)]
]
