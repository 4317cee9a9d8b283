"""Changes a module's class to ours, and back. Pickles name `rebuild` here, so it must not move."""

import functools
from types import MethodType
from typing import Any

from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

_ORIGINALS: dict[type, type] = {}  # of the classes that `converted_subclass` made


@functools.cache
def converted_subclass(subclass: type, ours: type) -> type[Module]:
    """A class that is both, and that pickles as the pair, since it has no name to be found by.

    Ours comes after the subclass, so that a `super().forward` in there reaches it.
    """

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return rebuild, (subclass, ours), module.__getstate__()

    constants = [name for kind in (subclass, ours) for name in getattr(kind, "__constants__", [])]
    members = {"__reduce_ex__": reduce, "__module__": __name__, "__constants__": constants}
    both = type(subclass.__name__, (subclass, ours), members)
    _ORIGINALS[both] = subclass
    return both


def rebuild(subclass: type, ours: type) -> Module:
    both = converted_subclass(subclass, ours)
    return both.__new__(both)


def original_of(kind: type) -> type | None:
    return _ORIGINALS.get(kind)


def class_of(module: Module) -> type[Module]:
    """The one that its author chose: a parametrized module has another on top, for its properties."""
    return type_before_parametrizations(module)


def kept_forwards(module: Module) -> list[str]:
    """The attributes that hold the class's bound `forward`, as accelerate's hooks do, to call later."""
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    ]


def has_hidden_forward(module: Module) -> bool:
    """Whether a wrapper holds the class's `forward` where a change of class cannot replace it."""
    return "forward" in vars(module) and not kept_forwards(module)


def change_class(module: Module, kind: type[Module]) -> None:
    kept = kept_forwards(module)
    if is_parametrized(module):
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind
    vars(module).update(dict.fromkeys(kept, MethodType(kind.forward, module)))
