"""fc over few rows, for common and odd sizes: a search for cliffs."""

from torch import bfloat16, float32

from benchmarks.fc import case

CASES = [
    case(m, k, n, dtype, layout)
    for dtype in (bfloat16, float32)
    for k, n in [(4096, 4096), (768, 3072), (3072, 768), (1023, 1001), (768, 50257)]
    for layout in ("NK", "KN")
    for m in (1, 3, 8, 17, 64, 129, 256, 512)
]
