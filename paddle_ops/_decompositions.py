"""Under Inductor, which of our operators turn back into torch's.

Inductor cannot fuse through a kernel of ours, which costs a pass over memory on either side. So a kernel
stays only at the sizes where it wins more than that, and NotImplemented says so. The GRU always stays.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paddle_ops import _extension, _reference  # noqa: F401  (the first defines the operators)
from paddle_ops._reference import widen
from paddle_ops._stock import activate
from paddle_ops._torch_internals import compiles_ahead_of_time

aten, ours = torch.ops.aten, torch.ops.paddle_ops

# By their numbers in csrc/api/activation.h.
_ACTIVATIONS = ("identity", "relu", "sigmoid", "tanh", "gelu", "gelu_tanh", "silu")
_REDUCTIONS = ("none", "mean", "sum")

# The ratios below are our speed over Inductor's on an H100, beside an elementwise neighbour that it fuses.
# Softmax is 1.2 to 1.6 at 32,000 and 0.8 at 16,384, where Inductor still reads a row once.
_LONG_ROW = 30_000
# Inductor spreads a few long rows over several launches, and our backward layer_norm takes up to 32 in one.
_FEW_ROWS = 32
# That backward pass is 1.5 to 2.3 from this width on.
_WIDE_ROW = 4096
# Past this the neighbour's extra pass costs more than launches do: layer_norm is 1.07 at 0.5M, 0.84 at 26M.
_FEW_ELEMENTS = 1 << 22
# fc is 1.15 to 1.8 with a few rows, and 1.3 or more with a few columns.
_SKINNY_SIDE, _SHORTEST_SUM = 16, 256
# But 16 rows are 0.97 beside a weight of 39M elements, and a few columns 0.71 with sums of 4,096.
_LARGE_WEIGHT, _LONGEST_COLUMN_SUM = 1 << 24, 512


def _is_known(condition: Any) -> bool:
    """False for a size that may vary, since asking about that one would add a guard."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def _can_pass_a_dtype() -> bool:
    """An AOTInductor package hands a custom operator the wrong dtype: float64 for float32, in torch 2.11."""
    return not compiles_ahead_of_time()


def _has_few_rows(input: Tensor, width: int) -> bool:
    return _is_known(input.numel() <= _FEW_ROWS * width)


def _keeps_softmax(input: Tensor, dim: int, log: bool, widens: bool) -> bool:
    length, inner = input.shape[dim] if input.dim() > 0 else 1, math.prod(input.shape[dim + 1 :])
    if not (_can_pass_a_dtype() and _is_known(inner == 1) and _is_known(length >= _LONG_ROW)):
        return False
    # Inductor never stores logarithms that feed a loss, or float32 that is cast back: we are then at 0.65.
    return _has_few_rows(input, length) or not (log or widens)


def _keeps_cross_entropy(input: Tensor, axis: int) -> bool:
    if not (_is_known(math.prod(input.shape[axis + 1 :]) == 1) and _is_known(input.shape[axis] >= _LONG_ROW)):
        return False
    # Float32 logits have often just been cast, and Inductor never stores those.
    return input.dtype.itemsize == 2 or _has_few_rows(input, input.shape[axis])


def _keeps_layer_norm(input: Tensor, axis: int, inner_axes: int, backward: bool) -> bool:
    if not _can_pass_a_dtype():
        return False
    if _is_known(input.numel() == 0):  # torch's statistics of nothing are NaN, and ours are 0
        return True
    if inner_axes > 0:  # Inductor is free to choose another layout
        return False
    width = math.prod(input.shape[axis:])
    if backward:
        return _has_few_rows(input, width) and _is_known(width >= _WIDE_ROW)
    return (
        _has_few_rows(input, width)
        and _is_known(width >= _LONG_ROW)
        and _is_known(input.numel() <= _FEW_ELEMENTS)
    )


def _keeps_fc(input: Tensor, weight: Tensor) -> bool:
    rows, (columns, depth) = math.prod(input.shape[:-1]), weight.shape
    if input.dtype == torch.float64 or not _is_known(depth >= _SHORTEST_SUM):
        return False
    most_rows = _SKINNY_SIDE if _is_known(weight.numel() <= _LARGE_WEIGHT) else _SKINNY_SIDE // 2
    has_few_columns = _is_known(columns <= _SKINNY_SIDE) and _is_known(depth <= _LONGEST_COLUMN_SUM)
    return _is_known(rows <= most_rows) or has_few_columns


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.to(dtype)


def _softmax_forward(input: Tensor, dim: int, log: bool, dtype: torch.dtype) -> Any:
    if _keeps_softmax(input, dim, log, widens=dtype != input.dtype):
        return NotImplemented
    return (aten._log_softmax if log else aten._softmax)(input.to(dtype), dim, False)


def _softmax_backward(grad_output: Tensor, output: Tensor, dim: int, log: bool, dtype: torch.dtype) -> Any:
    if _keeps_softmax(output, dim, log, widens=dtype != output.dtype):
        return NotImplemented
    backward = aten._log_softmax_backward_data if log else aten._softmax_backward_data
    return backward(grad_output, output, dim, output.dtype).to(dtype).contiguous()


def _cross_entropy_forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    axis: int,
    reduction: int,
    ignore_index: int,
    smoothing: float,
    widens: bool,
    keep: bool,
) -> Any:
    if _keeps_cross_entropy(input, axis):
        return NotImplemented
    x = widen(input)
    largest = x.amax(axis, keepdim=True)
    log_sum = (x - largest).exp().sum(axis, keepdim=True).log()
    losses, parts = _reference.cross_entropy_from(
        x - largest - log_sum, target, weight, axis, ignore_index, smoothing
    )
    divisor = parts.sum() if _REDUCTIONS[reduction] == "mean" else x.new_ones(())
    loss = losses.contiguous() if _REDUCTIONS[reduction] == "none" else losses.sum() / divisor
    normalizers = (
        torch.stack([largest.squeeze(axis), log_sum.squeeze(axis)], -1).contiguous()
        if keep
        else x.new_empty(0)
    )
    class_weights = x.new_full((), x.shape[axis]) if weight is None else weight.sum()
    return (
        loss if widens else loss.to(input.dtype),
        normalizers,
        torch.stack([divisor, class_weights * (smoothing > 0)]),
    )


def _cross_entropy_backward(
    grad_loss: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizers: Tensor,
    totals: Tensor,
    axis: int,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Any:
    """Elementwise, so Inductor does as well, and can fuse it with a cast or a padding."""
    largest, log_sum = (each.unsqueeze(axis) for each in normalizers.unbind(-1))
    probabilities, scale = (widen(input) - largest - log_sum).exp(), grad_loss / totals[0]
    grad = _reference.cross_entropy_grad_from(
        probabilities, scale, target, weight, axis, ignore_index, smoothing
    )
    return grad.to(input.dtype).contiguous()


def _layer_norm_forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    axis: int,
    dtype: torch.dtype,
    statistics: bool,
    inner_axes: int = 0,
    centres: bool = True,
    rounds: bool = False,
) -> Any:
    if _keeps_layer_norm(input, axis, inner_axes, backward=False):
        return NotImplemented
    x, end = widen(input).contiguous(), input.dim() - inner_axes
    axes, shape = list(range(axis, end)), (*input.shape[axis:end], *[1] * inner_axes)
    if centres:
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        x = x - mean
    else:
        variance = x.square().mean(axes, keepdim=True)
        mean = torch.zeros_like(variance)
    y = x * (variance + eps).rsqrt()
    if rounds:
        y = widen(y.to(input.dtype))
    if weight is not None:
        y = y * weight.reshape(shape)
    if bias is not None:
        y = y + bias.reshape(shape)
    # Inductor cancels a view, but not a squeeze, against the backward pass's. Both passes then share `y`.
    others = (*input.shape[:axis], *input.shape[end:])
    return y.to(dtype), *(each.view(others) if statistics else each.new_empty(0) for each in (mean, variance))


def _add_norm_forward(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    axis: int,
    dtype: torch.dtype,
    statistics: bool,
    centres: bool,
) -> Any:
    if _keeps_layer_norm(input, axis, 0, backward=False):
        return NotImplemented
    total = (input + residual).contiguous()
    return *_layer_norm_forward(total, weight, bias, eps, axis, dtype, statistics, 0, centres), total


def _layer_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    eps: float,
    axis: int,
    parameter_dtype: torch.dtype,
    mask: list[bool],
    inner_axes: int = 0,
    centres: bool = True,
    grad_sum: Tensor | None = None,
) -> Any:
    if _keeps_layer_norm(input, axis, inner_axes, backward=True):
        return NotImplemented
    x, end = widen(input), input.dim() - inner_axes
    shape = input.shape[axis:end]
    # torch gives a parameter a gradient only if it is there.
    scale = x.new_ones(shape) if weight is None else widen(weight).reshape(shape)
    if centres and inner_axes == 0:
        per_row = (*input.shape[:axis], *[1] * len(shape))
        statistics = (mean.reshape(per_row), (variance.reshape(per_row) + eps).rsqrt())
        grads = aten.native_layer_norm_backward(widen(grad_output), x, shape, *statistics, scale, scale, mask)
    else:
        grads = _reference.layer_norm_grad(
            grad_output, x, mean, variance, scale, eps, axis, x.dtype, inner_axes, centres
        )
    grad_input = grads[0] + grad_sum if mask[0] and grad_sum is not None else grads[0]
    return (
        grad_input.to(input.dtype).contiguous() if mask[0] else input.new_empty(0),
        *((grads[i].flatten() if mask[i] else x.new_empty(0)).to(parameter_dtype) for i in (1, 2)),
    )


def _fc_forward(input: Tensor, weight: Tensor, bias: Tensor | None, activation: int, keep: bool) -> Any:
    if _keeps_fc(input, weight):
        return NotImplemented
    rows = _as_rows(input)
    sums = rows.mm(weight.t()) if bias is None else bias.addmm(rows, weight.t())
    sums = sums.view(*input.shape[:-1], weight.shape[0])
    return activate(sums, _ACTIVATIONS[activation]), sums if keep else sums.new_empty(0)


# torch's own operators, which Inductor's patterns know. Each takes the gradient and what the kernel saved.
_ACTIVATION_BACKWARDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, y: aten.threshold_backward(grad, y, 0),
    "sigmoid": aten.sigmoid_backward,
    "tanh": aten.tanh_backward,
    "gelu": aten.gelu_backward,
    "gelu_tanh": lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": aten.silu_backward,
}


def _fc_backward(
    grad_output: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    saved: Tensor | None,
    activation: int,
    column_major: bool,
    wants_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Its products are cuBLAS's at every size, so it never stays."""
    if saved is not None:
        grad_output = _ACTIVATION_BACKWARDS[_ACTIVATIONS[activation]](grad_output, saved)
    grad = _as_rows(grad_output)
    grad_input, grad_weight = grad.new_empty(0), grad.new_empty(0)
    if weight is not None:
        grad_input = grad.mm(weight).view(*grad_output.shape[:-1], weight.shape[1])
    if input is not None:
        grad_weight = _as_rows(input).t().mm(grad).t() if column_major else grad.t().mm(_as_rows(input))
    return grad_input, grad_weight, grad.sum(0) if wants_bias else grad.new_empty(0)


def _gated_forward(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: int,
    keep: bool,
) -> Any:
    if _keeps_fc(input, gate_weight):
        return NotImplemented
    gate, gate_sums = _fc_forward(input, gate_weight, gate_bias, activation, keep)
    up, up_sums = _fc_forward(input, up_weight, up_bias, 0, keep)
    return gate * up, gate_sums, up_sums


def _gated_backward(
    grad_output: Tensor,
    input: Tensor | None,
    gate_weight: Tensor | None,
    up_weight: Tensor | None,
    gate_sums: Tensor,
    up_sums: Tensor,
    activation: int,
    mask: list[bool],
) -> tuple[Tensor, ...]:
    gate = activate(gate_sums, _ACTIVATIONS[activation])
    saved = _reference.saved_for_slope(_ACTIVATIONS[activation], gate_sums, gate)
    of_gate = _fc_backward(
        grad_output * up_sums, input if mask[0] else None, gate_weight, saved, activation, False, mask[2]
    )
    of_up = _fc_backward(grad_output * gate, input if mask[1] else None, up_weight, None, 0, False, mask[3])
    return of_gate[0] + of_up[0], of_gate[1], of_up[1], of_gate[2], of_up[2]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    ours._cast.default: _cast,
    ours._softmax_forward.default: _softmax_forward,
    ours._softmax_backward.default: _softmax_backward,
    ours._cross_entropy_forward.default: _cross_entropy_forward,
    ours._cross_entropy_backward.default: _cross_entropy_backward,
    ours._add_norm_forward.default: _add_norm_forward,
    ours._layer_norm_forward.default: _layer_norm_forward,
    ours._layer_norm_backward.default: _layer_norm_backward,
    ours._fc_forward.default: _fc_forward,
    ours._fc_backward.default: _fc_backward,
    ours._gated_forward.default: _gated_forward,
    ours._gated_backward.default: _gated_backward,
}
