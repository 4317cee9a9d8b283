from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paddle_ops._rnn import Lengths, as_states
from paddle_ops._torch_internals import parameters_of
from paddle_ops.nn._activation import GRU_ACTIVATIONS, check_activation
from paddle_ops.nn._rnn_layers import Layers
from paddle_ops.nn._rnn_script import OneStateForwards, TwoStateForwards, listed


class GRU(Layers, OneStateForwards, torch.nn.GRU):
    """`torch.nn.GRU`, with the cell options, `lengths` and `resets` of `paddle_ops.gru`."""

    __constants__ = [*torch.nn.GRU.__constants__, "reset_after", "activation", "gate_activation"]  # noqa: RUF012
    reset_after = True
    activation = "tanh"
    gate_activation = "sigmoid"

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
        self.activation = check_activation("activation", activation, GRU_ACTIVATIONS)
        self.gate_activation = check_activation("gate_activation", gate_activation, GRU_ACTIVATIONS)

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
        output, finals = self._run(
            parameters_of(self, GRU), input, [] if hx is None else [hx], lengths, resets
        )
        return output, finals[0]

    def _cell_options(self) -> tuple[bool, str, str]:
        return self.reset_after, self.activation, self.gate_activation


class RNN(Layers, OneStateForwards, torch.nn.RNN):
    """`torch.nn.RNN`, with the `lengths` and `resets` of `paddle_ops.gru`."""

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Returns `(output, h_n)` as torch does. `lengths` and `resets` apply to every layer."""
        output, finals = self._run(parameters_of(self, RNN), input, listed(hx), lengths, resets)
        return output, finals[0]


# With projections the kernels multiply by a larger weight, which each call must form first. On an H100,
# in wall time with backward, we were 1.4x cuDNN at 8 steps and at 1,024 units, but 0.85x at 2,048 units,
# and 1.1x at twice these products a step.
_FEWEST_PROJECTED_STEPS, _MOST_PROJECTED_UNITS, _MOST_PROJECTED_PRODUCTS = 8, 1024, 1 << 26


class LSTM(Layers, TwoStateForwards, torch.nn.LSTM):
    """`torch.nn.LSTM`, with the `lengths` and `resets` of `paddle_ops.lstm`."""

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """Returns `(output, (h_n, c_n))` as torch does. `lengths` and `resets` apply to every layer."""
        states = [] if hx is None else list(as_states("LSTM", hx))
        output, (h_n, c_n) = self._run(parameters_of(self, LSTM), input, states, lengths, resets)
        return output, (h_n, c_n)

    def _is_faster_in_torch(self, input: Any, states: list[Tensor]) -> bool:
        # cuDNN cannot be compiled, and has no backward pass in eval().
        if torch.compiler.is_compiling() or (torch.is_grad_enabled() and not self.training):
            return False
        if isinstance(input, PackedSequence):
            steps, rows = len(input.batch_sizes), len(input.data)
        else:
            steps, rows = input.shape[-2 if self.batch_first else 0], input.shape[:-1].numel()
        units = self.hidden_size + (self.proj_size if states else 0)
        return (
            steps < _FEWEST_PROJECTED_STEPS
            or units > _MOST_PROJECTED_UNITS
            or rows * units**2 > steps * _MOST_PROJECTED_PRODUCTS
        )
