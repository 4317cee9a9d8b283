"""A recurrent layer as one node of ONNX, for both of torch's exporters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paddle_ops import _reference_rnn
from paddle_ops._torch_internals import untraced

_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu", "identity": "Affine"}
# Where each of ONNX's gates lies in torch's order.
_GATE_ORDERS = {"GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2], "RNN": [0]}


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
    """As `_reference_rnn.rnn_layer`."""

    def reference(batch_first: bool) -> tuple[Tensor, Tensor]:
        tensors = (parameters, projections, has_bias_ih, has_bias_hh, lengths, resets, batch_sizes)
        options = (reverse, batch_first, reset_after, activation, gate_activation, wide_states)
        return _reference_rnn.rnn_layer(cell, input, hx, *tensors, *options)

    # ONNX has none of these, so the steps are unrolled.
    if resets is not None or batch_sizes is not None or projections:
        return reference(batch_first)

    each, state_count = 2 + has_bias_ih + has_bias_hh, 2 if cell == "LSTM" else 1
    directions, hidden = len(parameters) // each, int(parameters[1].shape[1])
    weight_ih, weight_hh, *biases = (_in_onnx_order(cell, parameters[i::each], hidden) for i in range(each))
    if len(biases) == 1:
        # Made from the other bias: the TorchScript exporter would put new zeros on the CPU.
        biases.insert(int(has_bias_ih), biases[0] - biases[0])
    if batch_first:
        input = input.transpose(0, 1)
    inputs = [
        input,
        weight_ih,
        weight_hh,
        torch.cat(biases, 1) if biases else None,
        None if lengths is None else lengths.int(),
        *([None] if hx is None else _each_state(hx.type_as(input), state_count, hidden)),
    ]
    names = {"GRU": [gate_activation, activation], "LSTM": ["sigmoid", "tanh", "tanh"], "RNN": [activation]}
    activations = [_ACTIVATIONS[name] for name in names[cell]] * directions
    attributes: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": "bidirectional" if directions == 2 else "reverse" if reverse else "forward",
        "activations": activations,
    }
    if cell == "GRU":
        attributes["linear_before_reset"] = int(reset_after)
    if identities := activations.count("Affine"):
        attributes |= {"activation_alpha": [1.0] * identities, "activation_beta": [0.0] * identities}

    def in_onnx_layout() -> list[Tensor]:
        output, state = reference(False)
        states = _each_state(state.type_as(output), state_count, hidden)
        return [output.unflatten(2, (directions, -1)).transpose(1, 2), *states]

    if torch.jit.is_tracing():
        output, *states = _TracedNode.apply(in_onnx_layout, (cell, 1 + state_count, attributes), *inputs)
    else:
        steps, batch = input.shape[:2]
        shapes = [(steps, directions, batch, hidden)] + [(directions, batch, hidden)] * state_count
        on_cpu = torch.onnx.ops.symbolic_multi_out(
            cell, inputs, attributes, dtypes=[input.dtype] * len(shapes), shapes=shapes
        )
        output, *states = (result.to(input.device) for result in on_cpu)
    state = states[0] if state_count == 1 else torch.cat(states, 2)
    state = state.float() if wide_states else state
    if lengths is not None and hx is not None:  # ONNX Runtime gives an empty sequence zeros
        state = torch.where(lengths[:, None] > 0, state, hx)
    return output.permute((2, 0, 1, 3) if batch_first else (0, 2, 1, 3)).flatten(2).contiguous(), state


def _each_state(state: Tensor, count: int, hidden: int) -> list[Tensor]:
    return [state] if count == 1 else [state[..., :hidden], state[..., hidden:]]


def _in_onnx_order(cell: str, of_directions: list[Tensor], hidden: int) -> Tensor:
    gates = [
        [each[gate * hidden : (gate + 1) * hidden] for gate in _GATE_ORDERS[cell]] for each in of_directions
    ]
    return torch.stack([torch.cat(own) for own in gates])


class _TracedNode(torch.autograd.Function):
    """The TorchScript exporter runs `forward` for its values, and writes what `symbolic` makes."""

    @staticmethod
    def forward(_: Any, compute: Callable[[], list[Tensor]], *__: Any) -> tuple[Tensor, ...]:
        with untraced():
            results = compute()
        return tuple(result.clone() for result in results)

    @staticmethod
    def symbolic(graph: Any, _: object, node: tuple[str, int, dict[str, Any]], *inputs: Any) -> Any:
        def absent() -> Any:
            value = graph.op("prim::Constant")
            value.setType(torch.OptionalType.ofTensor())
            return value

        def typed(name: str, value: Any) -> str:
            kind = type(value[0] if isinstance(value, list) else value)
            return f"{name}_{kind.__name__[0]}"  # i, f or s

        name, outputs, attributes = node
        operands = [absent() if input is None else input for input in inputs]
        return graph.op(
            name, *operands, outputs=outputs, **{typed(*item): item[1] for item in attributes.items()}
        )
