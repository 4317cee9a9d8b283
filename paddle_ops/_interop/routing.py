"""The way into an operator. This file routes by what only Python can see, `__torch_function__` and Dynamo.

The rule for the kernels themselves is `suits_kernels`, in csrc/binding/common/routing.h.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from paddle_ops._interop import internals
from paddle_ops._loading import extension

Function = TypeVar("Function", bound=Callable[..., Any])


class _Formulas:
    """Each operator in plain torch. One with no namesake in torch goes through the dispatcher first."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.ops.paddle_ops, name)


formulas = _Formulas()


def formula_of(name: str) -> Callable[[Function], Function]:
    """Registers the function to which the operator of this name hands over."""

    def register(function: Function) -> Function:
        setattr(formulas, name, function)
        return function

    return register


def route(*tensors: object) -> Any:
    """The namespace in which to call an operator on these tensors.

    pybind11 is the fastest way in. Compilers see only `torch.ops`, and a `__torch_function__` expects torch's
    own functions, which the formulas call.
    """
    if not is_dynamo_compiling() and not has_torch_function_variadic(*tensors):
        return extension
    if any(internals.overrides_torch(type(tensor)) for tensor in tensors):
        return formulas
    if internals.is_exporting():  # export has modes of its own
        return torch.ops.paddle_ops
    if internals.has_function_mode():
        # A checkpoint recomputes outside the mode, and must take the same route both times.
        if is_dynamo_compiling() or not extension.may_be_recomputed():
            return formulas
        return torch.ops.paddle_ops
    return torch.ops.paddle_ops if is_dynamo_compiling() else extension


def route_to_kernels(*tensors: object) -> Any:
    """That namespace if the call would reach the kernels, and otherwise None."""
    operators = route(*tensors)
    if operators is extension:
        return extension if extension.suits_kernels(*tensors) else None
    return None if operators is formulas else operators


def _stands_for_plain_tensor(tensor: Tensor) -> bool:
    return internals.is_compilers_tensor(tensor) and not torch.onnx.is_in_onnx_export()


extension.connect(formulas, _stands_for_plain_tensor, internals.process_groups())
