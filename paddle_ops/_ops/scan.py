"""A recurrent cell that is written in Python. paddle_ops/_scan/ compiles it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paddle_ops._interop import capture, internals
from paddle_ops._interop.routing import route_to_kernels
from paddle_ops._ops.recurrent import Lengths, as_lengths
from paddle_ops._scan import compiler, loop  # noqa: F401  (the compiler registers itself)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
    lengths: Lengths | None = None,
) -> tuple[Any, Any]:
    """Runs `state, y = step(state, x)` for each x along `dim` of `xs`. Returns the last state, and all y.

    States, inputs and outputs are tensors, or tuples, lists and dicts of them. With `lengths`, each of those
    tensors starts with the batch: a sequence's state stops at its length, and its later outputs are zero.
    """
    if not callable(step):
        raise TypeError(f"scan: step must be callable, but is of type {type(step).__name__}")
    states, inputs = _tensors_of("init", init), _tensors_of("xs", xs)
    if not -inputs[0].dim() <= dim < inputs[0].dim():
        raise IndexError(f"scan: dim is {dim}, but xs has {inputs[0].dim()} dimensions")
    dim %= inputs[0].dim()
    if any(x.dim() <= dim or x.shape[dim] != inputs[0].shape[dim] or x.shape[dim] == 0 for x in inputs):
        shapes = [list(x.shape) for x in inputs]
        raise ValueError(
            f"scan: xs must have the same steps along dim {dim}, and at least one, but has {shapes}"
        )
    if dim > 0:
        xs = internals.map_instances(Tensor, lambda x: x.movedim(dim, 0), xs)
    valid = as_lengths(lengths)
    if valid is not None:
        valid = _checked_lengths(valid, states, internals.leaves_of(xs))
        xs = internals.map_instances(Tensor, lambda x: loop.without_padding(x, valid), xs)

    results = None
    if inputs[0].shape[dim] > 1 and _suits_kernels(states, inputs):
        results = capture.run(step, init, xs, bool(reverse), valid)
    state, ys = loop.run(step, init, xs, reverse, valid) if results is None else results
    if dim > 0:
        ys = internals.map_instances(Tensor, lambda y: y.movedim(0, dim) if dim < y.dim() else y, ys)
    return state, ys


def _tensors_of(name: str, nested: Any) -> list[Tensor]:
    leaves = internals.leaves_of(nested)
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        kinds = [type(leaf).__name__ for leaf in leaves]
        raise TypeError(f"scan: {name} must hold one or more tensors and nothing else, but holds {kinds}")
    return leaves


def _checked_lengths(lengths: Tensor, states: list[Tensor], inputs: list[Tensor]) -> Tensor:
    """As int64 on the inputs' device, and within their steps."""
    if (
        not isinstance(lengths, Tensor)
        or lengths.dtype not in (torch.int32, torch.int64)
        or lengths.dim() != 1
    ):
        raise TypeError("scan: lengths must be a list of integers, or a vector of int32 or int64")
    shapes = [state.shape for state in states] + [x.shape[1:] for x in inputs]
    if any(shape[:1] != lengths.shape for shape in shapes):
        raise ValueError(
            f"scan: with {len(lengths)} lengths, each state and each step's input must start with that "
            f"batch, but they have shapes {[list(shape) for shape in shapes]}"
        )
    return lengths.to(inputs[0].device, torch.int64).clamp(0, len(inputs[0]))


def _suits_kernels(states: list[Tensor], inputs: list[Tensor]) -> bool:
    """An exported program gets the loop, since the kernels' source belongs to one version."""
    if internals.is_exporting() or not all(state.numel() > 0 for state in states):
        return False
    if torch.compiler.is_dynamo_compiling():
        return route_to_kernels(*states, *inputs) is not None and capture.is_for_kernels(states[0].device)
    floats = [tensor for tensor in (*states, *inputs) if tensor.is_floating_point()]
    is_transformed = internals.is_under_torch_func() or internals.is_in_forward_ad()
    return bool(floats) and route_to_kernels(*floats) is not None and not is_transformed
