import torch
from torch import Tensor

from paddle_ops._extension import operators


def cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    """`input.to(dtype)`: the same values and layout, and `input` itself if it has that dtype.

    The kernels cover every pair of bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32,
    float64, float8_e4m3fn and float8_e5m2, at any size, offset and strides. Other dtypes go to torch.
    """
    return operators(input).cast(input, dtype)
