"""The ops in plain torch: for what torch has no operator for, for higher derivatives, and for `torch.func`.

They take checked arguments. `_reference_rnn.py` has the recurrent ones.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from paddle_ops._stock import activate

# From the gradient after an activation, and what the kernel kept: its output y, or its input x.
_ACTIVATION_GRADS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, y: grad.masked_fill(y <= 0, 0),
    "sigmoid": lambda grad, y: grad * y * (1 - y),
    "tanh": lambda grad, y: grad * (1 - y * y),
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "silu": lambda grad, x: grad * x.sigmoid() * (1 + x * (1 - x.sigmoid())),
}


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def softmax(input: Tensor, dim: int, log: bool) -> Tensor:
    return input.log_softmax(dim) if log else input.softmax(dim)


def softmax_grad(grad_output: Tensor, output: Tensor, dim: int, log: bool) -> Tensor:
    dy, y = widen(grad_output), widen(output)
    return dy - y.exp() * dy.sum(dim, keepdim=True) if log else y * (dy - (dy * y).sum(dim, keepdim=True))


def _row_mean(rows: Tensor) -> Tensor:
    return rows.sum(-1, keepdim=True) / max(rows.shape[-1], 1)


def layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, axis: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    x = widen(input).flatten(axis)
    rough_mean = _row_mean(x)
    mean = rough_mean + _row_mean(x - rough_mean)  # takes out the first mean's rounding error
    variance = _row_mean((x - mean).square())
    y = (x - mean) * (variance + eps).rsqrt()
    if weight is not None:
        y = y * weight.flatten()
    if bias is not None:
        y = y + bias.flatten()
    return y.reshape(input.shape).to(dtype), mean.squeeze(-1), variance.squeeze(-1)


def layer_norm_grad(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    eps: float,
    axis: int,
    parameter_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    matrix = (math.prod(input.shape[:axis]), math.prod(input.shape[axis:]))
    dy = widen(grad_output).reshape(matrix)
    inverse_deviation = (variance.reshape(matrix[0], 1) + eps).rsqrt()
    normalized = (input.reshape(matrix) - mean.reshape(matrix[0], 1)) * inverse_deviation
    g = dy if weight is None else dy * weight.flatten()
    dx = inverse_deviation * (g - _row_mean(g) - normalized * _row_mean(g * normalized))
    dweight, dbias = (dy * normalized).sum(0), dy.sum(0)
    return dx.reshape(input.shape).to(input.dtype), dweight.to(parameter_dtype), dbias.to(parameter_dtype)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return activate(functional.linear(input, weight, bias), activation)


def linear_grad(
    grad_output: Tensor | None,
    grad_preactivation: Tensor | None,
    input: Tensor | None,
    weight: Tensor | None,
    saved: Tensor | None,
    activation: str,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """The input's gradient if the weight is given, the weight's if the input is, and the bias's."""
    if grad_output is not None and saved is not None:
        grad_output = _ACTIVATION_GRADS[activation](grad_output, saved)
    first, *others = (grad for grad in (grad_output, grad_preactivation) if grad is not None)
    grad = sum(others, first)
    rows = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
    grad_input = None if weight is None else grad @ weight
    grad_weight = None if input is None else rows.T @ input.reshape(rows.shape[0], input.shape[-1])
    return grad_input, grad_weight, rows.sum(0)
