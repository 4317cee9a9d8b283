"""Turns a model's modules into ours by changing their classes, so that all they hold stays in place."""

import inspect
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from paddle_ops import _foreign, nn
from paddle_ops._torch_internals import children_of, flatten_weights, let_dynamo_trace
from paddle_ops.nn._rnn_layers import Layers
from paddle_ops.nn._sequential import ACTIVATIONS, Sequential, reason_not_to_fuse
from paddle_ops.nn._subclasses import (
    change_class,
    class_of,
    converted_subclass,
    has_hidden_forward,
    original_of,
)

_Model = TypeVar("_Model", bound=Module)

_OURS: dict[type[Module], type] = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__}
_STOCK = {ours: stock for stock, ours in _OURS.items()} | {Sequential: torch.nn.Sequential}
# Attributes that our classes read. A module that uses one of these names for something else keeps its class.
_OPTIONS: dict[type[Module], list[str]] = {
    nn.Linear: ["activation"],
    nn.GRU: ["activation", "gate_activation", "reset_after"],
}
# Modules that a user might expect to gain, and why they do not.
_OUT_OF_REACH: dict[type | tuple[type, ...], str] = {
    (torch.nn.Softmax2d, torch.nn.Softmin): "has no kernel",
    (torch.jit.ScriptModule,): "is already compiled to TorchScript",
}
# Other libraries' versions of the same layers, which only their names give away.
_NAME_ENDINGS = ("Linear", "Conv1D", "LayerNorm", "RMSNorm", "GRU", "LSTM")
# Tells the modules that `convert` changed from those that a user built from our classes.
_MARK = "_converted_by_paddle_ops"


class Change(NamedTuple):
    """What `convert` did with one module."""

    name: str  # as in `named_modules`
    action: str  # "converted", "fused" or "skipped"
    detail: str

    def __str__(self) -> str:
        return f"{self.action} {self.name or 'the model'}: {self.detail}"


def convert(
    model: _Model,
    *,
    fuse: bool = True,
    report: Callable[[Change], object] | None = None,
    skip: Callable[[str, Module], object] | None = None,
) -> _Model:
    """Makes each module that `paddle_ops.nn` has a class for run our kernels, in place.

    So do other libraries' norms, `Conv1D` and MLP blocks, if their `forward` computes what a kernel does.
    Modules and parameters stay the same objects, with their hooks and `state_dict` keys. Returns `model`.

    Args:
        fuse: let an `nn.Sequential` or an MLP block run a Linear with its activation or gate, in each call
            in which none of them is hooked, wrapped or replaced.
        report: called with a `Change` for each module that was changed or skipped; `print` will do.
        skip: called with each module's name and the module. True leaves that one alone, but not its children.
    """
    _check_model("convert", model)
    every_name = model.named_modules(remove_duplicate=False)
    skipped = {id(module) for name, module in every_name if skip and skip(name, module)}
    changes = [change for name, module in model.named_modules() if (change := _swap(name, module, skipped))]
    if fuse:
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Sequential) and id(module) not in skipped:
                changes += _fuse(f"{name}." if name else "", module, skipped)
            elif id(module) not in skipped and (detail := _foreign.fuse(module, skipped)):
                changes.append(Change(name, "fused", detail))
    if report:
        for change in changes:
            report(change)
    return model


def revert(model: _Model) -> _Model:
    """Undoes `convert`, in place, for tools that match torch's exact classes. Returns `model`.

    Modules that were built from `paddle_ops.nn` stay. So does one that was since given an option of ours,
    or whose `forward` was since wrapped in a closure.
    """
    _check_model("revert", model)
    for module in model.modules():
        _foreign.revert(module)
        kind = class_of(module)
        was_converted = _MARK in vars(module) or kind is Sequential
        original = original_of(kind) or (_STOCK.get(kind) if was_converted else None)
        if original is None or _has_options_of_ours(module) or has_hidden_forward(module):
            continue
        change_class(module, original)
        for name in (_MARK, "_fused_linears"):
            vars(module).pop(name, None)
        if isinstance(module, torch.nn.RNNBase):
            vars(module).pop("__overloads__", None)  # names our methods, if the module was scripted
            flatten_weights(module)
    return model


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, but is a {type(model).__name__}")


def _has_options_of_ours(module: Module) -> bool:
    return any(
        getattr(module, option) != getattr(ours, option)
        for ours, options in _OPTIONS.items()
        if isinstance(module, ours)
        for option in options
    )


def _adopt(module: Module, stock: type, ours: type) -> None:
    kind: type = class_of(module)
    change_class(module, ours if kind is stock else converted_subclass(kind, ours))
    vars(module)[_MARK] = True


def _swap(name: str, module: Module, skipped: set[int]) -> Change | None:
    label = type(module).__name__
    stock = next((stock for stock in _OURS if isinstance(module, stock)), None)
    if _foreign.is_adopted(module) or (stock and isinstance(module, _OURS[stock])):
        return None
    is_foreign = stock is None or not _reaches_forward(module, stock)
    if is_foreign and id(module) not in skipped and _foreign.adopt(module):
        return Change(name, "converted", label)
    if stock is None:
        reason = _reason_out_of_reach(module)
        reason = "was named by skip" if reason and id(module) in skipped else reason
        return Change(name, "skipped", f"{label} {reason}") if reason else None
    if reason := "was named by skip" if id(module) in skipped else _reason_to_keep(module, stock):
        return Change(name, "skipped", f"{label} {reason}")
    if issubclass(stock, torch.nn.RNNBase):
        let_dynamo_trace(Layers)
    _adopt(module, stock, _OURS[stock])
    return Change(name, "converted", label)


def _reason_out_of_reach(module: Module) -> str | None:
    reason = next((reason for kinds, reason in _OUT_OF_REACH.items() if isinstance(module, kinds)), None)
    if reason is None and type(module).__name__.endswith(_NAME_ENDINGS) and not children_of(module):
        return "does not compute what one of our kernels does"
    return reason


def _reaches_forward(module: Module, stock: type[Module]) -> bool:
    """Whether calls end in `stock.forward` by a way that a change of class diverts."""
    if has_hidden_forward(module):
        return False
    kinds = itertools.takewhile(lambda kind: kind is not stock, type(module).__mro__)
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in kinds if "forward" in vars(kind))
    return all(inspect.isfunction(forward) and "super" in forward.__code__.co_names for forward in forwards)


def _reason_to_keep(module: Module, stock: type[Module]) -> str | None:
    if not _reaches_forward(module, stock):
        return "has its own forward"
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return "is never called: its parent reads its weights"
    if isinstance(module, LazyModuleMixin):  # torch changes its class later
        return "is lazy: run the model once first"
    taken = [option for option in _OPTIONS.get(_OURS[stock], []) if hasattr(module, option)]
    return f"already has an attribute {taken[0]!r}" if taken else None


def _fuse(prefix: str, sequence: torch.nn.Sequential, skipped: set[int]) -> list[Change]:
    is_ours = isinstance(sequence, Sequential)
    has_own_loop = type(sequence).__iter__ is not torch.nn.Sequential.__iter__
    if has_own_loop or not (is_ours or _reaches_forward(sequence, torch.nn.Sequential)):
        return []
    changes, fused = [], list(vars(sequence).get("_fused_linears", ()))
    for (name, linear), (next_name, activation) in itertools.pairwise(children_of(sequence).items()):
        is_pair = isinstance(linear, nn.Linear) and not linear.activation and type(activation) in ACTIVATIONS
        if not is_pair or name in fused:
            continue
        assert isinstance(linear, nn.Linear) and activation is not None
        label, is_skipped = type(activation).__name__, id(linear) in skipped or id(activation) in skipped
        if (
            reason := "one of them was named by skip"
            if is_skipped
            else reason_not_to_fuse(linear, activation)
        ):
            changes.append(Change(prefix + next_name, "skipped", f"{label} is not fused, because {reason}"))
        else:
            fused.append(name)
            changes.append(Change(prefix + next_name, "fused", f"{label} into {prefix}{name}"))
    if fused:
        if not is_ours:
            _adopt(sequence, torch.nn.Sequential, Sequential)
        vars(sequence)["_fused_linears"] = fused
    return changes
