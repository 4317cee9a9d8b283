import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from paddle_ops._interop.inductor import is_known, private_formula
from paddle_ops._interop.routing import formula_of, route
from paddle_ops._ops.activation import ACTIVATIONS, activate, activation_gradient

# Against Inductor, fc is 1.15 to 1.8 times as fast with a few rows, and 1.3 or more with a few columns.
_SKINNY_SIDE, _SHORTEST_SUM = 16, 256
# But 16 rows are 0.97 beside a weight of 39M elements, and a few columns 0.71 with sums of 4,096.
_LARGE_WEIGHT, _LONGEST_COLUMN_SUM = 1 << 24, 512


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`activation(input @ weight.T + bias)`, for input `[..., K]`, weight `[N, K]` and bias `[N]`.

    The activation is None, "relu", "gelu" (erf), "gelu_tanh", "silu", "sigmoid" or "tanh".
    """
    return route(input, weight, bias).linear(input, weight, bias, activation)


def gated_linear(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str | None = "silu",
) -> Tensor:
    """`linear(input, gate_weight, gate_bias, activation) * linear(input, up_weight, up_bias)`.

    Both weights are `[N, K]`, and are read where they lie.
    """
    return route(input, gate_weight, up_weight, gate_bias, up_bias).gated_linear(
        input, gate_weight, up_weight, gate_bias, up_bias, activation
    )


def fc(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    in_num_col_dims: int = 1,
    padding_weights: bool = False,
) -> Tensor:
    """Paddle's `fc`: `activation(input @ weight + bias)`, for weight `[K, N]` and bias `[N]` or `[1, N]`.

    The first `in_num_col_dims` axes of the input stay, and the others are flattened to K. With
    `padding_weights` the weight is `[K + 4, N + 4]`, and only `weight[:K, :N]` counts.
    """
    return route(input, weight, bias).fc(input, weight, bias, activation, in_num_col_dims, padding_weights)


@formula_of("linear")
def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    return activate(functional.linear(input, weight, bias), activation)


@formula_of("gated_linear")
def _gated_linear(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str | None = "silu",
) -> Tensor:
    return _linear(input, gate_weight, gate_bias, activation) * _linear(input, up_weight, up_bias)


def _keeps_kernel(input: Tensor, weight: Tensor, *_: Any) -> bool:
    rows, (columns, depth) = math.prod(input.shape[:-1]), weight.shape
    if input.dtype == torch.float64 or not is_known(depth >= _SHORTEST_SUM):
        return False
    most_rows = _SKINNY_SIDE if is_known(weight.numel() <= _LARGE_WEIGHT) else _SKINNY_SIDE // 2
    has_few_columns = is_known(columns <= _SKINNY_SIDE) and is_known(depth <= _LONGEST_COLUMN_SUM)
    return is_known(rows <= most_rows) or has_few_columns


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


@private_formula("_fc_forward", _keeps_kernel)
def _forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: int, saves: bool
) -> tuple[Tensor, Tensor]:
    """Spells out `mm` and `addmm`, which selective checkpointing looks for."""
    rows = _as_rows(input)
    products = rows.mm(weight.t()) if bias is None else bias.addmm(rows, weight.t())
    preactivation = products.view(*input.shape[:-1], weight.shape[0])
    return activate(preactivation, ACTIVATIONS[activation]), preactivation if saves else input.new_empty(0)


def _total(*grads: Tensor | None) -> Tensor:
    first, *others = (grad for grad in grads if grad is not None)
    return sum(others, first)


@private_formula("_fc_backward")
def _backward(
    grad_output: Tensor | None,
    input: Tensor | None,
    weight: Tensor | None,
    saved: Tensor | None,
    activation: int,
    column_major: bool,
    wants_bias: bool,
    grad_preactivation: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the input's gradient if the weight is given, the weight's if the input is, and the bias's.

    Only a higher derivative has a `grad_preactivation`. The products are cuBLAS's at every size, so Inductor
    never keeps this operator.
    """
    if grad_output is not None and saved is not None:
        grad_output = activation_gradient(grad_output, ACTIVATIONS[activation], saved, saved)
    grad = _total(grad_output, grad_preactivation)
    rows = _as_rows(grad)
    grad_input, grad_weight = grad.new_empty(0), grad.new_empty(0)
    if weight is not None:
        grad_input = rows.mm(weight).view(*grad.shape[:-1], weight.shape[1])
    if input is not None:
        grad_weight = _as_rows(input).t().mm(rows).t() if column_major else rows.t().mm(_as_rows(input))
    return grad_input, grad_weight, rows.sum(0) if wants_bias else grad.new_empty(0)


@private_formula("_gated_forward", _keeps_kernel)
def _gated_forward(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: int,
    saves: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    gate, preactivation = _forward(input, gate_weight, gate_bias, activation, saves)
    up, saved_up = _forward(input, up_weight, up_bias, ACTIVATIONS.index("identity"), saves)
    return gate * up, preactivation, saved_up


@private_formula("_gated_backward")
def _gated_backward(
    grad_output: Tensor | None,
    input: Tensor | None,
    gate_weight: Tensor | None,
    up_weight: Tensor | None,
    preactivation: Tensor,
    up: Tensor,
    activation: int,
    mask: list[bool],
    grad_preactivation: Tensor | None = None,
    grad_up: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Returns the gradients of the input, both weights and both biases. `mask` is for the last four."""
    name, grad = ACTIVATIONS[activation], torch.zeros_like(up) if grad_output is None else grad_output
    gate = activate(preactivation, name)
    grads = (
        _total(activation_gradient(grad * up, name, preactivation, gate), grad_preactivation),
        _total(grad * gate, grad_up),
    )
    of_gate, of_up = (
        _backward(grads[i], input if mask[i] else None, weight, None, 0, False, mask[2 + i])
        for i, weight in enumerate((gate_weight, up_weight))
    )
    return of_gate[0] + of_up[0], of_gate[1], of_up[1], of_gate[2], of_up[2]
