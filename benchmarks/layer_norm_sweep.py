"""layer_norm over widths, odd ones too, at few and many rows: a search for cliffs."""

from torch import bfloat16

from benchmarks.layer_norm import case
from benchmarks.widths import SHAPES

CASES = [case(*shape, bfloat16) for shape in SHAPES]
