"""A recurrent layer as one node of ONNX, for both of torch's exporters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paddle_ops._interop.internals import unobserved
from paddle_ops._ops import recurrence
from paddle_ops._ops.recurrence import Options

# Where each of ONNX's gates lies in torch's order.
_GATE_ORDERS = {"GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2], "RNN": [0]}


def has_node_for(options: Options, resets: Tensor | None, batch_sizes: Tensor | None) -> bool:
    return resets is None and batch_sizes is None and not options.has_weight_hr and not options.is_dynamic_gru


def run_layers(
    input: Tensor, states: list[Tensor], parameters: list[Tensor], lengths: Tensor | None, options: Options
) -> list[Tensor]:
    """As `recurrence.run_layers`, with a node for each layer."""
    x, finals = input.transpose(0, 1) if options.batch_first else input, []
    one_layer, each = options._replace(layers=1, batch_first=False), len(parameters) // options.layers
    for layer in range(options.layers):
        if layer > 0 and options.dropout > 0:
            x = torch.nn.functional.dropout(x, options.dropout)
        own = [state[layer * options.directions : (layer + 1) * options.directions] for state in states]
        x, *results = _run_layer(x, own, parameters[layer * each : (layer + 1) * each], lengths, one_layer)
        finals.append(results)
    output = x.transpose(0, 1) if options.batch_first else x
    return [output.contiguous(), *(torch.cat(own) for own in zip(*finals, strict=True))]


def _attributes(options: Options, hidden: int) -> dict[str, Any]:
    gate, candidate = options.gate_activation, options.activation
    names = {"GRU": [gate, candidate], "LSTM": [gate, candidate, candidate], "RNN": [candidate]}[options.cell]
    activations = ["Affine" if name == "identity" else name.title() for name in names] * options.directions
    direction = "bidirectional" if options.directions == 2 else "reverse" if options.reverse else "forward"
    attributes: dict[str, Any] = {"hidden_size": hidden, "direction": direction, "activations": activations}
    if options.cell == "GRU":
        attributes["linear_before_reset"] = int(options.reset_after)
    if identities := activations.count("Affine"):
        attributes |= {"activation_alpha": [1.0] * identities, "activation_beta": [0.0] * identities}
    return attributes


def _run_layer(
    input: Tensor, states: list[Tensor], parameters: list[Tensor], lengths: Tensor | None, options: Options
) -> list[Tensor]:
    cell, directions, hidden = options.cell, options.directions, int(parameters[1].shape[1])
    each, state_count = len(parameters) // directions, 2 if cell == "LSTM" else 1
    weight_ih, weight_hh, *biases = (_in_onnx_order(cell, parameters[i::each], hidden) for i in range(each))
    if len(biases) == 1:
        # The zeros come from the other bias, since the TorchScript exporter would put new ones on the CPU.
        biases.insert(int(options.has_bias_ih), biases[0] - biases[0])
    inputs = [input, weight_ih, weight_hh, torch.cat(biases, 1) if biases else None]
    inputs += [None if lengths is None else lengths.int()]
    inputs += [state.type_as(input) for state in states] if states else [None]
    attributes = _attributes(options, hidden)

    def in_onnx_layout() -> list[Tensor]:
        output, *finals = recurrence.run_layers(
            input, states, parameters, lengths, None, None, None, options, False
        )
        return [
            output.unflatten(2, (directions, -1)).transpose(1, 2),
            *(each.type_as(output) for each in finals),
        ]

    if torch.jit.is_tracing():
        output, *finals = _TracedNode.apply(in_onnx_layout, (cell, 1 + state_count, attributes), *inputs)
    else:
        steps, batch = input.shape[:2]
        shapes = [(steps, directions, batch, hidden)] + [(directions, batch, hidden)] * state_count
        on_cpu = torch.onnx.ops.symbolic_multi_out(
            cell, inputs, attributes, dtypes=[input.dtype] * len(shapes), shapes=shapes
        )
        output, *finals = (result.to(input.device) for result in on_cpu)
    if options.wide_states:
        finals = [final.float() for final in finals]
    if lengths is not None and states:  # ONNX Runtime gives an empty sequence zeros
        finals = [torch.where(lengths[:, None] > 0, *pair) for pair in zip(finals, states, strict=True)]
    return [output.transpose(1, 2).flatten(2), *finals]


def _in_onnx_order(cell: str, of_directions: list[Tensor], hidden: int) -> Tensor:
    gates = [
        [each[gate * hidden : (gate + 1) * hidden] for gate in _GATE_ORDERS[cell]] for each in of_directions
    ]
    return torch.stack([torch.cat(own) for own in gates])


class _TracedNode(torch.autograd.Function):
    """The TorchScript exporter runs `forward` for its values, and writes what `symbolic` makes."""

    @staticmethod
    def forward(_: Any, compute: Callable[[], list[Tensor]], *__: Any) -> tuple[Tensor, ...]:
        with unobserved():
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
