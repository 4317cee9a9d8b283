"""The layers of a GRU, one after another. Written so that TorchScript can compile it too."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paddle_ops import _reference
from paddle_ops._torch_internals import GRUWithWeightList


class Layers(GRUWithWeightList):
    """`operators` is the namespace of our operators, or None in TorchScript, which runs the reference."""

    __constants__ = [*torch.nn.GRU.__constants__, "reset_after", "activation", "gate_activation"]  # noqa: RUF012
    reset_after = True
    activation = "tanh"
    gate_activation = "sigmoid"

    def _has_torchs_cell(self) -> bool:
        return self.reset_after and self.activation == "tanh" and self.gate_activation == "sigmoid"

    def _run_padded(
        self,
        operators: Any,
        parameters: list[Tensor],
        input: Tensor,
        hx: Tensor | None,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        if input.dim() != 2:
            return self._run_layers(operators, parameters, input, hx, lengths, resets, self.batch_first)
        hx, resets = as_batch_of_one(hx), as_batch_of_one(resets)
        output, h_n = self._run_layers(operators, parameters, input.unsqueeze(1), hx, lengths, resets, False)
        return output.squeeze(1), h_n.squeeze(1)

    def _run_packed(
        self, operators: Any, parameters: list[Tensor], input: PackedSequence, hx: Tensor | None
    ) -> tuple[PackedSequence, Tensor]:
        data, batch_sizes, sorted_indices, unsorted_indices = input
        steps, batch = batch_sizes.shape[0], int(batch_sizes[0])
        if hx is not None:
            self.check_hidden_size(hx, self.get_expected_hidden_size(data, batch_sizes))
            hx = self.permute_hidden(hx, sorted_indices)
        live = torch.arange(batch, device="cpu") < batch_sizes[:, None]
        rows = live.flatten().nonzero().flatten().to(data.device, non_blocking=True)
        padded = data.new_zeros(steps * batch, data.shape[-1]).index_copy_(0, rows, data)
        output, h_n = self._run_layers(
            operators, parameters, padded.unflatten(0, (steps, batch)), hx, live.sum(0), None, False
        )
        packed = PackedSequence(
            output.flatten(0, 1).index_select(0, rows), batch_sizes, sorted_indices, unsorted_indices
        )
        return packed, self.permute_hidden(h_n, unsorted_indices)

    def _run_layers(
        self,
        operators: Any,
        parameters: list[Tensor],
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
        states: list[Tensor] = [] if hx is None else [hx] if layers == 1 else list(hx.split(directions))
        each = len(parameters) // layers
        options = (batch_first, self.reset_after, self.activation, self.gate_activation)

        final_states: list[Tensor] = []
        for layer in range(layers):
            if layer > 0 and self.training and self.dropout > 0:
                input = torch.nn.functional.dropout(input, self.dropout)
            own = parameters[layer * each : (layer + 1) * each]
            state = None if hx is None else states[layer]
            if torch.jit.is_scripting():
                input, h_n = _reference.gru_layer(
                    input, state, own, self.bias, self.bias, lengths, resets, False, *options, False
                )
            else:
                input, h_n = operators._gru_layer(input, state, own, self.bias, lengths, resets, *options)
            final_states.append(h_n)
        return input, final_states[0] if layers == 1 else torch.cat(final_states)


def as_batch_of_one(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.unsqueeze(min(tensor.dim(), 1))
