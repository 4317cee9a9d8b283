"""Where `convert` fuses. Pickles name the class here, so it must not move."""

import torch
from torch import Tensor
from torch.nn import Module

from paddle_ops import _fc
from paddle_ops._routing import kernels
from paddle_ops._torch_internals import children_of, has_global_hooks, has_hooks, is_wrapped, weight_and_bias
from paddle_ops.nn._linear import Linear

ACTIVATIONS: dict[type[Module], str] = {
    torch.nn.ReLU: "relu",
    torch.nn.GELU: "gelu",
    torch.nn.SiLU: "silu",
    torch.nn.Sigmoid: "sigmoid",
    torch.nn.Tanh: "tanh",
}
_FORWARDS = {kind: kind.forward for kind in ACTIVATIONS}
_LINEAR_FORWARD = Linear.forward


class Sequential(torch.nn.Sequential):
    """Runs a Linear and the activation after it as one kernel, whenever nobody could tell.

    Both stay what they were, so each call looks again: either may have been hooked, wrapped or replaced.
    """

    # The names of those that `convert` found before an activation. A slice starts with none.
    _fused_linears: list[str] = []  # noqa: RUF012

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            for module in self:
                input = module(input)
            return input
        else:  # TorchScript compiles only one of the branches
            return _run(self, input)


def _run(sequence: Sequential, input: Tensor) -> Tensor:
    children = children_of(sequence)
    names, modules, index = list(children), list(children.values()), 0
    while index < len(modules):
        module, fused = modules[index], None
        if names[index] in sequence._fused_linears and index + 1 < len(modules):
            fused = _run_fused(module, modules[index + 1], input)
        input, index = (module(input), index + 1) if fused is None else (fused, index + 2)
    return input


def _run_fused(linear: Module | None, activation: Module | None, input: Tensor) -> Tensor | None:
    if not isinstance(linear, Linear) or activation is None or reason_not_to_fuse(linear, activation):
        return None
    if has_global_hooks() or kernels(input) is None:
        return None
    is_approximate = type(activation) is torch.nn.GELU and activation.approximate == "tanh"
    name = "gelu_tanh" if is_approximate else ACTIVATIONS[type(activation)]
    return _fc.linear(input, *weight_and_bias(linear, Linear), name)


def is_plain_linear(module: Module) -> bool:
    """Whether, but for hooks, a call is just `paddle_ops.linear` without an activation."""
    return type(module).forward is _LINEAR_FORWARD and module.activation is None and not is_wrapped(module)


def reason_not_to_fuse(linear: Linear, activation: Module) -> str | None:
    kind = type(activation)
    if kind not in ACTIVATIONS or linear.activation is not None:
        return "they are not a plain Linear and an activation"
    if has_hooks(linear) or has_hooks(activation):
        return "one of them has a hook"
    if not is_plain_linear(linear) or kind.forward is not _FORWARDS[kind] or is_wrapped(activation):
        return "one of them has its own forward"
    return None
