"""The activations of linear and of the recurrent cells."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from paddle_ops._loading import extension

# The private operators take an activation's index in this list. A GRU has those up to tanh.
ACTIVATIONS: list[str] = extension.activations
GRU_ACTIVATIONS = ACTIVATIONS[: ACTIVATIONS.index("tanh") + 1]


def check_activation(argument: str, name: str, allowed: Collection[str]) -> str:
    """Lets a constructor refuse what its first call would."""
    if name not in allowed:
        raise ValueError(f"{argument} must be one of [{', '.join(allowed)}], but is {name!r}")
    return name


def activate(input: Tensor, name: str | None) -> Tensor:
    if name is None or name == "identity":
        return input
    if name == "relu":
        return torch.relu(input)
    if name == "sigmoid":
        return torch.sigmoid(input)
    if name == "tanh":
        return torch.tanh(input)
    if name == "gelu":
        return functional.gelu(input)
    if name == "gelu_tanh":
        return functional.gelu(input, approximate="tanh")
    if name == "silu":
        return functional.silu(input)
    raise ValueError(f"unknown activation '{name}'")


def activation_gradient(grad: Tensor, name: str, input: Tensor, output: Tensor) -> Tensor:
    """The input's gradient. Each activation reads only one of the two, and the kernels save only that."""
    aten = torch.ops.aten  # Inductor's patterns know these operators
    if name == "identity":
        return grad
    if name == "relu":
        return aten.threshold_backward(grad, output, 0)
    if name == "sigmoid":
        return aten.sigmoid_backward(grad, output)
    if name == "tanh":
        return aten.tanh_backward(grad, output)
    if name == "silu":  # torch's operator for it has no derivative
        gate = input.sigmoid()
        return grad * gate * (1 + input * (1 - gate))
    return aten.gelu_backward(grad, input, approximate="tanh" if name == "gelu_tanh" else "none")
