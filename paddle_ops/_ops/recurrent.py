"""The public recurrent functions. recurrence.py has their formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paddle_ops._interop import onnx
from paddle_ops._interop.routing import formula_of, formulas, route
from paddle_ops._interop.tracers import hide_from_fake_kernel
from paddle_ops._ops import recurrence

Lengths = Tensor | Sequence[int]

hide_from_fake_kernel(torch.ops.paddle_ops._recurrence_forward.default, "batch_sizes")
hide_from_fake_kernel(torch.ops.paddle_ops._recurrence_backward.default, "batch_sizes")


def as_lengths(lengths: Lengths | None) -> Tensor | None:
    if isinstance(lengths, (list, tuple)):
        return torch.tensor(lengths, dtype=None if lengths else torch.int64, device="cpu")
    return lengths  # type: ignore[return-value]


def as_states(op: str, hx: object) -> Sequence[Any]:
    """An LSTM's two states, or two Nones."""
    if hx is None:
        return None, None
    if not isinstance(hx, (tuple, list, Tensor)) or len(hx) != 2:
        raise TypeError(f"{op}: hx must be a pair (h, c) or None")
    return hx[0], hx[1]


def gru(
    input: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
    reverse: bool = False,
    batch_first: bool = False,
    reset_after: bool = True,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
) -> tuple[Tensor, Tensor]:
    """One layer and one direction of `torch.nn.GRU`. Returns the output `[T, B, H]` and `h_n` `[B, H]`.

    Args:
        input: `[T, B, I]`. With `batch_first`, it, the output and `resets` start with `[B, T]`.
        hx: `[B, H]`, or None for zeros. Under bfloat16 autocast it and `h_n` are kept in float32.
        weight_ih, weight_hh, bias_ih, bias_hh: `[3H, I]`, `[3H, H]`, `[3H]` and `[3H]`, as in torch.
        lengths: `[B]`, on either device, in any order. Past a length the output is zero, and `h_n` is the
            last valid state. Lengths on the CPU are checked; on the GPU they are clamped to `[0, T]`.
        resets: bool `[T, B]`. Where true, the state is zeroed before that step.
        reverse: run each sequence from its last valid step.
        reset_after: False applies the reset gate before the recurrent product, as Paddle's `gru` does.
        activation, gate_activation: "tanh", "sigmoid", "relu" or "identity".
    """
    parameters = (weight_ih, weight_hh, bias_ih, bias_hh)
    options = (reverse, batch_first, reset_after, activation, gate_activation)
    return route(input, hx, *parameters).gru(input, hx, *parameters, as_lengths(lengths), resets, *options)


def lstm(
    input: Tensor,
    hx: tuple[Tensor, Tensor] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    weight_hr: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """One layer and one direction of `torch.nn.LSTM`. Returns the output `[T, B, P]` and `(h_n, c_n)`.

    Args:
        input, lengths, resets, reverse, batch_first: as in `gru`. A reset zeroes both states.
        hx: `h` `[B, P]` and `c` `[B, H]`, or None for zeros. Under bfloat16 autocast both are float32.
        weight_ih, weight_hh, bias_ih, bias_hh: `[4H, I]`, `[4H, P]`, `[4H]` and `[4H]`, as in torch.
        weight_hr: `[P, H]`, which projects each step's `h`. Without it, P is H.
    """
    tensors = (input, *as_states("lstm", hx), weight_ih, weight_hh, bias_ih, bias_hh, weight_hr)
    output, h_n, c_n = route(*tensors).lstm(*tensors, as_lengths(lengths), resets, reverse, batch_first)
    return output, (h_n, c_n)


def dynamic_gru(
    input: Tensor,
    lengths: Lengths,
    weight: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    is_reverse: bool = False,
    origin_mode: bool = False,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
) -> Tensor:
    """Paddle's `gru` operator, which applies the reset gate before the recurrent product. Returns `[T, D]`.

    Args:
        input: `[T, 3D]`, already projected, in the order update, reset, candidate. It holds B sequences
            laid end to end.
        lengths: `[B]`, adding up to T. Lengths on the CPU are checked; on the GPU they are clamped.
        weight: `[D, 3D]`, holding a row-major `[D, 2D]` matrix for the gates and then a `[D, D]` one.
        bias: `[1, 3D]` or `[3D]`.
        h0: `[B, D]`, or None for zeros.
        origin_mode: the update gate weighs the old state instead of the candidate.
    """
    return route(input, weight, bias, h0).dynamic_gru(
        input, as_lengths(lengths), weight, bias, h0, is_reverse, origin_mode, activation, gate_activation
    )


@formula_of("recurrence")
def _recurrence(
    input: Tensor,
    hx: Tensor | None,
    cx: Tensor | None,
    parameters: list[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    batch_sizes: Tensor | None,
    dropout_mask: Tensor | None,
    option_values: tuple[Any, ...],
    may_use_torchs_layer: bool,
) -> list[Tensor]:
    """Takes a checked call of any recurrent operator. Returns the output and the final states."""
    options, states = recurrence.Options(*option_values), [state for state in (hx, cx) if state is not None]
    arguments = (input, states, parameters, lengths, resets, batch_sizes, dropout_mask)
    if torch.onnx.is_in_onnx_export():
        if onnx.has_node_for(options, resets, batch_sizes):
            return onnx.run_layers(input, states, parameters, lengths, options)
    elif torch.jit.is_tracing():
        return formulas.traced_recurrence(*arguments, option_values, may_use_torchs_layer)
    return recurrence.run_layers(*arguments, options, may_use_torchs_layer)
