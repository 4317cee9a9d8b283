from torch import float16, float32

from benchmarks.recurrent import case

# As T, B, I, H, layers, directions and dtype.
SIZES = [
    (300, 32, 128, 128, 2, 1, float16),
    (1000, 1, 256, 256, 3, 1, float32),
    (96, 128, 32, 64, 3, 1, float32),
    (400, 16, 80, 96, 4, 1, float16),
]
CASES = [case("GRU", *sizes) for sizes in SIZES]
