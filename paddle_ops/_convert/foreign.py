"""Decides which of other libraries' modules to take, and says why the others are left.

A module is read here for a made-up input, only to choose its class and to report. What it runs is decided at
each call, by a reading of that call.
"""

import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from paddle_ops._convert import classes
from paddle_ops._convert.blocks import Block
from paddle_ops._convert.program import MISS, Unreadable
from paddle_ops._convert.reader import Reader
from paddle_ops._convert.source import nested_code
from paddle_ops._convert.type_tests import static_attribute
from paddle_ops._interop.internals import registered, unobserved
from paddle_ops.nn._base import ORIGINALS, Ours, change_class, class_of, has_hidden_forward

CLASS_HOOK = "has a metaclass or an __init_subclass__, which a subclass of ours would run"
# Modules that a user might expect to gain, and why they do not.
_OUT_OF_REACH: dict[type, str] = {
    torch.nn.Softmax2d: "has no kernel",
    torch.nn.Softmin: "has no kernel",
    torch.jit.ScriptModule: "is already compiled to TorchScript",
}
_LAYER_WORDS = ("Norm", "Conv1D", "Linear")
_CELL_WORDS = ("Cell", "GRU", "LSTM", "RNN")
_ACTIVATION_WORDS = ("act", "relu", "gelu", "silu", "swish", "tanh", "sigmoid", "nonlin")
# Where the width lies in the inputs that are tried: last in sequences, second in images.
_LAYOUTS = ((3, -1), (4, 1), (4, -1), (3, 1), (2, -1), (5, 1), (5, -1))


class _Verdict(NamedTuple):
    is_taken: bool
    detail: str  # what it is, or why it is left
    children: tuple[str, ...] = ()  # those that are fused


_verdicts: dict[type, list[Callable[..., Any]]] = {}


def _judge(module: Module, args: tuple[Any, ...]) -> _Verdict:
    """Reads a class once for each state of its modules, as the guards tell those apart."""
    known = _verdicts.setdefault(type(module), [])
    for program in known:
        if (verdict := program(module, args, {})) is not MISS:
            return verdict
    reader = Reader()
    try:
        recipe = classes.recognise(reader, reader.read(module, args, {}))
        verdict = _describe(module, recipe) if isinstance(recipe, Block) else _Verdict(True, str(recipe))
    except Unreadable as error:
        verdict = _Verdict(False, str(error))
    known.append(reader.compile([], reader.constant(verdict)))
    return verdict


def _describe(module: Module, block: Block) -> _Verdict:
    names = {id(child): name for name, child in registered(module, "modules").items()}
    details, children = [], []
    for activation, parts in block.descriptions:
        own = [names.get(id(part.example), "a Linear") for part in parts]
        is_gate = block.is_gate(parts)
        details.append(f"{' and '.join([own[1] if len(own) > 1 + is_gate else activation, *own[-1:] * is_gate])} into {own[0]}")
        children += own
    return _Verdict(True, ", ".join(details), tuple(children))


def _inputs(module: Module, width: int) -> Iterator[tuple[Tensor, ...]]:
    forward = inspect.unwrap(static_attribute(type(module), "forward"))
    count = max(1, forward.__code__.co_argcount - 1 - len(forward.__defaults__ or ()))
    for rank, axis in _LAYOUTS:
        shape = [2] * rank
        shape[axis] = width
        yield (torch.empty(shape, dtype=torch.float32, device="meta"),) * count


def _first_verdict(module: Module, width: int) -> _Verdict:
    """The first that takes the module, or else the reason for the usual input."""
    verdicts = []
    with unobserved():
        for args in _inputs(module, width):
            verdicts.append(_judge(module, args))
            if verdicts[-1].is_taken:
                return verdicts[-1]
    return verdicts[0]


def _is_foreign(module: Module) -> bool:
    forward = static_attribute(type(module), "forward")
    is_torchs = class_of(module).__module__.startswith("torch.")
    return type(forward) is FunctionType and type(inspect.unwrap(forward)) is FunctionType and not is_torchs and not issubclass(type(module), Ours)


def _obstacle(module: Module) -> str | None:
    if has_hidden_forward(module):
        return "has its own forward"
    return CLASS_HOOK if classes.has_class_hook(type(module)) else None


def _adopt(module: Module) -> None:
    Ours._meet_torchs_tools()
    change_class(module, classes.with_reader(class_of(module)))


def _names_in_code(module: Module) -> set[str]:
    forward = inspect.unwrap(static_attribute(type(module), "forward"))
    return {name for code in nested_code(forward.__code__) for name in code.co_names}


def convert_layer(module: Module, reason_to_keep: str | None, is_stocks_subclass: bool) -> tuple[str, str] | None:
    """Takes a norm or a `Conv1D`. Returns the action and detail for the report, if the module belongs there."""
    kind, label = class_of(module), type(module).__name__
    reason = next((reason for other, reason in _OUT_OF_REACH.items() if issubclass(kind, other)), None)
    is_leaf = not any(child is not None for child in registered(module, "modules").values())
    is_expected = is_stocks_subclass or (is_leaf and any(word in label for word in _LAYER_WORDS) and not kind.__module__.startswith("torch."))
    if reason is None and _is_foreign(module):
        parameters = [each for each in registered(module, "parameters").values() if each is not None]
        if is_leaf and (is_expected or parameters or {"mean", "layer_norm", "rms_norm"} & _names_in_code(module)):
            width = next((each.shape[0] if each.dim() == 2 else each.numel() for each in parameters if type(each) in (Tensor, torch.nn.Parameter)), 2)
            verdict = _first_verdict(module, width)
            reason = reason_to_keep or _obstacle(module) if verdict.is_taken else None
            if verdict.is_taken and not reason:
                _adopt(module)
                return "converted", label
            if is_expected and not reason:
                reason = f"is left alone, because {verdict.detail}"
        if reason is None and _is_cell(module):
            reason = "is a hand-written recurrent cell, for which there is no kernel"
    if is_stocks_subclass and (reason is None or reason.startswith("is left")) and (not issubclass(kind, (torch.nn.LayerNorm, torch.nn.RMSNorm)) or reason is None):
        reason = "has its own forward"
    return reason and ("skipped", f"{label} {reason_to_keep or reason}")  # type: ignore[return-value]


def _is_cell(module: Module) -> bool:
    children = [child for child in registered(module, "modules").values() if child is not None]
    has_weights = any(each is not None and each.dim() == 2 for each in registered(module, "parameters").values())
    if not (has_weights or any(issubclass(type(child), torch.nn.Linear) for child in children)):
        return False
    if any(issubclass(type(child), (torch.nn.RNNBase, torch.nn.RNNCellBase)) for child in children):
        return False
    has_gates = {"sigmoid", "tanh"} <= {name.lower() for name in _names_in_code(module)}
    return has_gates or any(word in type(module).__name__ for word in _CELL_WORDS)


def _input_width(child: Any) -> int | None:
    """That of a Linear or a converted `Conv1D`."""
    if issubclass(type(child), torch.nn.Linear):
        return vars(child)["in_features"]
    weight = child and class_of(child) in ORIGINALS and registered(child, "parameters").get("weight")
    return weight.shape[0] if isinstance(weight, Tensor) and weight.dim() == 2 else None


def fuse_block(module: Module, kept: dict[int, str], skipped: str) -> tuple[str, str] | None:
    """Takes an MLP block. Returns the action and detail for the report, if the module looks like one."""
    children = registered(module, "modules")
    widths = [width for child in children.values() if (width := _input_width(child))] if _is_foreign(module) else []
    if not widths:
        return None
    verdict, label = _first_verdict(module, widths[0]), type(module).__name__
    if verdict.is_taken:
        has_skipped_child = any(kept.get(id(children.get(name))) == skipped for name in verdict.children)
        reason = kept.get(id(module)) or _obstacle(module) or (f"has a child that {skipped}" if has_skipped_child else None)
        if reason:
            return "skipped", f"{label} {reason}"
        _adopt(module)
        return "fused", verdict.detail
    names = _names_in_code(module) | {type(child).__name__ for child in children.values()}
    has_activation = any(word in name.lower() for name in names for word in _ACTIVATION_WORDS)
    return ("skipped", f"{label} is not fused, because {verdict.detail}") if has_activation and not _is_cell(module) else None


def convert_siblings(modules: list[Module]) -> None:
    """Gives one class to all modules that had one, since FSDP's policies find a class by its name.

    Those that could not be taken run their own code, until a call of theirs can be read.
    """
    taken = {ORIGINALS[kind] for kind in map(class_of, modules) if kind in ORIGINALS and "forward" in vars(kind) and kind.__module__ == classes.__name__}
    for module in modules:
        if class_of(module) in taken and not has_hidden_forward(module):
            _adopt(module)
