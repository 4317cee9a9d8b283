"""Turns a model's modules into ours by changing their classes, so that all they hold stays in place."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils.parametrize import is_parametrized

from paddle_ops import nn
from paddle_ops.nn._dynamo import let_dynamo_trace
from paddle_ops.nn._subclasses import converted_subclass

_Model = TypeVar("_Model", bound=Module)

_OURS: dict[type[Module], type] = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__}
# Attributes that our classes read. A module that uses one of these names for something else keeps its class.
_OPTIONS: dict[type[Module], list[str]] = {
    nn.Linear: ["activation"],
    nn.GRU: ["activation", "gate_activation", "reset_after"],
}
_ACTIVATIONS: dict[type[Module], str] = {
    torch.nn.ReLU: "relu",
    torch.nn.GELU: "gelu",
    torch.nn.SiLU: "silu",
    torch.nn.Sigmoid: "sigmoid",
    torch.nn.Tanh: "tanh",
}


class Change(NamedTuple):
    """What `convert` did with one module."""

    name: str  # as in `named_modules`
    action: str  # "converted", "fused" or "skipped"
    detail: str

    def __str__(self) -> str:
        return f"{self.action} {self.name or 'the model'}: {self.detail}"


def convert(model: _Model, *, fuse: bool = True, report: Callable[[Change], object] | None = None) -> _Model:
    """Makes every Linear, LayerNorm, Softmax, LogSoftmax, GRU and GRUCell run our kernels, in place.

    Modules and parameters stay the same objects, with their hooks and `state_dict` keys. Returns `model`.

    Args:
        fuse: in an `nn.Sequential`, fold an activation into the Linear before it, and leave an `nn.Identity`
            in its place. Pass False if anything calls that Linear alone, or will hook its output.
        report: called with a `Change` for each module that was changed or skipped; `print` will do.
    """
    if not isinstance(model, Module):
        raise TypeError(f"convert: model must be a torch.nn.Module, but is a {type(model).__name__}")
    changes = [change for name, module in model.named_modules() if (change := _swap(name, module))]
    if fuse:
        uses = Counter(child for parent in model.modules() for child in parent._modules.values())
        for name, module in list(model.named_modules()):
            if isinstance(module, torch.nn.Sequential) and _keeps_forward(module, torch.nn.Sequential):
                changes += _fuse(f"{name}." if name else "", module, uses)
    if report:
        for change in changes:
            report(change)
    return model


def _keeps_forward(module: Module, base: type[Module]) -> bool:
    return type(module).forward is base.forward and "forward" not in vars(module)


def _swap(name: str, module: Module) -> Change | None:
    stock = next((stock for stock in _OURS if isinstance(module, stock)), None)
    if stock is None or isinstance(module, _OURS[stock]):
        return None
    original: type = type(module)
    if reason := _reason_to_keep(module, stock):
        return Change(name, "skipped", f"{original.__name__} {reason}")
    if stock is torch.nn.GRU:
        let_dynamo_trace(nn.GRU)
    module.__class__ = _OURS[stock] if original is stock else converted_subclass(original, _OURS[stock])
    return Change(name, "converted", original.__name__)


def _reason_to_keep(module: Module, stock: type[Module]) -> str | None:
    if not _keeps_forward(module, stock):
        return "has its own forward"
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return "is never called: its parent reads its weights"
    # torch changes the class of these two later, and expects to find its own.
    if isinstance(module, LazyModuleMixin):
        return "is lazy: run the model once first"
    if is_parametrized(module):
        return "is parametrized"
    taken = [option for option in _OPTIONS.get(_OURS[stock], []) if hasattr(module, option)]
    return f"already has an attribute {taken[0]!r}" if taken else None


def _fuse(prefix: str, sequence: torch.nn.Sequential, uses: Counter[Module | None]) -> list[Change]:
    changes, slots = [], list(sequence._modules.items())
    for (name, linear), (next_name, activation) in itertools.pairwise(slots):
        if not isinstance(linear, nn.Linear) or linear.activation or type(activation) not in _ACTIVATIONS:
            continue
        assert activation is not None
        label = type(activation).__name__
        if reason := _reason_not_to_fuse(linear, activation, uses):
            changes.append(Change(prefix + next_name, "skipped", f"{label} is not fused, because {reason}"))
            continue
        approximate = getattr(activation, "approximate", "none") == "tanh"
        linear.activation = "gelu_tanh" if approximate else _ACTIVATIONS[type(activation)]
        sequence._modules[next_name] = torch.nn.Identity().train(activation.training)
        changes.append(Change(prefix + next_name, "fused", f"{label} into {prefix}{name}"))
    return changes


def _reason_not_to_fuse(linear: nn.Linear, activation: Module, uses: Counter[Module | None]) -> str | None:
    def hooks_output(module: Module) -> bool:
        return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)

    if uses[linear] > 1:
        return "the Linear is used elsewhere too"
    if hooks_output(linear) or hooks_output(activation) or activation._forward_pre_hooks:
        return "a hook watches what passes between them"
    if not (_keeps_forward(linear, nn.Linear) and _keeps_forward(activation, type(activation))):
        return "one of them has its own forward"
    return None
