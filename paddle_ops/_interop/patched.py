"""Tells torch's own functions from those that a user or a library has put in their place.

A module of ours computes what torch's does. Once a function on the way has been replaced, it runs torch's.
"""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType

import torch


def is_torchs(function: object) -> bool:
    """Goes by where a function was defined, which `functools.wraps` does not hide."""
    if type(function) is FunctionType:
        return function.__globals__.get("__name__", "").partition(".")[0] == "torch"
    if type(function) is BuiltinFunctionType:
        return (function.__module__ or "").partition(".")[0] == "torch"
    is_method = type(function) in (MethodDescriptorType, WrapperDescriptorType)
    return is_method and function.__objclass__ in torch.Tensor.__mro__  # type: ignore[attr-defined]


def _is_torchs_own(path: str, function: Callable[..., object]) -> bool:
    """Whether it is the function of torch's that belongs at this path."""
    name = "__qualname__" if type(function) is FunctionType else "__name__"
    return is_torchs(function) and f".{path}".endswith("." + getattr(function, name))


def watch(*paths: str) -> Callable[[], bool]:
    """Returns a fast test of whether any of these attributes of `torch` has been replaced."""
    places = [
        (functools.reduce(getattr, names[:-1], torch), names[-1]) for names in (p.split(".") for p in paths)
    ]
    own: list[object] = [None] * len(paths)

    def has_foreign_function() -> bool:
        """Patches may be older than our import, and may be undone."""
        found = [getattr(*place) for place in places]
        if not all(map(_is_torchs_own, paths, found)):
            return True
        own[:] = found
        return False

    has_foreign_function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    has_foreign_function()
    # One expression takes a third of a loop's time, and Dynamo can trace and guard it.
    tests = " and ".join(f"owner{index}.{name} is own[{index}]" for index, (_, name) in enumerate(places))
    scope = {f"owner{index}": owner for index, (owner, _) in enumerate(places)}
    return eval(f"lambda: not ({tests}) and check()", scope | {"own": own, "check": has_foreign_function})
