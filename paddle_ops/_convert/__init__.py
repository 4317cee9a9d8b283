"""Turns a model's modules into ours by changing their classes, so that all they hold stays in place.

None of the user's code runs here. This file walks the model and reports. Other libraries' modules are read
by reader.py, and recognised by norms.py, blocks.py and losses.py.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from paddle_ops import nn
from paddle_ops._convert import classes, foreign, heads, losses
from paddle_ops._convert.foreign import SKIPPED, Outcome
from paddle_ops._convert.source import static_attribute
from paddle_ops._convert.type_tests import tested_modules
from paddle_ops._interop.internals import flatten_weights, is_bare, registered
from paddle_ops.nn._base import CONVERTED, Ours, change_class, class_of, has_hidden_forward, original_of
from paddle_ops.nn._linear import activation_of
from paddle_ops.nn._sequential import ACTIVATION_MODULES, FUSED_LINEARS, Sequential, fusable_activation

_Model = TypeVar("_Model", bound=Module)

_OURS: dict[type[Module], type[Ours]] = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__}
# torch's recurrent layers call these methods, and ours do not.
_RECURRENT_METHODS = ["check_input", "check_forward_args", "check_hidden_size", "permute_hidden"]
_RECURRENT_METHODS += ["get_expected_hidden_size", "get_expected_cell_size"]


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
    logits: bool = True,
) -> _Model:
    """Makes each module that `paddle_ops.nn` has a class for run our kernels, in place.

    So do other libraries' norms, `Conv1D` and MLP blocks, if their `forward` reads as what a kernel does.
    Modules and parameters stay the same objects, with their hooks and `state_dict` keys. Returns `model`.

    Args:
        fuse: let an `nn.Sequential` or an MLP block run a Linear with its activation or gate, in each call
            in which none of them is hooked, wrapped or replaced.
        report: called with a `Change` for each module that was changed or skipped; `print` will do.
        skip: called with each module's name and the module. True leaves that one alone, but not its children.
        logits: False makes a language model of transformers train on `linear_cross_entropy`. Given labels in
            training mode, it then returns its loss and no logits.
    """
    _check_model("convert", model)
    for option, function in {"report": report, "skip": skip}.items():
        if function and not callable(function):
            raise TypeError(f"convert: {option} must be a function, but is a {type(function).__name__}")
    every_name = list(_walk(model))
    first_names: dict[int, tuple[str, Module]] = {}
    for name, module in every_name:
        first_names.setdefault(id(module), (name, module))
    named = first_names.values()
    # Why a module must keep its class, by its `id`.
    tested = tested_modules([module for _, module in named])
    kept = {key: f"has its exact class tested by {owner}" for key, owner in tested.items()}
    kept |= {id(module): SKIPPED for name, module in every_name if skip and skip(name, module)}
    language_models = [] if logits else [each for each in named if heads.has_linear_head(each[1])]
    if not logits and not language_models:
        raise ValueError(
            "convert: logits=False needs a language model of transformers, whose forward takes labels and "
            f"calls a plain Linear for its head, but this {type(model).__name__} holds none"
        )

    changes = [Change(name, *found) for name, module in named if (found := _convert_layer(module, kept))]
    for name, module in named if fuse else ():
        if issubclass(type(module), torch.nn.Sequential):
            changes += _fuse_sequential(f"{name}." if name else "", module, kept)
        elif found := _fuse_block(module, kept):
            changes.append(Change(name, *found))
    changes += [Change(name, *found) for name, each in language_models if (found := _fuse_head(each, kept))]
    foreign.convert_siblings([module for _, module in named if id(module) not in kept])
    if report:
        for change in changes:
            report(change)
    return model


def revert(model: _Model) -> _Model:
    """Undoes `convert`, in place, for tools that match torch's exact classes. Returns `model`.

    Modules built from `paddle_ops.nn` stay. So does one whose `forward` has since been wrapped in a closure.
    """
    _check_model("revert", model)
    for _, module in _walk(model):
        losses.revert(module)
        original = original_of(module)
        # The first release moved a fused activation into its Linear, which pickles still hold.
        is_activated = issubclass(type(module), nn.Linear) and activation_of(module)
        if original is None or is_activated or has_hidden_forward(module):
            continue
        change_class(module, original)
        for name in (CONVERTED, FUSED_LINEARS):
            vars(module).pop(name, None)
        if isinstance(module, torch.nn.RNNBase):
            flatten_weights(module)
    return model


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, but is a {type(model).__name__}")


def _walk(module: Module, name: str = "", ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Module]]:
    """Each module under each of its names. `named_modules` could be the user's own."""
    yield name, module
    children = (
        () if issubclass(type(module), torch.jit.ScriptModule) else registered(module, "modules").items()
    )
    for own, child in children:
        if child is not None and id(child) not in (path := (*ancestors, id(module))):
            yield from _walk(child, f"{name}.{own}" if name else own, path)


def _adopt(module: Module, stock: type, ours: Any) -> None:
    kind = class_of(module)
    ours._meet_torchs_tools()
    change_class(module, ours if kind is stock else classes.with_our_base(kind, ours))
    vars(module)[CONVERTED] = True


def _convert_layer(module: Module, kept: dict[int, str]) -> Outcome | None:
    kind, label = class_of(module), type(module).__name__
    if issubclass(kind, Ours):
        return None
    stock = next((stock for stock in _OURS if issubclass(kind, stock)), None)
    if stock is None or not _reaches_forward(module, stock):
        return foreign.convert_layer(module, kept.get(id(module)), stock)
    if reason := kept.get(id(module)) or _reason_to_keep(module, stock):
        return "skipped", f"{label} {reason}"
    _adopt(module, stock, _OURS[stock])
    return "converted", label


def _own_classes(module: Module, stock: type) -> list[type]:
    return list(itertools.takewhile(lambda kind: kind is not stock, type(module).__mro__))


def _reaches_forward(module: Module, stock: type[Module]) -> bool:
    """Whether calls end in `stock.forward` by a way that a change of class diverts."""
    forwards = (
        inspect.unwrap(vars(kind)["forward"])
        for kind in _own_classes(module, stock)
        if "forward" in vars(kind)
    )
    return not has_hidden_forward(module) and all(
        inspect.isfunction(forward) and "super" in forward.__code__.co_names for forward in forwards
    )


def _reason_to_keep(module: Module, stock: type[Module]) -> str | None:
    kind = type(module)
    if issubclass(kind, NonDynamicallyQuantizableLinear):
        return "is never called: its parent reads its weights"
    if issubclass(kind, LazyModuleMixin):  # torch changes its class later
        return "is lazy: run the model once first"
    if classes.has_class_hook(kind):
        return foreign.CLASS_HOOK
    if issubclass(kind, torch.nn.RNNBase):
        owners = [module, *_own_classes(module, stock)]
        replaced = (name for name in _RECURRENT_METHODS if any(name in vars(each) for each in owners))
        return next((f"has its own {name}" for name in replaced), None)
    return None


def _fuse_block(module: Module, kept: dict[int, str]) -> Outcome | None:
    if losses.has_language_loss(module) and kept.get(id(module)) != SKIPPED:
        losses.fuse(module)
        return "fused", "the cast of the logits into the loss"
    return foreign.fuse_block(module, kept)


def _fuse_head(model: Module, kept: dict[int, str]) -> Outcome | None:
    if issubclass(type(model), Ours):
        return None
    # transformers takes the class of every model and hooks its subclasses, for its name and its config.
    is_skipped = kept.get(id(model)) == SKIPPED
    if reason := SKIPPED if is_skipped else foreign.obstacle(model, trusted=("transformers.modeling_utils",)):
        return "skipped", f"{type(model).__name__} keeps its logits, because it {reason}"
    change_class(model, classes.without_logits(class_of(model)))
    return "fused", f"{heads.head_name(model)} into the loss, so training returns no logits"


def _fuse_sequential(prefix: str, sequence: Module, kept: dict[int, str]) -> list[Change]:
    kind = type(sequence)
    is_ours = issubclass(kind, Sequential)
    has_own_loop = static_attribute(kind, "__iter__") is not torch.nn.Sequential.__iter__
    if has_own_loop or not (is_ours or _reaches_forward(sequence, torch.nn.Sequential)):
        return []
    own_reason = kept.get(id(sequence)) or (foreign.CLASS_HOOK if classes.has_class_hook(kind) else None)
    changes, fused = [], list(vars(sequence).get(FUSED_LINEARS, ()))
    for (name, layer), (next_name, activation) in itertools.pairwise(registered(sequence, "modules").items()):
        is_pair = (
            issubclass(type(layer), (nn.Linear, nn.GroupNorm)) and type(activation) in ACTIVATION_MODULES
        )
        if not is_pair or activation_of(layer) or name in fused:
            continue
        if own_reason:
            reason = f"its Sequential {own_reason}"
        elif kept.get(id(activation)) == SKIPPED:
            reason = f"it {SKIPPED}"
        elif fusable_activation(layer, activation):
            fused.append(name)
            changes.append(
                Change(prefix + next_name, "fused", f"{type(activation).__name__} into {prefix}{name}")
            )
            continue
        else:
            is_hooked = not (is_bare(layer) and is_bare(activation))
            reason = "one of them is hooked or wrapped" if is_hooked else "one of them has its own forward"
        changes.append(
            Change(
                prefix + next_name, "skipped", f"{type(activation).__name__} is not fused, because {reason}"
            )
        )
    if fused:
        if not is_ours:
            _adopt(sequence, torch.nn.Sequential, Sequential)
        vars(sequence)[FUSED_LINEARS] = fused
    return changes
