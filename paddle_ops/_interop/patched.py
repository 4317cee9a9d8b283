"""Tells torch's own functions from those that a user or a library has put in their place.

A module of ours computes what torch's does. Once a function on the way has been replaced, it runs torch's.
"""

import operator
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


def watch(*paths: str) -> Callable[[], bool]:
    """Returns a fast test of whether any of these attributes of `torch` has been replaced."""
    read = operator.attrgetter("__name__", *paths)
    unpatched = [()]

    def is_own(path: str, function: Callable[..., object]) -> bool:
        name = "__qualname__" if type(function) is FunctionType else "__name__"
        return is_torchs(function) and path.endswith("." * ("." in path) + getattr(function, name))

    def is_patched() -> bool:
        found = read(torch)
        if found == unpatched[0]:
            return False
        # Patches may be older than our import, and may be undone.
        if all(is_own(path, function) for path, function in zip(paths, found[1:], strict=True)):
            unpatched[0] = found
        return found != unpatched[0]

    is_patched()
    return is_patched
