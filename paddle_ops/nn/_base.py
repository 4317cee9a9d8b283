"""What every module of ours has, and how one stands for the class that `convert` took it from."""

from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch.nn import Module, RNNBase, RNNCellBase

from paddle_ops._interop.internals import registered
from paddle_ops._interop.torchscript import let_torchscript_compile
from paddle_ops._interop.tracers import let_fx_keep_whole

_Ours = TypeVar("_Ours", bound="Ours")

# The attribute that tells a module which `convert` changed from one that a user built from our classes. A
# converted module has no options of ours, whatever attributes it is given. Pickles hold this name.
CONVERTED = "_converted_by_paddle_ops"

# The class that each of `convert`'s own subclasses was made from.
ORIGINALS: dict[type, type[Module]] = {}


class Ours(Module):
    def __new__(cls: type[_Ours], *args: Any, **kwargs: Any) -> _Ours:
        cls._meet_torchs_tools()  # here, because unpickling skips __init__
        return super().__new__(cls)

    @classmethod
    def _meet_torchs_tools(cls) -> None:
        let_fx_keep_whole(_is_fx_leaf)
        let_torchscript_compile()

    def apply(self: _Ours, fn: Callable[[Module], None]) -> _Ours:
        """Shows `fn` a converted module in its original class, since initialisers often test for that."""
        ours, original = class_of(self), original_of(self)
        if original is None:
            return super().apply(fn)
        change_class(self, original)
        try:
            return Module.apply(self, fn)
        finally:
            if class_of(self) is original:
                change_class(self, ours)


def _is_fx_leaf(module: Module) -> bool:
    """fx traces through subclasses, as it does through those of torch's modules, but not a recurrence."""
    kind = type(module)
    is_recurrent = issubclass(kind, (RNNBase, RNNCellBase)) and kind.forward.__module__.startswith(
        "paddle_ops."
    )
    return is_recurrent or kind.__module__ == "paddle_ops.nn"


def _is_parametrized(module: Module) -> bool:
    return bool(registered(module, "modules").get("parametrizations"))


def class_of(module: Module) -> Any:
    """The class that the module's author chose. A parametrized module has another on top of it."""
    return type(module).__bases__[0] if _is_parametrized(module) else type(module)


def original_of(module: Module) -> type[Module] | None:
    """The class that the module had before `convert`, or None if it was not converted."""
    kind = class_of(module)
    is_ours = kind.__module__ == "paddle_ops.nn" and CONVERTED in vars(module)
    return kind.__bases__[-1] if is_ours else ORIGINALS.get(kind)


def _bound_forwards(module: Module) -> list[str]:
    """The attributes that hold the class's bound `forward`, as accelerate's hooks do, to call later."""
    return [
        name
        for name, value in vars(module).items()
        if type(value) is MethodType and value.__self__ is module and value.__func__ is type(module).forward
    ]


def has_hidden_forward(module: Module) -> bool:
    """Whether a wrapper holds the class's `forward` where a change of class cannot replace it."""
    return "forward" in vars(module) and not _bound_forwards(module)


def change_class(module: Module, kind: type[Module]) -> None:
    bound = _bound_forwards(module)
    if _is_parametrized(module):
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    object.__setattr__(module, "__class__", kind)
    vars(module).update(dict.fromkeys(bound, MethodType(kind.forward, module)))
