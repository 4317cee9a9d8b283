"""The modules of one step. As in torch's, TF32 follows the matmul flag."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paddle_ops._interop.internals import has_patched_recurrent_functions, parameters_of
from paddle_ops._interop.patched import watch
from paddle_ops._interop.routing import route
from paddle_ops._ops.recurrent import as_states
from paddle_ops.nn._base import Ours
from paddle_ops.nn._layers import is_for_torchs_module

_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_is_patched: Callable[[], bool] = watch("nn.GRUCell.forward", "nn.LSTMCell.forward", "nn.RNNCell.forward")


class GRUCell(Ours, torch.nn.GRUCell):
    """`torch.nn.GRUCell` on our kernels."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return _run(self, GRUCell, "GRU", input, hx, (hx, None))


class RNNCell(Ours, torch.nn.RNNCell):
    """`torch.nn.RNNCell` on our kernels."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return _run(self, RNNCell, "RNN_" + self.nonlinearity.upper(), input, hx, (hx, None))


class LSTMCell(Ours, torch.nn.LSTMCell):
    """`torch.nn.LSTMCell` on our kernels."""

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        return _run(self, LSTMCell, "LSTM", input, hx, as_states("LSTMCell", hx))


def _run(cell: Any, kind: Any, mode: str, input: Tensor, hx: object, states: Any) -> Any:
    tensors = (input, *states, *parameters_of(cell, kind, _PARAMETERS))
    operators = route(*tensors)
    if _is_patched() or has_patched_recurrent_functions() or is_for_torchs_module(cell, operators, tensors):
        return super(kind, cell).forward(input, hx)
    rank = input.dim()
    if rank == 2 and (hx is None or states[0].dim() == 2):
        results = operators._rnn_cell(mode, *tensors)
    elif rank == 1 and (hx is None or states[0].dim() == 1):
        batched = [None if tensor is None else tensor.unsqueeze(0) for tensor in tensors[:3]]
        results = [state.squeeze(0) for state in operators._rnn_cell(mode, *batched, *tensors[3:])]
    else:
        return super(kind, cell).forward(input, hx)  # which raises torch's error
    return tuple(results) if len(results) > 1 else results[0]
