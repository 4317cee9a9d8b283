"""What the modules' `forward` methods share."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module


def parameters_of(module: Module, ours: type, names: list[str] | tuple[str, ...]) -> list[Any]:
    """What `getattr` gives, without its failed search of the instance and the class, at 0.3 us a name.

    That search finds something only in a subclass of `ours`, or where the instance was given such a name.
    """
    attributes = module.__dict__
    own = attributes["_parameters"] if type(module) is ours else {}
    return [own[name] if name in own and name not in attributes else getattr(module, name) for name in names]


def weight_and_bias(module: Module, ours: type) -> tuple[Any, Any]:
    """The same for these two, without the loop, which would cost half of what it saves."""
    attributes = module.__dict__
    own = attributes["_parameters"]
    if (
        type(module) is ours
        and "weight" in own
        and "bias" in own
        and "weight" not in attributes
        and "bias" not in attributes
    ):
        return own["weight"], own["bias"]
    return module.weight, module.bias


def try_torch(forward: Callable[..., Any], *arguments: object) -> Any:
    """The result of torch's module, or None if that cannot take the call.

    Our operator then runs the reference, as for a sequence of no steps, or names the argument at fault.
    """
    if torch._C._are_functorch_transforms_active():  # cuDNN might refuse only in the backward pass
        return None
    try:
        return forward(*arguments)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError):
        return None
