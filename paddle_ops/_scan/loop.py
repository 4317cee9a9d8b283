"""What `scan` means. Inputs and outputs have their steps first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paddle_ops._interop.internals import flatten, unflatten


def _is_live(step: int | Tensor, lengths: Tensor, rank: int) -> Tensor:
    """Which sequences have this step, to broadcast against a step's tensor of this rank."""
    return step < lengths.view([-1] + [1] * (rank - 1))


def without_padding(sequences: Tensor, lengths: Tensor) -> Tensor:
    if sequences.shape[1:2] != lengths.shape:
        raise ValueError(
            f"scan: with {len(lengths)} lengths, each step's output must start with that batch, "
            f"but one has shape {list(sequences.shape[1:])}"
        )
    steps = torch.arange(len(sequences), device=lengths.device).view([-1] + [1] * (sequences.dim() - 1))
    return sequences.masked_fill(~_is_live(steps, lengths, sequences.dim() - 1), 0)


def call(step: Callable[[Any, Any], Any], state: Any, x: Any) -> tuple[Any, Any]:
    results = step(state, x)
    if not isinstance(results, (tuple, list)) or len(results) != 2:
        raise TypeError(f"scan: step must return a pair (state, y), but returns a {type(results).__name__}")
    if flatten(results[0])[1] != flatten(state)[1]:
        raise ValueError("scan: step must return a state with the structure of init")
    return results[0], results[1]


def advance(step: Callable[[Any, Any], Any], state: Any, xs: Any, time: int, lengths: Tensor | None) -> Any:
    """One step, whose output is not yet zero past the lengths."""
    inputs, of_inputs = flatten(xs)
    return _advance(step, state, unflatten([x[time] for x in inputs], of_inputs), time, lengths)


def _advance(step: Callable[[Any, Any], Any], state: Any, x: Any, time: int, lengths: Tensor | None) -> Any:
    after, y = call(step, state, x)
    if lengths is None:
        return after, y
    leaves, structure = flatten(after)
    kept = [
        torch.where(_is_live(time, lengths, new.dim()), new, old.to(new.dtype))
        for new, old in zip(leaves, flatten(state)[0], strict=True)
    ]
    return unflatten(kept, structure), y


def run(step: Callable[[Any, Any], Any], init: Any, xs: Any, reverse: bool, lengths: Tensor | None) -> Any:
    inputs, of_inputs = flatten(xs)
    by_step = [x.unbind() for x in inputs]
    state, outputs = init, []
    for time in range(len(inputs[0]))[:: -1 if reverse else 1]:
        state, y = _advance(step, state, unflatten([x[time] for x in by_step], of_inputs), time, lengths)
        leaves, of_outputs = flatten(y)
        outputs.append(leaves)
    ys = [
        None if each[0] is None else torch.stack(each[::-1] if reverse else each)
        for each in zip(*outputs, strict=True)
    ]
    if lengths is not None:
        ys = [None if y is None else without_padding(y, lengths) for y in ys]
    return state, unflatten(ys, of_outputs)
