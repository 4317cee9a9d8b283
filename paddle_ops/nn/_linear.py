from typing import Any

import torch
from torch import Tensor

from paddle_ops._fc import linear
from paddle_ops._torch_internals import weight_and_bias
from paddle_ops.nn._activation import LINEAR_ACTIVATIONS, check_activation


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with any activation of `paddle_ops.linear` fused in."""

    __constants__ = [*torch.nn.Linear.__constants__, "activation"]  # noqa: RUF012  (for TorchScript)
    activation: str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        activation: str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        if activation is not None:
            self.activation = check_activation("activation", activation, LINEAR_ACTIVATIONS)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            weight, bias = weight_and_bias(self, Linear)
            return linear(input, weight, bias, self.activation)
        return linear(input, self.weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" if self.activation else "")
