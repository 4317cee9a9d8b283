"""The class that `convert` gives a Sequential in which it fuses. Pickles name it, so it must not move."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from paddle_ops._interop.internals import has_global_hooks, is_bare, registered, weight_and_bias
from paddle_ops._interop.patched import watch
from paddle_ops._interop.routing import route_to_kernels
from paddle_ops.nn._base import ORIGINALS, Ours
from paddle_ops.nn._linear import Linear, is_plain_linear
from paddle_ops.nn._norms import GroupNorm, is_plain_group_norm, normalize_groups

# Each activation module, with the test of whether its code has been replaced.
ACTIVATION_MODULES: dict[type[Module], Callable[[], bool]] = {
    torch.nn.ReLU: watch("nn.ReLU.forward", "nn.functional.relu", "relu", "relu_"),
    torch.nn.GELU: watch("nn.GELU.forward", "nn.functional.gelu"),
    torch.nn.SiLU: watch("nn.SiLU.forward", "nn.functional.silu"),
    torch.nn.Sigmoid: watch("nn.Sigmoid.forward", "sigmoid"),
    torch.nn.Tanh: watch("nn.Tanh.forward", "tanh"),
}
_is_patched = watch("nn.Sequential.forward", "nn.Sequential.__iter__")

# The attribute that names the layers which `convert` found before an activation. A slice has none.
FUSED_LINEARS = "_fused_linears"


class Sequential(Ours, torch.nn.Sequential):
    """Runs a Linear or a GroupNorm, and the activation after it, as one op, whenever nobody could tell.

    Both stay what they were, so each call looks again: either may have been hooked, wrapped or replaced.
    """

    def forward(self, input: Any) -> Any:
        if _is_patched():
            return super().forward(input)
        children, fused = registered(self, "modules"), self.__dict__.get(FUSED_LINEARS, ())
        names, modules, index = list(children), list(children.values()), 0
        while index < len(modules):
            module = modules[index]
            name = (
                names[index] in fused
                and index + 1 < len(modules)
                and fusable_activation(module, modules[index + 1])
            )
            operands = (input, *weight_and_bias(module, Linear)) if name and not has_global_hooks() else ()
            if not name or not operands or (operators := route_to_kernels(*operands)) is None:
                input, index = module(input), index + 1
            elif isinstance(module, GroupNorm):
                input, index = normalize_groups(module, input, name), index + 2
            else:
                input, index = operators.linear(*operands, name), index + 2
        return input


ORIGINALS[Sequential] = torch.nn.Sequential


def fusable_activation(first: Module | None, second: Any) -> str | None:
    """The activation's name, if it and the layer before it can be fused, and neither is hooked or wrapped."""
    is_patched = ACTIVATION_MODULES.get(type(second))
    if (
        first is None
        or is_patched is None
        or is_patched()
        or not is_bare(second)
        or not (is_plain_linear(first) or is_plain_group_norm(first))
    ):
        return None
    if type(second) is torch.nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(second.approximate)
    return type(second).__name__.lower()
