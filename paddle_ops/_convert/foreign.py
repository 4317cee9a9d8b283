"""Decides which of other libraries' modules to take, and says why the others are left.

A module is read here for a made-up input, only to choose its class and to report. What it runs is decided at
each call, by a reading of that call.
"""

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from paddle_ops._convert import classes
from paddle_ops._convert.blocks import Block
from paddle_ops._convert.program import MISS, Unreadable
from paddle_ops._convert.reader import Reader
from paddle_ops._convert.source import names_in, static_attribute
from paddle_ops._interop.internals import registered, unobserved
from paddle_ops.nn._base import ORIGINALS, Ours, change_class, class_of, has_hidden_forward

# An action and its detail, for the report.
Outcome = tuple[str, str]

CLASS_HOOK = "has a metaclass or an __init_subclass__, which a subclass of ours would run"
SKIPPED = "was named by skip"
# Modules that a user might expect to gain, and why they do not.
_OUT_OF_REACH: dict[type, str] = {
    torch.nn.Softmax2d: "has no kernel",
    torch.nn.Softmin: "has no kernel",
    torch.jit.ScriptModule: "is already compiled to TorchScript",
}
# These names decide only what the report mentions, and never what is taken.
_LAYER_NAME = re.compile("Norm|Conv1D")
_TORCHS_NORMS = (torch.nn.LayerNorm, torch.nn.RMSNorm, torch.nn.GroupNorm)
_CELL_NAME = re.compile("(Cell|GRU|LSTM|RNN)$")
_ACTIVATION_NAME = re.compile("(^|_)act|activation|relu|gelu|silu|swish|tanh|sigmoid|nonlin", re.IGNORECASE)
# The rank of each input that is tried, and where its width lies: last in sequences, second in images.
_LAYOUTS = ((3, -1), (4, 1), (4, -1), (3, 1), (2, -1), (5, 1), (5, -1))


class _Verdict(NamedTuple):
    is_taken: bool
    detail: str  # what is fused, or why the module is left
    fused_children: tuple[str, ...] = ()


# A class is read once for each state of its modules that the guards tell apart.
_verdicts: dict[type, list[Callable[..., Any]]] = {}


def _judge(module: Module, args: tuple[Any, ...]) -> _Verdict:
    known = _verdicts.setdefault(type(module), [])
    for program in known:
        if (verdict := program(module, args, {})) is not MISS:
            return verdict
    reader = Reader()
    try:
        recipe = classes.recognise(reader, reader.read(module, args, {}))
        verdict = _describe(module, recipe) if isinstance(recipe, Block) else _Verdict(True, "")
    except Unreadable as error:
        verdict = _Verdict(False, str(error))
    known.append(reader.compile([], reader.constant(verdict)))
    return verdict


def _describe(module: Module, block: Block) -> _Verdict:
    names = {id(child): name for name, child in registered(module, "modules").items()}
    details: list[str] = []
    children: list[str] = []
    for fusion in block.fusions:
        parts = (fusion.projection, fusion.activation_module, fusion.up)
        projection, activation, up = own = [
            names.get(id(each.example), "a Linear") if each else None for each in parts
        ]
        details.append(f"{activation or fusion.activation}{f' and {up}' if up else ''} into {projection}")
        children += filter(None, own)
    return _Verdict(True, ", ".join(details), tuple(children))


def _forward_of(module: Module) -> Any:
    return inspect.unwrap(static_attribute(type(module), "forward"))


def _inputs(module: Module, width: int) -> Iterator[tuple[Tensor, ...]]:
    forward = _forward_of(module)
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
    if class_of(module).__module__.startswith("torch.") or issubclass(type(module), Ours):
        return False
    is_function = type(static_attribute(type(module), "forward")) is FunctionType
    return is_function and type(_forward_of(module)) is FunctionType


def obstacle(module: Module, trusted: tuple[str, ...] = ()) -> str | None:
    if has_hidden_forward(module):
        return "has its own forward"
    return CLASS_HOOK if classes.has_class_hook(type(module), trusted) else None


def _adopt(module: Module) -> None:
    Ours._meet_torchs_tools()
    change_class(module, classes.with_reader(class_of(module)))


def _members(module: Module, registry: str) -> list[Any]:
    return [each for each in registered(module, registry).values() if each is not None]


def _shapes(module: Module) -> list[torch.Size]:
    return [each.shape for each in _members(module, "parameters") if type(each) is torch.nn.Parameter]


def convert_layer(module: Module, reason_to_keep: str | None, stock: type | None) -> Outcome | None:
    """Takes a norm or a `Conv1D`. `stock` is the class of torch's whose `forward` the module replaces."""
    kind, label = class_of(module), type(module).__name__
    reason = next((reason for other, reason in _OUT_OF_REACH.items() if issubclass(kind, other)), None)
    if reason is None and _is_foreign(module) and not _members(module, "modules"):
        width = next((shape[0] if len(shape) == 2 else shape.numel() for shape in _shapes(module)), 2)
        verdict = _first_verdict(module, width)
        if verdict.is_taken and not (reason := reason_to_keep or obstacle(module)):
            _adopt(module)
            return "converted", label
        if not reason and (_LAYER_NAME.search(label) or stock in _TORCHS_NORMS):
            reason = f"is left alone, because {verdict.detail}"
    if reason is None and stock:
        reason = "has its own forward"
    if reason is None and _is_foreign(module) and _is_cell(module):
        reason = "looks like a hand-written recurrent cell, for which there is no kernel"
    return ("skipped", f"{label} {reason}") if reason else None


def _is_cell(module: Module) -> bool:
    children, code = _members(module, "modules"), _forward_of(module).__code__
    has_weights = any(len(shape) == 2 for shape in _shapes(module)) or any(map(_input_width, children))
    if not has_weights or any(
        issubclass(type(each), (torch.nn.RNNBase, torch.nn.RNNCellBase)) for each in children
    ):
        return False
    has_gates = {"sigmoid", "tanh"} <= {name.lower() for name in names_in(code)}
    return bool(has_gates or _CELL_NAME.search(type(module).__name__)) and _carries_a_state(code)


def _carries_a_state(code: CodeType) -> bool:
    return code.co_argcount > 2 or any(each.opname == "FOR_ITER" for each in dis.get_instructions(code))


def _input_width(child: Module) -> int | None:
    """The width of a Linear's input, or of a converted `Conv1D`'s."""
    if issubclass(type(child), torch.nn.Linear):
        return vars(child).get("in_features")
    shapes = _shapes(child) if class_of(child) in ORIGINALS else []
    return next((shape[0] for shape in shapes if len(shape) == 2), None)


def fuse_block(module: Module, kept: dict[int, str]) -> Outcome | None:
    """Takes an MLP block. `kept` says, by `id`, why a module must keep its class."""
    children, label = _members(module, "modules"), type(module).__name__
    width = next(filter(None, map(_input_width, children)), None)
    if width is None or not _is_foreign(module):
        return None
    verdict = _first_verdict(module, width)
    if not verdict.is_taken:
        names = [*names_in(_forward_of(module).__code__), *(type(child).__name__ for child in children)]
        is_block = any(map(_ACTIVATION_NAME.search, names)) and not _is_cell(module)
        return ("skipped", f"{label} is not fused, because {verdict.detail}") if is_block else None
    reason = kept.get(id(module)) or obstacle(module)
    if any(
        kept.get(id(registered(module, "modules").get(name))) == SKIPPED for name in verdict.fused_children
    ):
        reason = f"has a child that {SKIPPED}"
    if reason:
        return "skipped", f"{label} {reason}"
    _adopt(module)
    return "fused", verdict.detail


def convert_siblings(modules: list[Module]) -> None:
    """Gives one class to all modules that had one, since FSDP's policies find a class by its name.

    Those that could not be taken run their own code, until a call of theirs can be read.
    """
    taken = {ORIGINALS[kind] for kind in map(class_of, modules) if classes.is_read(kind)}
    for module in modules:
        if class_of(module) in taken and not has_hidden_forward(module):
            _adopt(module)
