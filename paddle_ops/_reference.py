"""The ops in plain torch: for devices without kernels, for higher derivatives, and for `torch.func`.

The C++ operators check the arguments, and then reach these functions through the dispatcher.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

_Function = TypeVar("_Function", bound=Callable[..., object])
_library = torch.library.Library("paddle_ops", "FRAGMENT")

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

# From the gradient after an activation, and what the kernel kept: its output y, or its input x.
_ACTIVATION_GRADS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, y: grad.masked_fill(y <= 0, 0),
    "sigmoid": lambda grad, y: grad * y * (1 - y),
    "tanh": lambda grad, y: grad * (1 - y * y),
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "silu": lambda grad, x: grad * x.sigmoid() * (1 + x * (1 - x.sigmoid())),
}


def _register(function: _Function, schema: str | None = None) -> _Function:
    name = f"_reference_{function.__name__}"
    _library.define(name + (schema or torch.library.infer_schema(function, mutates_args=())))
    _library.impl(name, function, "CompositeImplicitAutograd")
    _library.impl(name, function, "FuncTorchBatchedDecomposition")
    return function


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@_register
def softmax(input: Tensor, dim: int, log: bool) -> Tensor:
    return input.log_softmax(dim) if log else input.softmax(dim)


@_register
def softmax_grad(grad_output: Tensor, output: Tensor, dim: int, log: bool) -> Tensor:
    dy, y = _widen(grad_output), _widen(output)
    return dy - y.exp() * dy.sum(dim, keepdim=True) if log else y * (dy - (dy * y).sum(dim, keepdim=True))


def _row_mean(rows: Tensor) -> Tensor:
    return rows.sum(-1, keepdim=True) / max(rows.shape[-1], 1)


@_register
def layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, axis: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    x = _widen(input).flatten(axis)
    rough_mean = _row_mean(x)
    mean = rough_mean + _row_mean(x - rough_mean)  # takes out the first mean's rounding error
    variance = _row_mean((x - mean).square())
    y = (x - mean) * (variance + eps).rsqrt()
    if weight is not None:
        y = y * weight.flatten()
    if bias is not None:
        y = y + bias.flatten()
    return y.reshape(input.shape).to(dtype), mean.squeeze(-1), variance.squeeze(-1)


@_register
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
    dy = _widen(grad_output).reshape(matrix)
    inverse_deviation = (variance.reshape(matrix[0], 1) + eps).rsqrt()
    normalized = (input.reshape(matrix) - mean.reshape(matrix[0], 1)) * inverse_deviation
    g = dy if weight is None else dy * weight.flatten()
    dx = inverse_deviation * (g - _row_mean(g) - normalized * _row_mean(g * normalized))
    dweight, dbias = (dy * normalized).sum(0), dy.sum(0)
    return dx.reshape(input.shape).to(input.dtype), dweight.to(parameter_dtype), dbias.to(parameter_dtype)


@_register
def linear(input: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return ACTIVATIONS[activation](functional.linear(input, weight, bias))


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


_register(
    linear_grad,
    "(Tensor? grad_output, Tensor? grad_preactivation, Tensor? input, Tensor? weight, Tensor? saved, "
    "str activation) -> (Tensor?, Tensor?, Tensor)",
)


def _recur(
    projected: Tensor,
    state: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    live: Tensor | None,
    resets: Tensor | None,
    *,
    reverse: bool,
    reset_after: bool,
    update_keeps_state: bool,
    activation: str,
    gate_activation: str,
) -> tuple[Tensor, Tensor]:
    """The GRU over `[T, B, 3H]` in torch's gate order. Steps that are not `live` give zeros."""
    steps, batch, hidden = projected.shape[0], projected.shape[1], weight.shape[1]
    if state is None:
        state = projected.new_zeros(batch, hidden)
    gate_weight, candidate_weight = weight.split([2 * hidden, hidden])
    gate_bias, candidate_bias = (None, None) if bias is None else bias.split([2 * hidden, hidden])

    inputs, outputs = projected.unbind(), []
    for t in reversed(range(steps)) if reverse else range(steps):
        h = state if resets is None else state.masked_fill(resets[t, :, None], 0)
        gate_input, candidate_input = inputs[t].split([2 * hidden, hidden], 1)
        gate_sums = gate_input + functional.linear(h, gate_weight, gate_bias)
        r, z = ACTIVATIONS[gate_activation](gate_sums).chunk(2, 1)
        recurrent = functional.linear(h if reset_after else r * h, candidate_weight, candidate_bias)
        n = ACTIVATIONS[activation](candidate_input + (r * recurrent if reset_after else recurrent))
        h = (1 - z) * n + z * h if update_keeps_state else (1 - z) * h + z * n
        state = h if live is None else torch.where(live[t, :, None], h, state)
        outputs.append(h if live is None else h.masked_fill(~live[t, :, None], 0))
    # With no steps, a product of empty tensors still gives every argument its zero gradient.
    output = torch.stack(outputs[::-1] if reverse else outputs) if steps else projected @ weight + state
    return output, state


@_register
def gru(
    input: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    batch_first: bool,
    reset_after: bool,
    activation: str,
    gate_activation: str,
) -> tuple[Tensor, Tensor]:
    if batch_first:
        input, resets = input.transpose(0, 1), None if resets is None else resets.T
    live = None
    if lengths is not None:
        live = torch.arange(input.shape[0], device=input.device)[:, None] < lengths
        input = input.masked_fill(~live[..., None], 0)
    output, state = _recur(
        functional.linear(input, weight_ih, bias_ih),
        hx,
        weight_hh,
        bias_hh,
        live,
        resets,
        reverse=reverse,
        reset_after=reset_after,
        update_keeps_state=True,
        activation=activation,
        gate_activation=gate_activation,
    )
    return output.transpose(0, 1) if batch_first else output, state


@_register
def dynamic_gru(
    input: Tensor,
    lengths: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    h0: Tensor | None,
    reverse: bool,
    origin_mode: bool,
    activation: str,
    gate_activation: str,
) -> tuple[Tensor, Tensor]:
    """The weight comes as `[3D, D]`, with the gates still in Paddle's order."""
    rows, size = input.shape[0], weight.shape[1]
    order = torch.arange(3 * size, device=input.device).view(3, size)[[1, 0, 2]].flatten()
    ends = lengths.clamp(0, rows).cumsum(0).clamp(max=rows)
    lengths = ends.diff(prepend=ends.new_zeros(1))
    live = torch.arange(int(lengths.max()) if len(lengths) else 0, device=input.device) < lengths[:, None]

    covered = (input if bias is None else input + bias)[: int(lengths.sum()), order]
    padded = covered.new_zeros(*live.shape, 3 * size).index_put((live,), covered)
    output, state = _recur(
        padded.transpose(0, 1),
        h0,
        weight[order],
        None,
        live.T,
        None,
        reverse=reverse,
        reset_after=False,
        update_keeps_state=origin_mode,
        activation=activation,
        gate_activation=gate_activation,
    )
    return functional.pad(output.transpose(0, 1)[live], (0, 0, 0, rows - len(covered))), state
