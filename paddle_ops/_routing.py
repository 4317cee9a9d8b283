"""The way into an operator. What only Python sees is decided here, the rest in csrc/binding/routing.h."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from paddle_ops._extension import extension
from paddle_ops._torch_internals import has_function_mode, is_exporting, overrides_torch


def operators(*tensors: object) -> Any:
    """The namespace to call an operator in, or None if a `__torch_function__` expects torch's own.

    pybind11 is the faster way in, but compilers see only `torch.ops`.
    """
    if not is_dynamo_compiling() and not has_torch_function_variadic(*tensors):
        return extension
    if any(overrides_torch(type(tensor)) for tensor in tensors):
        return None
    if is_exporting():  # which has modes of its own
        return torch.ops.paddle_ops
    if has_function_mode():
        # A checkpoint recomputes outside the mode, and must take the same route both times.
        if is_dynamo_compiling() or not extension.may_be_recomputed():
            return None
        return torch.ops.paddle_ops
    return torch.ops.paddle_ops if is_dynamo_compiling() else extension


def own_operators(*tensors: object) -> Any:
    """The same for an op that has no namesake in torch."""
    ours = operators(*tensors)
    return torch.ops.paddle_ops if ours is None else ours


def kernels(*tensors: object) -> Any:
    """As `operators`, but also None for an eager call that would not reach the kernels."""
    # The same first test as there, which spares the usual call a frame.
    if not is_dynamo_compiling() and not has_torch_function_variadic(*tensors):
        return extension if extension.suits_kernels(*tensors) else None
    ours = operators(*tensors)
    return None if ours is extension and not extension.suits_kernels(*tensors) else ours
