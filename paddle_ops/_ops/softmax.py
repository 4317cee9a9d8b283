import math

import torch
from torch import Tensor

from paddle_ops._interop.inductor import LONG_ROW, can_pass_a_dtype, has_few_rows, is_known, private_formula
from paddle_ops._interop.routing import formula_of, route
from paddle_ops._ops.cast import widen


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.softmax` along any axis. The result is contiguous.

    With `dtype`, the input is cast first; from 16 bits to float32 that takes no extra pass.
    """
    return route(input).softmax(input, dim, dtype)


def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`, with the arguments of `softmax`."""
    return route(input).log_softmax(input, dim, dtype)


@formula_of("softmax")
def _softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return torch.softmax(input, dim) if dtype is None else torch.softmax(input, dim, dtype=dtype)


@formula_of("log_softmax")
def _log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return torch.log_softmax(input, dim) if dtype is None else torch.log_softmax(input, dim, dtype=dtype)


def _keeps_kernel(rows: Tensor, dim: int, log: bool, other_dtype: torch.dtype) -> bool:
    length, inner = rows.shape[dim] if rows.dim() > 0 else 1, math.prod(rows.shape[dim + 1 :])
    if not (can_pass_a_dtype() and is_known(inner == 1) and is_known(length >= LONG_ROW)):
        return False
    # Inductor never stores logarithms that feed a loss, or float32 that is cast back: we are then at 0.65.
    return has_few_rows(rows, length) or not (log or other_dtype != rows.dtype)


@private_formula("_softmax_forward", _keeps_kernel)
def _forward(input: Tensor, dim: int, log: bool, dtype: torch.dtype) -> Tensor:
    return (_log_softmax if log else _softmax)(input.to(dtype), dim)


@private_formula("_softmax_backward", lambda _, *arguments: _keeps_kernel(*arguments))
def _backward(grad_output: Tensor, output: Tensor, dim: int, log: bool, input_dtype: torch.dtype) -> Tensor:
    dy, y = widen(grad_output), widen(output)
    dx = dy - y.exp() * dy.sum(dim, keepdim=True) if log else y * (dy - (dy * y).sum(dim, keepdim=True))
    return dx.to(input_dtype).contiguous()
