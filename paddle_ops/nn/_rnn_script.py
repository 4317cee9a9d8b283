"""The part of a recurrent module that TorchScript can compile too.

There `operators` is None, and a call runs torch's operator where that can take it, or else the reference.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paddle_ops import _reference_rnn
from paddle_ops._torch_internals import RNNWithWeightList

_FORWARDS = ["_scripted_padded", "_scripted_packed"]


class ScriptableLayers(RNNWithWeightList):
    """TorchScript needs a `forward` for each type of input, and compiles only those that are exported."""

    def __prepare_scriptable__(self) -> "ScriptableLayers":
        # A subclass's own `forward` is compiled as it stands.
        if type(self).forward.__module__.startswith("paddle_ops."):
            self._refresh_weight_list()
            self.__overloads__ = {"forward": _FORWARDS}
        return self

    def __dir__(self) -> list[str]:
        """Hides the exported methods until they are needed, since torch.jit.trace would compile them too."""
        hidden = [] if "__overloads__" in vars(self) else _FORWARDS
        return [name for name in super().__dir__() if name not in hidden]

    def _cell(self) -> str:
        return self.mode.split("_")[0]

    def _cell_options(self) -> tuple[bool, str, str]:
        """`reset_after`, `activation` and `gate_activation`."""
        return True, "relu" if self.mode == "RNN_RELU" else "tanh", "sigmoid"

    def _has_torchs_cell(self) -> bool:
        reset_after, activation, gate_activation = self._cell_options()
        return self.mode != "GRU" or (reset_after and activation == "tanh" and gate_activation == "sigmoid")

    def _run_padded(
        self,
        operators: Any,
        parameters: list[Tensor],
        input: Tensor,
        states: list[Tensor],
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[Tensor, list[Tensor]]:
        if input.dim() != 2:
            return self._run_layers(
                operators, parameters, input, states, lengths, resets, None, 0, self.batch_first
            )
        states = [_as_batch_of_one(state) for state in states]
        resets = None if resets is None else _as_batch_of_one(resets)
        output, finals = self._run_layers(
            operators, parameters, input.unsqueeze(1), states, lengths, resets, None, 0, False
        )
        return output.squeeze(1), [final.squeeze(1) for final in finals]

    def _run_packed(
        self, operators: Any, parameters: list[Tensor], input: PackedSequence, states: list[Tensor]
    ) -> tuple[PackedSequence, list[Tensor]]:
        data, batch_sizes, sorted_indices, unsorted_indices = input
        # A compiler knows the count of sequences from a shape, but must wait for a value.
        if sorted_indices is not None:
            batch = sorted_indices.shape[0]
            for state in states:
                self.check_hidden_size(state, (state.shape[0], batch, state.shape[-1]))
            states = [state.index_select(1, sorted_indices) for state in states]
        else:
            batch = states[0].shape[-2] if len(states) > 0 else int(batch_sizes[0])
        output, finals = self._run_layers(
            operators, parameters, data, states, None, None, batch_sizes, batch, False
        )
        if unsorted_indices is not None:
            finals = [final.index_select(1, unsorted_indices) for final in finals]
        return PackedSequence(output, batch_sizes, sorted_indices, unsorted_indices), finals

    def _run_layers(
        self,
        operators: Any,
        parameters: list[Tensor],
        input: Tensor,
        states: list[Tensor],
        lengths: Tensor | None,
        resets: Tensor | None,
        batch_sizes: Tensor | None,
        packed_batch: int,
        batch_first: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        if not torch.jit.is_scripting():
            return self._run_operator(
                operators, parameters, input, states, lengths, resets, batch_sizes, packed_batch, batch_first
            )

        batch = input.shape[0 if batch_first else 1] if batch_sizes is None else int(batch_sizes[0])
        states = self._checked_states(input, states, batch, batch_sizes)
        if lengths is None and resets is None and self._has_torchs_cell():
            return self._run_torchs_operator(parameters, input, states, batch_sizes, batch_first)
        return self._run_reference(parameters, input, states, lengths, resets, batch_sizes, batch_first)

    def _run_operator(
        self,
        operators: Any,
        parameters: list[Tensor],
        input: Tensor,
        states: list[Tensor],
        lengths: Tensor | None,
        resets: Tensor | None,
        batch_sizes: Tensor | None,
        packed_batch: int,
        batch_first: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        reset_after, activation, gate_activation = self._cell_options()
        finals = operators._rnn_layers(
            self.mode,
            input,
            states[0] if states else None,
            states[1] if len(states) > 1 else None,
            parameters,
            lengths,
            resets,
            batch_sizes,
            packed_batch,
            self.bias,
            self.num_layers,
            self.dropout if self.training else 0.0,
            self.bidirectional,
            batch_first,
            reset_after,
            activation,
            gate_activation,
        )
        return finals[0], finals[1:]

    def _checked_states(
        self, input: Tensor, states: list[Tensor], batch: int, batch_sizes: Tensor | None
    ) -> list[Tensor]:
        self.check_input(input, batch_sizes)
        recurrences = self.num_layers * (2 if self.bidirectional else 1)
        sizes = [self.proj_size if self.proj_size > 0 else self.hidden_size]
        if self.mode == "LSTM":
            sizes.append(self.hidden_size)
        if len(states) == 0:
            return [input.new_zeros(recurrences, batch, size) for size in sizes]
        for index, size in enumerate(sizes):
            self.check_hidden_size(states[index], (recurrences, batch, size))
        return states

    def _run_torchs_operator(
        self,
        parameters: list[Tensor],
        input: Tensor,
        states: list[Tensor],
        batch_sizes: Tensor | None,
        batch_first: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        options = (parameters, self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        if self.mode == "LSTM":
            output, h_n, c_n = (
                torch.lstm(input, states, *options, batch_first)
                if batch_sizes is None
                else torch.lstm(input, batch_sizes, states, *options)
            )
            return output.contiguous(), [h_n, c_n]
        if batch_sizes is not None:
            if self.mode == "GRU":
                output, h_n = torch.gru(input, batch_sizes, states[0], *options)
            elif self.mode == "RNN_TANH":
                output, h_n = torch.rnn_tanh(input, batch_sizes, states[0], *options)
            else:
                output, h_n = torch.rnn_relu(input, batch_sizes, states[0], *options)
        elif self.mode == "GRU":
            output, h_n = torch.gru(input, states[0], *options, batch_first)
        elif self.mode == "RNN_TANH":
            output, h_n = torch.rnn_tanh(input, states[0], *options, batch_first)
        else:
            output, h_n = torch.rnn_relu(input, states[0], *options, batch_first)
        return output.contiguous(), [h_n]

    def _run_reference(
        self,
        parameters: list[Tensor],
        input: Tensor,
        states: list[Tensor],
        lengths: Tensor | None,
        resets: Tensor | None,
        batch_sizes: Tensor | None,
        batch_first: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        directions, each = 2 if self.bidirectional else 1, 4 if self.bias else 2
        stride = each + 1 if self.proj_size > 0 else each
        options = (
            self.bias,
            self.bias,
            lengths,
            resets,
            batch_sizes,
            False,
            batch_first,
            *self._cell_options(),
        )
        finals: list[Tensor] = []
        for layer, state in enumerate(torch.cat(states, 2).split(directions)):
            if layer > 0:
                input = torch.nn.functional.dropout(input, self.dropout, self.training)
            own: list[Tensor] = []
            projections: list[Tensor] = []
            for first in range(layer * directions * stride, (layer + 1) * directions * stride, stride):
                own += parameters[first : first + each]
                projections += parameters[first + each : first + stride]
            input, final = _reference_rnn.rnn_layer(
                self._cell(), input, state, own, projections, *options, False
            )
            finals.append(final)
        sizes = [state.shape[2] for state in states]
        return input, [final.contiguous() for final in torch.cat(finals).split(sizes, 2)]


class OneStateForwards(ScriptableLayers):
    @torch.jit.export
    def _scripted_padded(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        output, finals = self._run_padded(None, self._weight_list(), input, listed(hx), lengths, resets)
        return output, finals[0]

    @torch.jit.export
    def _scripted_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        output, finals = self._run_packed(None, self._weight_list(), input, listed(hx))
        return output, finals[0]


class TwoStateForwards(ScriptableLayers):
    @torch.jit.export
    def _scripted_padded(
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        states = listed(None) if hx is None else [hx[0], hx[1]]
        output, finals = self._run_padded(None, self._weight_list(), input, states, lengths, resets)
        return output, (finals[0], finals[1])

    @torch.jit.export
    def _scripted_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        states = listed(None) if hx is None else [hx[0], hx[1]]
        output, finals = self._run_packed(None, self._weight_list(), input, states)
        return output, (finals[0], finals[1])


def listed(state: Tensor | None) -> list[Tensor]:
    return [] if state is None else [state]


def _as_batch_of_one(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(min(tensor.dim(), 1))
