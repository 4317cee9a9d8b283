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


def saved_for_slope(activation: str, input: Tensor, output: Tensor) -> Tensor | None:
    return {"identity": None, "relu": output, "sigmoid": output, "tanh": output}.get(activation, input)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def softmax(input: Tensor, dim: int, log: bool) -> Tensor:
    return input.log_softmax(dim) if log else input.softmax(dim)


def softmax_grad(grad_output: Tensor, output: Tensor, dim: int, log: bool) -> Tensor:
    dy, y = widen(grad_output), widen(output)
    return dy - y.exp() * dy.sum(dim, keepdim=True) if log else y * (dy - (dy * y).sum(dim, keepdim=True))


def _class_weights(input: Tensor, weight: Tensor | None, axis: int) -> Tensor:
    weights = input.new_ones(input.shape[axis]) if weight is None else weight
    return weights.view(-1, *[1] * (input.dim() - 1 - axis))


def _labels(
    input: Tensor, target: Tensor, weight: Tensor | None, axis: int, ignore_index: int
) -> tuple[Tensor, ...]:
    """For each row, with an axis of 1 for the classes: a class, its weight, and whether it is ignored.

    A target outside the classes has a weight of NaN.
    """
    target = target.unsqueeze(axis)
    classes = target.clamp(0, input.shape[axis] - 1)
    own = input.new_ones(target.shape) if weight is None else weight[classes]
    return classes, own.where(classes == target, math.nan), target == ignore_index


def cross_entropy_from(
    logarithms: Tensor, target: Tensor, weight: Tensor | None, axis: int, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """From log-probabilities: each row's loss, and its part of a mean's divisor."""
    classes, own, is_ignored = _labels(logarithms, target, weight, axis, ignore_index)
    losses = (smoothing - 1) * own * logarithms.gather(axis, classes)
    if smoothing > 0:
        losses = losses - smoothing * (logarithms * _class_weights(logarithms, weight, axis)).mean(
            axis, keepdim=True
        )
    parts = own.where(classes == target.unsqueeze(axis), 1)
    return losses.masked_fill(is_ignored, 0).squeeze(axis), parts.masked_fill(is_ignored, 0).squeeze(axis)


def cross_entropy_grad(
    grad_loss: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    totals: Tensor,
    axis: int,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    return cross_entropy_grad_from(
        widen(input).softmax(axis), grad_loss / totals[0], target, weight, axis, ignore_index, smoothing
    ).to(input.dtype)


def cross_entropy_grad_from(
    probabilities: Tensor,
    scale: Tensor,
    target: Tensor,
    weight: Tensor | None,
    axis: int,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    classes, own, is_ignored = _labels(probabilities, target, weight, axis, ignore_index)
    scale = scale.expand(target.shape).unsqueeze(axis).masked_fill(is_ignored, 0)
    weights = _class_weights(probabilities, weight, axis)
    positions = torch.arange(len(weights), device=target.device).view(weights.shape)
    of_target = (scale * (1 - smoothing) * own).masked_fill(is_ignored, 0)
    grad = of_target * probabilities - of_target.where(positions == classes, 0)
    if smoothing > 0:
        grad = grad + scale * smoothing * (weights.mean() * probabilities - weights / len(weights))
    return grad


def _row_mean(rows: Tensor, axis: int = -1) -> Tensor:
    return rows.sum(axis, keepdim=True) / max(rows.shape[axis], 1)


def layer_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    axis: int,
    dtype: torch.dtype,
    centres: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Or, unless it `centres`, RMS norm."""
    x = widen(input).flatten(axis)
    rough_mean = _row_mean(x)
    # The second mean takes out the first one's rounding error.
    mean = rough_mean + _row_mean(x - rough_mean) if centres else torch.zeros_like(rough_mean)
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
    inner_axes: int = 0,
    centres: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    end = input.dim() - inner_axes
    outer, length, inner = (
        math.prod(input.shape[:axis]),
        math.prod(input.shape[axis:end]),
        math.prod(input.shape[end:]),
    )
    dy = widen(grad_output).reshape(outer, length, inner)
    inverse_deviation = (variance.reshape(outer, 1, inner) + eps).rsqrt()
    normalized = (input.reshape(dy.shape) - mean.reshape(outer, 1, inner)) * inverse_deviation
    g = dy if weight is None else dy * weight.reshape(length, 1)
    dx = inverse_deviation * (
        (g - _row_mean(g, 1) if centres else g) - normalized * _row_mean(g * normalized, 1)
    )
    dweight, dbias = (dy * normalized).sum((0, 2)), dy.sum((0, 2))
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


def gated_linear_grad(
    grad_output: Tensor | None,
    grad_gate_sums: Tensor | None,
    grad_up_sums: Tensor | None,
    input: Tensor | None,
    gate_weight: Tensor | None,
    up_weight: Tensor | None,
    gate_sums: Tensor,
    up_sums: Tensor,
    activation: str,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor]:
    """Of the input, both weights and both biases, as far as `linear_grad` gives them."""
    grad = torch.zeros_like(up_sums) if grad_output is None else grad_output
    gate = activate(gate_sums, activation)
    saved = saved_for_slope(activation, gate_sums, gate)
    of_gate = linear_grad(grad * up_sums, grad_gate_sums, input, gate_weight, saved, activation)
    of_up = linear_grad(grad * gate, grad_up_sums, input, up_weight, None, "identity")
    grad_input = None if of_gate[0] is None or of_up[0] is None else of_gate[0] + of_up[0]
    return grad_input, of_gate[1], of_up[1], of_gate[2], of_up[2]
