"""softmax over widths, odd ones too, at few and many rows; and over other axes: a search for cliffs."""

from torch import bfloat16

from benchmarks.softmax import case
from benchmarks.widths import SHAPES

OTHER_AXES = [
    (1 << 20, 4, 5),
    (32768, 21, 49),
    (64, 3, 50401),
    (64, 256, 4096),
    (32, 1000, 1001),
    (16, 100000, 8),
]

CASES = [case(shape, -1, bfloat16) for shape in SHAPES] + [case(shape, 1, bfloat16) for shape in OTHER_AXES]
