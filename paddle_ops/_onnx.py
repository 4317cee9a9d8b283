"""A GRU layer as one node of ONNX, for both of torch's exporters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paddle_ops import _reference
from paddle_ops._torch_internals import untraced

_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu", "identity": "Affine"}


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
    """As `_reference.gru_layer`."""

    def reference(batch_first: bool) -> tuple[Tensor, Tensor]:
        options = (reverse, batch_first, reset_after, activation, gate_activation, wide_states)
        return _reference.gru_layer(
            input, hx, parameters, has_bias_ih, has_bias_hh, lengths, resets, *options
        )

    if resets is not None:  # ONNX has none, so the steps are unrolled
        return reference(batch_first)

    each = 2 + has_bias_ih + has_bias_hh
    directions, hidden = len(parameters) // each, int(parameters[1].shape[1])
    weight_ih, weight_hh, *biases = (_in_onnx_order(parameters[i::each], hidden) for i in range(each))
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
        None if hx is None else hx.type_as(input),
    ]
    activations = [_ACTIVATIONS[gate_activation], _ACTIVATIONS[activation]] * directions
    attributes: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": "bidirectional" if directions == 2 else "reverse" if reverse else "forward",
        "linear_before_reset": int(reset_after),
        "activations": activations,
    }
    if identities := activations.count("Affine"):
        attributes |= {"activation_alpha": [1.0] * identities, "activation_beta": [0.0] * identities}

    if torch.jit.is_tracing():
        output, h_n = _TracedNode.apply(lambda: reference(False), attributes, *inputs)
    else:
        steps, batch = input.shape[:2]
        shapes = [(steps, directions, batch, hidden), (directions, batch, hidden)]
        on_cpu = torch.onnx.ops.symbolic_multi_out(
            "GRU", inputs, attributes, dtypes=[input.dtype] * 2, shapes=shapes
        )
        output, h_n = (result.to(input.device) for result in on_cpu)
    h_n = h_n.float() if wide_states else h_n
    if lengths is not None and hx is not None:  # ONNX Runtime gives an empty sequence zeros
        h_n = torch.where(lengths[:, None] > 0, h_n, hx)
    return output.permute((2, 0, 1, 3) if batch_first else (0, 2, 1, 3)).flatten(2).contiguous(), h_n


def _in_onnx_order(of_directions: list[Tensor], hidden: int) -> Tensor:
    """The update gate comes before the reset gate there."""
    gates = [[each[hidden : 2 * hidden], each[:hidden], each[2 * hidden :]] for each in of_directions]
    return torch.stack([torch.cat(three) for three in gates])


class _TracedNode(torch.autograd.Function):
    """The TorchScript exporter runs `forward` for its values, and writes what `symbolic` makes."""

    @staticmethod
    def forward(_: Any, compute: Callable[[], tuple[Tensor, Tensor]], *__: Any) -> tuple[Tensor, Tensor]:
        with untraced():
            output, h_n = compute()
            output = output.unflatten(2, (len(h_n), -1)).transpose(1, 2)
        return output.clone(), h_n.type_as(output).clone()

    @staticmethod
    def symbolic(graph: Any, _: object, attributes: dict[str, Any], *inputs: Any) -> Any:
        def absent() -> Any:
            value = graph.op("prim::Constant")
            value.setType(torch.OptionalType.ofTensor())
            return value

        def typed(name: str, value: Any) -> str:
            kind = type(value[0] if isinstance(value, list) else value)
            return f"{name}_{kind.__name__[0]}"  # i, f or s

        operands = [absent() if input is None else input for input in inputs]
        return graph.op("GRU", *operands, outputs=2, **{typed(*item): item[1] for item in attributes.items()})
