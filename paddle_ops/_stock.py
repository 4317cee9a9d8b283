"""Our functions in terms of their torch namesakes: for `__torch_function__`, and for TorchScript."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

_Function = TypeVar("_Function", bound=Callable[..., object])


def scripted_as(stand_in: Callable[..., object]) -> Callable[[_Function], _Function]:
    """TorchScript compiles `stand_in` wherever it meets the decorated function."""

    def decorate(function: _Function) -> _Function:
        function.__prepare_scriptable__ = lambda: stand_in  # type: ignore[attr-defined]
        return function

    return decorate


def activate(input: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return torch.relu(input)
    if activation == "sigmoid":
        return torch.sigmoid(input)
    if activation == "tanh":
        return torch.tanh(input)
    if activation == "gelu":
        return functional.gelu(input)
    if activation == "gelu_tanh":
        return functional.gelu(input, approximate="tanh")
    if activation == "silu":
        return functional.silu(input)
    if activation != "identity":
        raise ValueError(f"unknown activation '{activation}'")
    return input


def cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.to(dtype)


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return torch.softmax(input, dim) if dtype is None else torch.softmax(input, dim, dtype=dtype)


def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return torch.log_softmax(input, dim) if dtype is None else torch.log_softmax(input, dim, dtype=dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    return functional.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )


def layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    dim: int | None = None,
) -> Tensor:
    x = _move_last(input, dim, len(normalized_shape))
    if _needs_widening(input, bias if weight is None else weight):
        y = functional.layer_norm(x.float(), normalized_shape, weight, bias, eps).to(input.dtype)
    else:
        y = functional.layer_norm(x, normalized_shape, weight, bias, eps)
    return _move_back(y, input, dim, len(normalized_shape))


def rms_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    dim: int | None = None,
) -> Tensor:
    y = functional.rms_norm(_move_last(input, dim, len(normalized_shape)), normalized_shape, weight, eps)
    return _move_back(y, input, dim, len(normalized_shape))


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    total = input + residual
    return layer_norm(total, normalized_shape, weight, bias, eps), total


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    total = input + residual
    return rms_norm(total, normalized_shape, weight, eps), total


def _move_last(input: Tensor, dim: int | None, count: int) -> Tensor:
    if dim is None:
        return input
    return input.movedim(list(range(dim, dim + count)), list(range(-count, 0)))


def _move_back(output: Tensor, input: Tensor, dim: int | None, count: int) -> Tensor:
    if dim is None:
        return output
    output = output.movedim(list(range(-count, 0)), list(range(dim, dim + count)))
    return output.contiguous() if isinstance(input, Tensor) and input.is_contiguous() else output


def _needs_widening(input: Tensor, parameter: Tensor | None) -> bool:
    """On a GPU, torch takes float32 parameters beside 16 bits only under autocast."""
    if not isinstance(input, Tensor) or not isinstance(
        parameter, Tensor
    ):  # either may be a proxy of torch.fx
        return False
    is_mixed = parameter.dtype == torch.float32 and input.dtype in [torch.float16, torch.bfloat16]
    return is_mixed and input.is_cuda and not torch.is_autocast_enabled()


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    sums = functional.linear(input, weight, bias)
    return sums if activation is None else activate(sums, activation)


def gated_linear(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str | None = "silu",
) -> Tensor:
    return linear(input, gate_weight, gate_bias, activation) * linear(input, up_weight, up_bias)
