"""The modules of one step. TorchScript cannot call a base class, so each spells out torch's `forward`."""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._rnn import as_states
from paddle_ops._routing import kernels, own_operators
from paddle_ops._torch_internals import parameters_of
from paddle_ops.nn._calls import try_torch

_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class GRUCell(torch.nn.GRUCell):
    """`torch.nn.GRUCell`. As there, TF32 follows the matmul flag."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():
            return _run(self, GRUCell, "GRU", input, hx, (hx, None))
        parameters = (self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return _batched_like(
            input, torch.gru_cell(_batched(input), _state(input, hx, self.hidden_size), *parameters)
        )


class RNNCell(torch.nn.RNNCell):
    """`torch.nn.RNNCell`. As there, TF32 follows the matmul flag."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():
            return _run(self, RNNCell, "RNN_" + self.nonlinearity.upper(), input, hx, (hx, None))
        states = (_batched(input), _state(input, hx, self.hidden_size))
        parameters = (self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        if self.nonlinearity == "relu":
            return _batched_like(input, torch.rnn_relu_cell(*states, *parameters))
        return _batched_like(input, torch.rnn_tanh_cell(*states, *parameters))


class LSTMCell(torch.nn.LSTMCell):
    """`torch.nn.LSTMCell`. As there, TF32 follows the matmul flag."""

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting():
            return _run(self, LSTMCell, "LSTM", input, hx, as_states("LSTMCell", hx))
        h = _state(input, None if hx is None else hx[0], self.hidden_size)
        c = _state(input, None if hx is None else hx[1], self.hidden_size)
        h, c = torch.lstm_cell(
            _batched(input), (h, c), self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        )
        return _batched_like(input, h), _batched_like(input, c)


def _run(cell: Any, kind: Any, mode: str, input: Tensor, hx: object, states: Any) -> Any:
    parameters = parameters_of(cell, kind, _PARAMETERS)
    ours = kernels(input, *states, *parameters)
    if ours is None:
        if (results := try_torch(super(kind, cell).forward, input, hx)) is not None:
            return results
        ours = own_operators(input, *states, *parameters)
    if input.dim() != 1:
        results = ours._rnn_cell(mode, input, *states, *parameters)
    else:
        batched = [None if tensor is None else tensor.unsqueeze(0) for tensor in (input, *states)]
        results = [state.squeeze(0) for state in ours._rnn_cell(mode, *batched, *parameters)]
    return tuple(results) if len(results) > 1 else results[0]


def _batched(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0) if tensor.dim() == 1 else tensor


def _batched_like(input: Tensor, state: Tensor) -> Tensor:
    return state.squeeze(0) if input.dim() == 1 else state


def _state(input: Tensor, given: Tensor | None, size: int) -> Tensor:
    return input.new_zeros(_batched(input).shape[0], size) if given is None else _batched(given)
