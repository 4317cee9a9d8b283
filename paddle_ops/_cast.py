import torch
from torch import Tensor

from paddle_ops import _stock
from paddle_ops._routing import operators


@_stock.scripted_as(_stock.cast)
def cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    """`input.to(dtype)`: the same values and layout, and `input` itself if it has that dtype.

    The kernels cover every pair of bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32,
    float64, float8_e4m3fn and float8_e5m2, at any size, offset and strides. Other dtypes go to torch.
    """
    ours = operators(input)
    return (_stock if ours is None else ours).cast(input, dtype)
