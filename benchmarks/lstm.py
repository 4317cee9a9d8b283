"""Most sizes follow public speech models. The last is where cuDNN is at its best."""

from torch import bfloat16, float16, float32

from benchmarks.recurrent import case

# As T, B, I, H, layers, directions and dtype.
SIZES = [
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
CASES = [case("LSTM", *sizes) for sizes in SIZES]
