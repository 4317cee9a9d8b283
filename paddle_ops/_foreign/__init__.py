"""Other libraries' modules that compute what a kernel does. Pickles name `rebuild` here, so it must not move.

They are known by their structure, and confirmed by running their own `forward` on a small probe. Such a
module gets a subclass that follows a recipe in plain eager calls, and its own `forward` in all others. No
library is imported.
"""

import functools
import inspect
from collections.abc import Collection
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Module

from paddle_ops._foreign import loss
from paddle_ops._foreign.linears import recognise_conv1d, recognise_mlp
from paddle_ops._foreign.norms import recognise_norm
from paddle_ops._foreign.probe import RECIPE, Recipe, suits_kernels
from paddle_ops.nn._subclasses import change_class, class_of, has_hidden_forward

_ORIGINALS: dict[type, type[Module]] = {}


def adopt(module: Module) -> bool:
    """Converts a norm or a `Conv1D`. Returns whether it did."""
    return _is_free(module) and _follow(module, recognise_norm(module) or recognise_conv1d(module))


def fuse(module: Module, skipped: Collection[int]) -> str | None:
    """Converts an MLP block, or the loss of a language model. Returns what it fused."""
    if loss.adopt(module):
        return "the cast of the logits into the loss"
    recipe = recognise_mlp(module, skipped) if _is_free(module) else None
    return str(recipe) if _follow(module, recipe) else None


def is_adopted(module: Module) -> bool:
    return class_of(module) in _ORIGINALS


def revert(module: Module) -> None:
    loss.revert(module)
    if is_adopted(module) and not has_hidden_forward(module):
        change_class(module, _ORIGINALS[class_of(module)])
        vars(module).pop(RECIPE, None)


def rebuild(original: type) -> Module:
    subclass = _subclass_of(original)
    return subclass.__new__(subclass)


def _is_free(module: Module) -> bool:
    kind = type(module)
    is_foreign = not kind.__module__.startswith(("torch.", "paddle_ops."))
    return is_foreign and inspect.isfunction(kind.forward) and not has_hidden_forward(module)


def _follow(module: Module, recipe: Recipe | None) -> bool:
    if recipe is not None:
        original: type = class_of(module)
        change_class(module, _subclass_of(original))
        vars(module)[RECIPE] = recipe
    return recipe is not None


def _run(original: type[Module], module: Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if (
        len(arguments) == 1
        and not keywords
        and isinstance(arguments[0], Tensor)
        and suits_kernels(arguments[0])
    ):
        recipe = vars(module).get(RECIPE)
        if recipe is not None and recipe.confirmed.holds(original, module):
            output = recipe.run(module, arguments[0])
            if output is not None:
                return output
    return original.forward(module, *arguments, **keywords)


@functools.cache
def _subclass_of(original: Any) -> type[Module]:
    run = _run

    def forward(module: Module, /, *arguments: Any, **keywords: Any) -> Any:
        return run(original, module, arguments, keywords)

    # A copy is probed again, since it may be opened beside another version of the library.
    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        state = {name: value for name, value in module.__getstate__().items() if name != RECIPE}
        return rebuild, (original,), state

    def set_state(module: Module, state: dict[str, Any]) -> None:
        original.__setstate__(module, state)
        module.__class__ = original
        vars(module)[RECIPE] = recognise_norm(module) or recognise_conv1d(module) or recognise_mlp(module, ())
        module.__class__ = subclass

    # TorchScript compiles the source of the function that is wrapped, with the globals of the wrapper.
    scriptable = FunctionType(forward.__code__, original.forward.__globals__, closure=forward.__closure__)
    members = {
        "forward": functools.wraps(original.forward)(scriptable),
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
    }
    subclass = type(original.__name__, (original,), members | {"__module__": __name__})
    _ORIGINALS[subclass] = original
    return subclass
