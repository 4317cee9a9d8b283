"""Every pair of types."""

import itertools

import torch

from benchmarks.cast import LARGE, case

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]

CASES = [case(LARGE, *pair) for pair in itertools.permutations(INTEGERS + FLOATS, 2)]
