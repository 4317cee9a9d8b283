"""The recurrent ops in plain torch, written so that TorchScript can compile their loops.

`cell` is "GRU", "LSTM" or "RNN". An LSTM's state is `h` and `c` side by side, in one tensor.
"""

import torch
from torch import Tensor
from torch.nn import functional

from paddle_ops._stock import activate


def _product(state: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The state may be wider than the weight."""
    return functional.linear(state.type_as(weight), weight, bias)


def _gru_step(
    projected: Tensor,
    h: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    reset_after: bool,
    update_keeps_state: bool,
    activation: str,
    gate_activation: str,
) -> Tensor:
    hidden = weight.shape[1]
    gate_input, candidate_input = projected.split([2 * hidden, hidden], 1)
    gate_weight, candidate_weight = weight.split([2 * hidden, hidden])
    gate_sums = gate_input + _product(h, gate_weight, None if bias is None else bias[: 2 * hidden])
    r, z = activate(gate_sums.type_as(h), gate_activation).chunk(2, 1)
    candidate_bias = None if bias is None else bias[2 * hidden :]
    recurrent = _product(h if reset_after else r * h, candidate_weight, candidate_bias).type_as(h)
    n = activate(candidate_input + (r * recurrent if reset_after else recurrent), activation)
    return (1 - z) * n + z * h if update_keeps_state else (1 - z) * h + z * n


def _lstm_step(
    projected: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, weight_hr: Tensor | None
) -> Tensor:
    h, c = state.split([weight.shape[1], weight.shape[0] // 4], 1)
    i, f, g, o = (projected + _product(h, weight, bias)).type_as(state).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return torch.cat([h if weight_hr is None else _product(h, weight_hr, None).type_as(c), c], 1)


def _state_size(cell: str, weight_hh: Tensor) -> int:
    return weight_hh.shape[1] + (weight_hh.shape[0] // 4 if cell == "LSTM" else 0)


def _recur(
    cell: str,
    projected: Tensor,
    hx: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_hr: Tensor | None,
    live: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
    update_keeps_state: bool,
    activation: str,
    gate_activation: str,
) -> tuple[Tensor, Tensor]:
    """Over `[T, B, gates * H]` in torch's gate order. Steps that are not `live` give zeros.

    The state keeps the dtype of `hx`, which may be wider than the others'.
    """
    steps, width = projected.shape[0], weight.shape[1]
    state = projected.new_zeros(projected.shape[1], _state_size(cell, weight)) if hx is None else hx
    inputs = projected.unbind()
    outputs: list[Tensor] = []
    for step in range(steps):
        t = steps - 1 - step if reverse else step
        h = state if resets is None else state.masked_fill(resets[t, :, None], 0)
        if cell == "GRU":
            h = _gru_step(
                inputs[t], h, weight, bias, reset_after, update_keeps_state, activation, gate_activation
            )
        elif cell == "LSTM":
            h = _lstm_step(inputs[t], h, weight, bias, weight_hr)
        else:
            h = activate((inputs[t] + _product(h, weight, bias)).type_as(h), activation)
        state = h if live is None else torch.where(live[t, :, None], h, state)
        outputs.append(h if live is None else h.masked_fill(~live[t, :, None], 0))
    if reverse:
        outputs.reverse()
    # With no steps, a product of empty tensors still gives every argument its zero gradient.
    output = (
        torch.stack(outputs)[..., :width].contiguous() if steps > 0 else projected @ weight + state[:, :width]
    )
    return output.type_as(weight), state


def _one_direction(
    cell: str,
    input: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    weight_hr: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    batch_first: bool,
    reset_after: bool,
    activation: str,
    gate_activation: str,
) -> tuple[Tensor, Tensor]:
    if batch_first:
        input = input.transpose(0, 1)
        resets = None if resets is None else resets.t()
    live: Tensor | None = None
    if lengths is not None:
        live = torch.arange(input.shape[0], device=input.device)[:, None] < lengths.to(input.device)
        input = input.masked_fill(~live[..., None], 0)
    projected = functional.linear(input, weight_ih, bias_ih)
    options = (reverse, reset_after, True, activation, gate_activation)
    output, state = _recur(cell, projected, hx, weight_hh, bias_hh, weight_hr, live, resets, *options)
    return output.transpose(0, 1).contiguous() if batch_first else output, state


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
    options = (lengths, resets, reverse, batch_first, reset_after, activation, gate_activation)
    return _one_direction("GRU", input, hx, weight_ih, weight_hh, bias_ih, bias_hh, None, *options)


def lstm(
    input: Tensor,
    hx: tuple[Tensor, Tensor] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    weight_hr: Tensor | None = None,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    both = None if hx is None else torch.cat([hx[0], hx[1]], 1)
    options = (lengths, resets, reverse, batch_first, True, "tanh", "sigmoid")
    output, state = _one_direction(
        "LSTM", input, both, weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, *options
    )
    width = weight_hh.shape[1]
    return output, (state[:, :width].contiguous(), state[:, width:].contiguous())


def rnn_layer(
    cell: str,
    input: Tensor,
    hx: Tensor | None,
    parameters: list[Tensor],
    projections: list[Tensor],
    has_bias_ih: bool,
    has_bias_hh: bool,
    lengths: Tensor | None,
    resets: Tensor | None,
    batch_sizes: Tensor | None,
    reverse: bool,
    batch_first: bool,
    reset_after: bool,
    activation: str,
    gate_activation: str,
    wide_states: bool,
) -> tuple[Tensor, Tensor]:
    """One or two directions. Each has its `hx`, and in `parameters` two weights and the biases it has."""
    packed_rows: Tensor | None = None
    if batch_sizes is not None:
        live = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
        packed_rows, lengths = live.flatten().nonzero().flatten().to(input.device), live.sum(0)
        input = (
            input.new_zeros(live.numel(), input.shape[1])
            .index_copy(0, packed_rows, input)
            .unflatten(0, live.shape)
        )

    each = 2 + int(has_bias_ih) + int(has_bias_hh)
    directions = len(parameters) // each
    if hx is None and wide_states:
        batch = input.shape[0 if batch_first else 1]
        hx = input.new_zeros(directions, batch, _state_size(cell, parameters[1]), dtype=torch.float32)
    outputs: list[Tensor] = []
    states: list[Tensor] = []
    for direction in range(directions):
        own = parameters[direction * each : (direction + 1) * each]
        output, state = _one_direction(
            cell,
            input,
            None if hx is None else hx[direction],
            own[0],
            own[1],
            own[2] if has_bias_ih else None,
            own[-1] if has_bias_hh else None,
            projections[direction] if len(projections) > 0 else None,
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
    both = torch.cat(outputs, -1)
    return both if packed_rows is None else both.flatten(0, 1).index_select(0, packed_rows), torch.stack(
        states
    )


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
        "GRU",
        padded,
        h0,
        weight[order],
        None,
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
