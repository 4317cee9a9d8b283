"""The GRU over hidden sizes, odd ones too, and batches, for many steps and for one: a search for cliffs."""

from torch import bfloat16, float32

from benchmarks.gru import case

STEPS = 64

CASES = [
    case(STEPS, batch, hidden, hidden, 1, 1, dtype)
    for dtype in (float32, bfloat16)
    for hidden in (1, 16, 33, 100, 255, 512, 777, 1024)
    for batch in (1, 16, 200, 1024, 4096)
] + [
    case(1, batch, hidden, hidden, 1, 1, dtype)
    for dtype in (float32, bfloat16)
    for hidden in (255, 1024)
    for batch in (16, 200, 4096)
]
