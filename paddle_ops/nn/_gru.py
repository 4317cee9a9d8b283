from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paddle_ops._extension import operators
from paddle_ops._gru import Lengths, as_lengths
from paddle_ops.nn._activation import check_activation
from paddle_ops.nn._dynamo import let_dynamo_trace

_ACTIVATIONS = ("identity", "relu", "sigmoid", "tanh")


class GRUCell(torch.nn.GRUCell):
    """`torch.nn.GRUCell`. As there, TF32 follows the matmul flag."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if input.dim() == 1:
            state = None if hx is None else hx.unsqueeze(0)
            return GRUCell.forward(self, input.unsqueeze(0), state).squeeze(0)
        arguments = (input, hx, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return operators(*arguments)._gru_cell(*arguments)


class GRU(torch.nn.GRU):
    """`torch.nn.GRU`, with the cell options, `lengths` and `resets` of `paddle_ops.gru`."""

    reset_after = True
    activation = "tanh"
    gate_activation = "sigmoid"

    def __new__(cls, *args: Any, **kwargs: Any) -> "GRU":
        let_dynamo_trace(GRU)  # here, because unpickling skips __init__
        return super().__new__(cls)

    def __init__(
        self,
        *args: Any,
        reset_after: bool = True,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.reset_after = reset_after
        self.activation = check_activation("activation", activation, _ACTIVATIONS)
        self.gate_activation = check_activation("gate_activation", gate_activation, _ACTIVATIONS)

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read the parameters wherever they are."""

    def extra_repr(self) -> str:
        names = ("reset_after", "activation", "gate_activation")
        changed = (name for name in names if getattr(self, name) != getattr(GRU, name))
        return super().extra_repr() + "".join(f", {name}={getattr(self, name)!r}" for name in changed)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Returns `(output, h_n)` as torch does. `lengths` and `resets` apply to every layer."""
        if isinstance(input, PackedSequence):
            if lengths is not None or resets is not None:
                raise ValueError("GRU: lengths and resets need a padded input, but input is a PackedSequence")
            return self._run_packed(input, hx)
        if input.dim() != 2:
            return self._run_layers(input, hx, as_lengths(lengths), resets, self.batch_first)

        hx, resets = (
            None if tensor is None else tensor.unsqueeze(-1 if tensor.dim() < 2 else 1)
            for tensor in (hx, resets)
        )
        output, h_n = self._run_layers(input.unsqueeze(1), hx, as_lengths(lengths), resets, False)
        return output.squeeze(1), h_n.squeeze(1)

    def _run_packed(self, input: PackedSequence, hx: Tensor | None) -> tuple[PackedSequence, Tensor]:
        data, batch_sizes, sorted_indices, unsorted_indices = input
        steps, batch = len(batch_sizes), int(batch_sizes[0])
        if hx is not None:
            self.check_hidden_size(hx, self.get_expected_hidden_size(data, batch_sizes))
            hx = self.permute_hidden(hx, sorted_indices)
        live = torch.arange(batch, device="cpu") < batch_sizes[:, None]
        rows = live.flatten().nonzero().flatten().to(data.device, non_blocking=True)
        padded = data.new_zeros(steps * batch, data.shape[-1]).index_copy_(0, rows, data)
        output, h_n = self._run_layers(padded.unflatten(0, (steps, batch)), hx, live.sum(0), None, False)
        packed = PackedSequence(
            output.flatten(0, 1).index_select(0, rows), batch_sizes, sorted_indices, unsorted_indices
        )
        return packed, self.permute_hidden(h_n, unsorted_indices)

    def _run_layers(
        self,
        input: Tensor,
        hx: Tensor | None,
        lengths: Tensor | None,
        resets: Tensor | None,
        batch_first: bool,
    ) -> tuple[Tensor, Tensor]:
        layers, directions = self.num_layers, 2 if self.bidirectional else 1
        if hx is not None and (hx.dim() != 3 or hx.shape[0] != layers * directions):
            expected = f"[{layers * directions}, batch, {self.hidden_size}]"
            raise RuntimeError(f"GRU: hx must have shape {expected}, but has {list(hx.shape)}")
        states = [hx] * layers if hx is None or layers == 1 else hx.split(directions)
        parameters = [getattr(self, name) for name in self._flat_weights_names]
        each = len(parameters) // layers
        run_layer = operators(input, hx, *parameters)._gru_layer
        options = (batch_first, self.reset_after, self.activation, self.gate_activation)

        final_states = []
        for layer in range(layers):
            if layer > 0 and self.training and self.dropout > 0:
                input = torch.nn.functional.dropout(input, self.dropout)
            own = parameters[layer * each : (layer + 1) * each]
            input, state = run_layer(input, states[layer], own, self.bias, lengths, resets, *options)
            final_states.append(state)
        return input, final_states[0] if layers == 1 else torch.cat(final_states)
