import torch
from torch import Tensor

from paddle_ops._routing import kernels, own_operators
from paddle_ops._torch_internals import parameters_of
from paddle_ops.nn._calls import try_torch

_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class GRUCell(torch.nn.GRUCell):
    """`torch.nn.GRUCell`. As there, TF32 follows the matmul flag."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():
            return _run(self, input, hx)
        if input.dim() != 1:
            return self._step_in_torch(input, hx)
        return self._step_in_torch(input.unsqueeze(0), None if hx is None else hx.unsqueeze(0)).squeeze(0)

    def _step_in_torch(self, input: Tensor, hx: Tensor | None) -> Tensor:
        """For TorchScript, which cannot call a base class."""
        state = input.new_zeros(input.shape[0], self.hidden_size) if hx is None else hx
        return torch.gru_cell(input, state, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)


def _run(cell: GRUCell, input: Tensor, hx: Tensor | None) -> Tensor:
    parameters = parameters_of(cell, GRUCell, _PARAMETERS)
    ours = kernels(input, hx, *parameters)
    if ours is None:
        if (state := try_torch(super(GRUCell, cell).forward, input, hx)) is not None:
            return state
        ours = own_operators(input, hx, *parameters)
    if input.dim() != 1:
        return ours._gru_cell(input, hx, *parameters)
    return ours._gru_cell(input.unsqueeze(0), None if hx is None else hx.unsqueeze(0), *parameters).squeeze(0)
