"""Each op in plain torch, to hold the kernels to."""

import torch
from torch.nn import functional

from paddle_ops import _reference_rnn

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
GRU_DEFAULTS = {"lengths": None, "resets": None, "reverse": False, "batch_first": False, "reset_after": True}
GRU_DEFAULTS |= {"activation": "tanh", "gate_activation": "sigmoid"}


def softmax(x, dim=-1, log=False, widens=False):
    dtype = torch.promote_types(x.dtype, torch.float32) if widens else None
    return (torch.log_softmax if log else torch.softmax)(x, dim, dtype=dtype)


def cross_entropy(x, target, weight=None, **options):
    """In float32, since torch rounds its 16-bit log-probabilities."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return functional.cross_entropy(
        x.to(wide), target, None if weight is None else weight.to(wide), **options
    ).to(x.dtype)


def layer_norm(x, weight=None, bias=None, eps=1e-5, widens=False, centres=True, dim=-1):
    """Spelled out, because torch's own kernel is wrong on some of the inputs that matter."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).movedim(dim, -1)
    variance, mean = torch.var_mean(wide, -1, correction=0, keepdim=True)
    y = (
        (wide - mean) / (variance + eps).sqrt()
        if centres
        else wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()
    )
    y = (y * (1 if weight is None else weight) + (0 if bias is None else bias)).movedim(-1, dim)
    return y if widens else y.to(x.dtype)


def add_norm(x, residual, *parameters, **options):
    total = x + residual
    return layer_norm(total, *parameters, **options), total


def linear(x, weight, bias=None, activation=None, layout="NK"):
    return ACTIVATIONS[activation](functional.linear(x, weight if layout == "NK" else weight.T, bias))


def gated_linear(x, gate_weight, up_weight, gate_bias=None, up_bias=None, activation="silu"):
    return linear(x, gate_weight, gate_bias, activation) * linear(x, up_weight, up_bias)


def gru(*tensors, **options):
    return _reference_rnn.gru(*tensors, **(GRU_DEFAULTS | options))


def lstm(x, hx, *parameters, **options):
    return _reference_rnn.lstm(x, hx, *parameters, **options)


def layers(
    mode, x, states, parameters, lengths=None, resets=None, batch_sizes=None, batch_first=False, scales=()
):
    """One-way layers with biases. `scales` multiply the inputs of all but the first."""
    cell, _, activation = mode.partition("_")
    options = (
        True,
        True,
        lengths,
        resets,
        batch_sizes,
        False,
        batch_first,
        True,
        activation.lower() or "tanh",
    )
    finals = []
    for layer, state in enumerate(torch.cat(states, 2).split(1)):
        x = x * scales[layer - 1] if layer and len(scales) else x
        own = list(parameters[4 * layer : 4 * layer + 4])
        x, final = _reference_rnn.rnn_layer(cell, x, state, own, [], *options, "sigmoid", False)
        finals.append(final)
    return x, *torch.cat(finals).chunk(len(states), 2)
