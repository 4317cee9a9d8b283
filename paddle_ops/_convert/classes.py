"""The subclasses that `convert` makes. Each has the name of its original, and pickles as a way to make it."""

import contextlib
import copyreg
import functools
from abc import ABCMeta
from collections.abc import Callable
from typing import Any, Generic

from torch.nn import Module

from paddle_ops._convert.blocks import Block
from paddle_ops._convert.calls import Programs
from paddle_ops._convert.group_norms import GroupNormCall, SampleNorm
from paddle_ops._convert.heads import forward_without_logits
from paddle_ops._convert.norm_calls import Norm
from paddle_ops._convert.program import Unreadable
from paddle_ops._convert.reader import Reader
from paddle_ops.nn._base import ORIGINALS, Ours


def has_class_hook(kind: type, trusted: tuple[str, ...] = ()) -> bool:
    """Whether making a subclass would run the user's code, which often puts it into a registry.

    The hooks in the `trusted` Python modules do not count.
    """
    hooked = (each for each in kind.__mro__[:-1] if "__init_subclass__" in vars(each))
    is_hooked = any(each is not Generic and each.__module__ not in trusted for each in hooked)
    return is_hooked or type(kind) not in (type, ABCMeta)


def _subclass(
    original: type[Module], base: type, rebuild: Callable[..., Module], *arguments: type, **members: Any
) -> type[Module]:
    def reduce(module: Module, protocol: int) -> Any:
        reduced = original.__reduce_ex__(module, protocol)
        is_default = reduced[0] in (copyreg.__newobj__, copyreg._reconstructor)  # type: ignore[attr-defined]
        return (rebuild, arguments, *reduced[2:]) if is_default else reduced

    members |= {"__qualname__": original.__qualname__, "__doc__": original.__doc__, "__reduce_ex__": reduce}
    members.setdefault("__module__", __name__)
    subclass = type(original.__name__, (original, base), members)
    ORIGINALS[subclass] = original
    return subclass


@functools.cache
def with_our_base(original: type[Module], ours: type) -> type[Module]:
    """Puts ours behind a subclass of a torch module, so that a `super().forward` in there reaches ours."""
    return _subclass(original, ours, rebuild_with_our_base, original, ours)


def rebuild_with_our_base(original: type, ours: type) -> Module:
    kind = with_our_base(original, ours)
    return kind.__new__(kind)


def recognise(reader: Reader, result: Any) -> Norm | GroupNormCall | Block:
    has_products = any(step.op in ("projection", "module", "addmm") for step in reader.steps)
    if has_products:
        return Block(reader, result)
    if any(step.op == "group_norm" for step in reader.steps):
        return GroupNormCall(reader, result)
    try:
        return Norm(reader, result)
    except Unreadable:
        with contextlib.suppress(Unreadable):  # the usual norm gives the reason
            return SampleNorm(reader, result)
        raise


@functools.cache
def with_reader(original: type[Module]) -> type[Module]:
    """For another library's module, whose own `forward` runs wherever we have not read a formula of ours."""
    programs = Programs(recognise, "{original}.forward(root, *args, **kwargs)", original=original)

    @functools.wraps(original.forward)
    def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if args and programs.suit(args[0]):
            return programs.run(module, args, kwargs)
        return original.forward(module, *args, **kwargs)

    return _subclass(original, Ours, rebuild_with_reader, original, forward=forward)


def is_read(kind: type) -> bool:
    return kind.__module__ == __name__ and "forward" in vars(kind)


def rebuild_with_reader(original: Any) -> Module:
    kind = original if has_class_hook(original) else with_reader(original)
    return kind.__new__(kind)


@functools.cache
def without_logits(original: type[Module]) -> type[Module]:
    """transformers finds a model's source and its registries by `__module__`, so that stays."""
    members = {"forward": forward_without_logits(original), "__module__": original.__module__}
    return _subclass(original, Ours, rebuild_without_logits, original, **members)


def rebuild_without_logits(original: Any) -> Module:
    kind = without_logits(original)
    return kind.__new__(kind)
