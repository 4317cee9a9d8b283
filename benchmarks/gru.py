from torch import bfloat16, float16, float32

from benchmarks.recurrent import case

# As T, B, I, H, layers, directions and dtype.
SIZES = [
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
CASES = [case("GRU", *sizes) for sizes in SIZES]
