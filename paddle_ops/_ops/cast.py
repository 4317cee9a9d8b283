import torch
from torch import Tensor

from paddle_ops._interop.inductor import private_formula
from paddle_ops._interop.routing import formula_of, route


def cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    """`input.to(dtype)`: the same values and layout, and `input` itself if it has that dtype.

    The kernels cover every pair of bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32,
    float64, float8_e4m3fn and float8_e5m2, at any size, offset and strides. Other dtypes go to torch.
    """
    return route(input).cast(input, dtype)


@formula_of("cast")
@private_formula("_cast")
def _cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.to(dtype)


def widen(tensor: Tensor) -> Tensor:
    """The tensor in the type in which the kernels add it up."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
