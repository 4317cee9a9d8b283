"""The ops in plain torch: for what torch has no operator for, for higher derivatives, and for `torch.func`.

They take checked arguments. The GRU's are written so that TorchScript can compile their loops.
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


def _recur(
    projected: Tensor,
    hx: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    live: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
    update_keeps_state: bool,
    activation: str,
    gate_activation: str,
) -> tuple[Tensor, Tensor]:
    """The GRU over `[T, B, 3H]` in torch's gate order. Steps that are not `live` give zeros.

    The state keeps the dtype of `hx`, which may be wider than the others'.
    """
    steps, hidden = projected.shape[0], weight.shape[1]
    state = projected.new_zeros(projected.shape[1], hidden) if hx is None else hx
    gate_weight, candidate_weight = weight.split([2 * hidden, hidden])
    gate_bias = None if bias is None else bias[: 2 * hidden]
    candidate_bias = None if bias is None else bias[2 * hidden :]

    inputs = projected.unbind()
    outputs: list[Tensor] = []
    for step in range(steps):
        t = steps - 1 - step if reverse else step
        h = state if resets is None else state.masked_fill(resets[t, :, None], 0)
        gate_input, candidate_input = inputs[t].split([2 * hidden, hidden], 1)
        gate_sums = gate_input + functional.linear(h.type_as(weight), gate_weight, gate_bias)
        r, z = activate(gate_sums.type_as(h), gate_activation).chunk(2, 1)
        operand = (h if reset_after else r * h).type_as(weight)
        recurrent = functional.linear(operand, candidate_weight, candidate_bias).type_as(h)
        n = activate(candidate_input + (r * recurrent if reset_after else recurrent), activation)
        h = (1 - z) * n + z * h if update_keeps_state else (1 - z) * h + z * n
        state = h if live is None else torch.where(live[t, :, None], h, state)
        outputs.append(h if live is None else h.masked_fill(~live[t, :, None], 0))
    if reverse:
        outputs.reverse()
    # With no steps, a product of empty tensors still gives every argument its zero gradient.
    output = torch.stack(outputs) if steps > 0 else projected @ weight + state
    return output.type_as(weight), state


def gru(
    input: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    reverse: bool = False,
    batch_first: bool = False,
    reset_after: bool = True,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
) -> tuple[Tensor, Tensor]:
    if batch_first:
        input = input.transpose(0, 1)
        resets = None if resets is None else resets.t()
    live: Tensor | None = None
    if lengths is not None:
        live = torch.arange(input.shape[0], device=input.device)[:, None] < lengths.to(input.device)
        input = input.masked_fill(~live[..., None], 0)
    projected = functional.linear(input, weight_ih, bias_ih)
    output, state = _recur(
        projected,
        hx,
        weight_hh,
        bias_hh,
        live,
        resets,
        reverse,
        reset_after,
        True,
        activation,
        gate_activation,
    )
    return output.transpose(0, 1).contiguous() if batch_first else output, state


def gru_layer(
    input: Tensor,
    hx: Tensor | None,
    parameters: list[Tensor],
    has_bias_ih: bool,
    has_bias_hh: bool,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    batch_first: bool,
    reset_after: bool,
    activation: str,
    gate_activation: str,
    wide_states: bool,
) -> tuple[Tensor, Tensor]:
    """One or two directions. Each has its `hx`, and in `parameters` two weights and the biases it has."""
    each = 2 + int(has_bias_ih) + int(has_bias_hh)
    directions = len(parameters) // each
    if hx is None and wide_states:
        batch, hidden = input.shape[0 if batch_first else 1], parameters[1].shape[1]
        hx = input.new_zeros(directions, batch, hidden, dtype=torch.float32)
    outputs: list[Tensor] = []
    states: list[Tensor] = []
    for direction in range(directions):
        own = parameters[direction * each : (direction + 1) * each]
        output, state = gru(
            input,
            None if hx is None else hx[direction],
            own[0],
            own[1],
            own[2] if has_bias_ih else None,
            own[-1] if has_bias_hh else None,
            lengths,
            resets,
            reverse or direction == 1,
            batch_first,
            reset_after,
            activation,
            gate_activation,
        )
        outputs.append(output)
        states.append(state)
    return torch.cat(outputs, -1), torch.stack(states)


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
    update, reset, candidate = torch.arange(3 * size, device=input.device).chunk(3)
    order = torch.cat([reset, update, candidate])
    ends = lengths.clamp(0, rows).cumsum(0).clamp(max=rows)
    lengths = ends.diff(prepend=ends.new_zeros(1))
    longest = int(lengths.max()) if lengths.numel() > 0 else 0
    live = torch.arange(longest, device=input.device) < lengths[:, None]

    covered = (input if bias is None else input + bias)[: int(lengths.sum())].index_select(1, order)
    padded = covered.new_zeros(live.shape[0], longest, 3 * size).index_put([live], covered).transpose(0, 1)
    output, state = _recur(
        padded,
        h0,
        weight[order],
        None,
        live.t(),
        None,
        reverse,
        False,
        origin_mode,
        activation,
        gate_activation,
    )
    return functional.pad(output.transpose(0, 1)[live], [0, 0, 0, rows - covered.shape[0]]), state
