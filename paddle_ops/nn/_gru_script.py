"""A GRU in TorchScript: torch's operator where that has the cell, and otherwise the reference."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paddle_ops.nn._gru_layers import Layers, as_batch_of_one

_FORWARDS = ["_scripted_padded", "_scripted_packed"]


class ScriptableLayers(Layers):
    """TorchScript needs a `forward` for each type of input, and compiles only those that are exported."""

    def _overload_forward(self) -> None:
        self._refresh_weight_list()
        self.__overloads__ = {"forward": _FORWARDS}

    def __dir__(self) -> list[str]:
        """Hides the exported methods until they are needed, since torch.jit.trace would compile them too."""
        hidden = [] if "__overloads__" in vars(self) else _FORWARDS
        return [name for name in super().__dir__() if name not in hidden]

    def _state_for_torch(self, input: Tensor, hx: Tensor | None, batch_sizes: Tensor | None) -> Tensor:
        state = input.new_zeros(self.get_expected_hidden_size(input, batch_sizes)) if hx is None else hx
        self.check_forward_args(input, state, batch_sizes)
        return state

    @torch.jit.export
    def _scripted_padded(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if lengths is not None or resets is not None or not self._has_torchs_cell():
            return self._run_padded(None, self._weight_list(), input, hx, lengths, resets)
        is_batched, batch_axis = input.dim() != 2, 0 if self.batch_first else 1
        if not is_batched:
            input, hx = input.unsqueeze(batch_axis), as_batch_of_one(hx)
        options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        state = self._state_for_torch(input, hx, None)
        output, h_n = torch.gru(input, state, self._weight_list(), *options, self.batch_first)
        return (output.contiguous(), h_n) if is_batched else (output.squeeze(batch_axis), h_n.squeeze(1))

    @torch.jit.export
    def _scripted_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        if not self._has_torchs_cell():
            return self._run_packed(None, self._weight_list(), input, hx)
        data, batch_sizes, sorted_indices, unsorted_indices = input
        options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        state = self.permute_hidden(self._state_for_torch(data, hx, batch_sizes), sorted_indices)
        output, h_n = torch.gru(data, batch_sizes, state, self._weight_list(), *options)
        packed = PackedSequence(output, batch_sizes, sorted_indices, unsorted_indices)
        return packed, self.permute_hidden(h_n, unsorted_indices)
