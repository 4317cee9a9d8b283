"""The formula of every recurrent op. Autograd differentiates it, and TorchScript can compile it.

`states` lists h, and then an LSTM's c. An empty list stands for zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paddle_ops._ops.activation import activate


class Options(NamedTuple):
    """csrc/binding/rnn/options.h explains these, in the same order."""

    cell: str = "GRU"
    layers: int = 1
    directions: int = 1
    has_bias_ih: bool = False
    has_bias_hh: bool = False
    has_weight_hr: bool = False
    reverse: bool = False
    batch_first: bool = False
    dropout: float = 0.0
    reset_after: bool = True
    update_keeps_state: bool = True
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    is_cell_module: bool = False
    is_dynamic_gru: bool = False
    longest: int = -1
    wide_states: bool = False
    flat_states: bool = False


class Parameters(NamedTuple):
    weight_ih: Tensor | None
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None


def parameters_of(parameters: list[Tensor], recurrence: int, options: Options) -> Parameters:
    """The parameters of one layer in one direction."""
    each = len(parameters) // (options.layers * options.directions)
    own = parameters[recurrence * each : (recurrence + 1) * each]
    weight_ih = None if options.is_dynamic_gru else own.pop(0)
    weight_hh = own.pop(0)
    bias_ih = own.pop(0) if options.has_bias_ih else None
    bias_hh = own.pop(0) if options.has_bias_hh else None
    return Parameters(weight_ih, weight_hh, bias_ih, bias_hh, own.pop(0) if options.has_weight_hr else None)


def _multiply(state: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The state may be wider than the weight, and the result is as wide as the state."""
    # TorchScript's fuser would broadcast the operands of a `type_as` against each other.
    return functional.linear(state.to(weight.dtype), weight, bias).to(state.dtype)


def _step(from_input: Tensor, states: list[Tensor], own: Parameters, options: Options) -> list[Tensor]:
    """One step of each cell. `from_input` is W_ih x + b_ih."""
    h, weight, bias = states[0], own.weight_hh, own.bias_hh
    if options.cell == "RNN":
        return [activate(from_input + _multiply(h, weight, bias), options.activation)]

    if options.cell == "LSTM":
        i, f, g, o = (from_input + _multiply(h, weight, bias)).chunk(4, 1)
        c = f.sigmoid() * states[1] + i.sigmoid() * g.tanh()
        h, weight_hr = o.sigmoid() * c.tanh(), own.weight_hr
        return [h if weight_hr is None else _multiply(h, weight_hr, None), c]

    split = 2 * weight.shape[1]  # the two gates come before the candidate
    gates = from_input[:, :split] + _multiply(h, weight[:split], None if bias is None else bias[:split])
    r, z = activate(gates, options.gate_activation).chunk(2, 1)
    if options.is_dynamic_gru:
        z, r = r, z
    from_state = _multiply(
        h if options.reset_after else r * h, weight[split:], None if bias is None else bias[split:]
    )
    n = activate(
        from_input[:, split:] + (r * from_state if options.reset_after else from_state), options.activation
    )
    return [(1 - z) * n + z * h if options.update_keeps_state else (1 - z) * h + z * n]


def run_direction(
    input: Tensor,
    states: list[Tensor],
    own: Parameters,
    is_valid: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    options: Options,
) -> list[Tensor]:
    """Runs one recurrence over `[T, B, I]`. Returns the output, zero where not valid, and the states."""
    weight_ih, bias_ih, steps = own.weight_ih, own.bias_ih, input.shape[0]
    if is_valid is not None:
        input = input.masked_fill(~is_valid[..., None], 0)
    if weight_ih is not None:
        input = functional.linear(input, weight_ih, bias_ih)
    elif bias_ih is not None:
        input = input + bias_ih
    if steps == 0:  # a product of empty tensors still gives every argument its zero gradient
        return [(input @ own.weight_hh + states[0]).to(input.dtype)] + [state.clone() for state in states]

    from_input = input.unbind()
    outputs: list[Tensor] = []
    for step in range(steps):
        t = steps - 1 - step if reverse else step
        before = states if resets is None else [state.masked_fill(resets[t, :, None], 0) for state in states]
        after = _step(from_input[t], before, own, options)
        if is_valid is None:
            outputs.append(after[0])
            states = after
        else:
            outputs.append(after[0].masked_fill(~is_valid[t, :, None], 0))
            states = [torch.where(is_valid[t, :, None], after[i], states[i]) for i in range(len(after))]
    if reverse:
        outputs.reverse()
    return [torch.stack(outputs).to(input.dtype)] + states  # noqa: RUF005  (TorchScript has no starred list)


def has_torchs_cell(cell: str, reset_after: bool, activation: str, gate_activation: str) -> bool:
    return cell != "GRU" or (reset_after and activation == "tanh" and gate_activation == "sigmoid")


def _run_torchs_layers(
    input: Tensor,
    states: list[Tensor],
    parameters: list[Tensor],
    batch_sizes: Tensor | None,
    options: Options,
) -> list[Tensor]:
    # cuDNN has a backward pass only in training mode.
    trains = options.dropout > 0 or torch.is_grad_enabled()
    shared = (
        parameters,
        options.has_bias_ih,
        options.layers,
        options.dropout,
        trains,
        options.directions == 2,
    )
    if options.cell == "LSTM":
        if batch_sizes is None:
            output, h_n, c_n = torch.lstm(input, states, *shared, options.batch_first)
        else:
            output, h_n, c_n = torch.lstm(input, batch_sizes, states, *shared)
        return [output.contiguous(), h_n, c_n]
    if batch_sizes is not None:
        if options.cell == "GRU":
            output, h_n = torch.gru(input, batch_sizes, states[0], *shared)
        elif options.activation == "tanh":
            output, h_n = torch.rnn_tanh(input, batch_sizes, states[0], *shared)
        else:
            output, h_n = torch.rnn_relu(input, batch_sizes, states[0], *shared)
    elif options.cell == "GRU":
        output, h_n = torch.gru(input, states[0], *shared, options.batch_first)
    elif options.activation == "tanh":
        output, h_n = torch.rnn_tanh(input, states[0], *shared, options.batch_first)
    else:
        output, h_n = torch.rnn_relu(input, states[0], *shared, options.batch_first)
    return [output.contiguous(), h_n]


def zero_states(input: Tensor, batch: int, parameters: list[Tensor], options: Options) -> list[Tensor]:
    weight_hh = parameters_of(parameters, 0, options).weight_hh
    widths = [weight_hh.shape[1], weight_hh.shape[0] // 4] if options.cell == "LSTM" else [weight_hh.shape[1]]
    dtype = torch.float32 if options.wide_states else input.dtype
    return [
        input.new_zeros(options.layers * options.directions, batch, width, dtype=dtype) for width in widths
    ]


def _valid_steps(
    input: Tensor, lengths: Tensor | None, batch_sizes: Tensor | None, options: Options
) -> Tensor | None:
    """A `[T, B]` mask of the steps that exist, unless all do."""
    if batch_sizes is not None:
        return (torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes.cpu()[:, None]).to(input.device)
    if lengths is None:
        return None
    steps = input.shape[1 if options.batch_first else 0]
    if options.is_dynamic_gru:
        ends = lengths.clamp(0, steps).cumsum(0).clamp(max=steps)
        lengths = ends.diff(prepend=ends.new_zeros(1))
        steps = int(lengths.max()) if lengths.numel() > 0 else 0
    return torch.arange(steps, device=input.device)[:, None] < lengths.to(input.device)


def _row_positions(is_valid: Tensor, options: Options) -> Tensor:
    """Where each row of an input without padding lies among the `T * B` of a padded one."""
    positions = torch.arange(is_valid.numel(), device=is_valid.device).view(is_valid.shape)
    return positions.t()[is_valid.t()] if options.is_dynamic_gru else positions[is_valid]


def _padded(rows: Tensor, is_valid: Tensor | None, positions: Tensor | None, options: Options) -> Tensor:
    """A tensor with the input's layout, as `[T, B, ...]`."""
    if is_valid is None or positions is None:
        return rows.transpose(0, 1) if options.batch_first else rows
    padded = rows.new_zeros(is_valid.numel(), rows.shape[1]).index_copy(
        0, positions, rows[: positions.numel()]
    )
    return padded.view(is_valid.shape[0], is_valid.shape[1], rows.shape[1])


def run_layers(
    input: Tensor,
    states: list[Tensor],
    parameters: list[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    batch_sizes: Tensor | None,
    dropout_mask: Tensor | None,
    options: Options,
    may_use_torchs_layer: bool,
) -> list[Tensor]:
    """Returns the output and the final states."""
    if len(states) == 0:
        batch = input.shape[0 if options.batch_first else 1] if batch_sizes is None else int(batch_sizes[0])
        if options.is_dynamic_gru and lengths is not None:
            batch = lengths.shape[0]
        states = zero_states(input, batch, parameters, options)
    is_torchs = has_torchs_cell(
        options.cell, options.reset_after, options.activation, options.gate_activation
    )
    is_torchs = (
        is_torchs
        and options.has_bias_ih == options.has_bias_hh
        and not (options.reverse or options.wide_states)
    )
    if may_use_torchs_layer and is_torchs and lengths is None and resets is None and input.numel() > 0:
        return _run_torchs_layers(input, states, parameters, batch_sizes, options)

    is_valid = _valid_steps(input, lengths, batch_sizes, options)
    positions = _row_positions(is_valid, options) if is_valid is not None and input.dim() == 2 else None
    resets = None if resets is None else _padded(resets, None, None, options)
    x = _padded(input, is_valid, positions, options)
    finals: list[list[Tensor]] = []
    for layer in range(options.layers):
        if layer > 0 and dropout_mask is not None:
            is_kept = _padded(dropout_mask[layer - 1], is_valid, positions, options)[..., : x.shape[2]]
            x = x * is_kept * (1 / (1 - options.dropout) if options.dropout < 1 else 0.0)
        elif layer > 0:
            x = functional.dropout(x, options.dropout, options.dropout > 0)
        outputs: list[Tensor] = []
        for direction in range(options.directions):
            index = layer * options.directions + direction
            own, reverse = parameters_of(parameters, index, options), options.reverse or direction == 1
            results = run_direction(
                x, [state[index] for state in states], own, is_valid, resets, reverse, options
            )
            outputs.append(results[0])
            finals.append(results[1:])
        x = torch.cat(outputs, 2)

    if positions is not None:
        x = functional.pad(
            x.flatten(0, 1).index_select(0, positions), [0, 0, 0, input.shape[0] - positions.numel()]
        )
    elif options.batch_first:
        x = x.transpose(0, 1).contiguous()
    return [x] + [torch.stack([own[i] for own in finals]) for i in range(len(states))]
