"""Runs a captured step: on the kernels if it can be lowered, and otherwise as the loop."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from paddle_ops._scan import loop
from paddle_ops._scan.program import Program, Recording
from paddle_ops._scan.recording import Recorder, Unfusable, Value, Varies

# From what the step closed over, its states and its inputs, to its next states and its outputs.
FlatStep = Callable[[Sequence[Any], Sequence[Tensor], Sequence[Tensor]], tuple[list[Tensor], list[Tensor]]]

_warned: set[tuple[str, str]] = set()


def warn_once(step_name: str, reason: str) -> None:
    if (step_name, reason) not in _warned:
        _warned.add((step_name, reason))
        warnings.warn(f"scan runs {step_name} as a plain loop, because it {reason}.", stacklevel=2)


def _describe(tensor: Any, skipped_axes: int = 0) -> Hashable:
    """Under a compiler this fixes each size, but the count of steps."""
    if isinstance(tensor, Tensor):
        return tuple(map(int, tensor.shape[skipped_axes:])), tensor.dtype, tensor.device
    if isinstance(tensor, torch.SymInt):
        return int(tensor)
    return float(tensor) if isinstance(tensor, torch.SymFloat) else tensor


class CapturedStep:
    def __init__(self, name: str, step: FlatStep, refusal: str | None) -> None:
        self.name, self.step, self.refusal = name, step, refusal
        self.programs: dict[Hashable, Program | None] = {}

    def scan(
        self,
        captured: Sequence[Any],
        init: list[Tensor],
        xs: list[Tensor],
        reverse: bool,
        lengths: Tensor | None,
    ) -> list[Tensor]:
        """The final states, and then the outputs."""
        device = init[0].device.type
        is_autocast = device != "meta" and torch.is_autocast_enabled(device)
        key = (
            tuple(map(_describe, captured)),
            tuple(map(_describe, init)),
            tuple([_describe(x, 1) for x in xs]),
            lengths is not None,
            (device, torch.get_autocast_dtype(device)) if is_autocast else None,
        )
        if key not in self.programs:
            # A new thread has none of this one's modes, hooks and tracers.
            with ThreadPoolExecutor(1) as thread:
                found = thread.submit(self._prepare, *key).result()
            if isinstance(found, str):
                warn_once(self.name, found)
            self.programs[key] = None if isinstance(found, str) else found
        if program := self.programs[key]:
            # The program has recorded autocast's casts.
            with torch.autocast(device, enabled=False) if is_autocast else contextlib.nullcontext():
                return program.run(captured, init, xs, reverse, lengths)
        states, ys = loop.run(lambda states, x: self.step(captured, states, x), init, xs, reverse, lengths)
        return [*states, *ys]

    def _prepare(
        self, captured: Any, states: Any, inputs: Any, has_lengths: bool, autocast: Any
    ) -> Program | str:
        """Returns the reason where there is no program."""
        if self.refusal:
            return self.refusal
        recorder = Recorder()
        given = (
            [Value(Varies.NEVER, *each) if isinstance(each, tuple) else each for each in captured],
            [Value(Varies.WITH_STATE, *each) for each in states],
            [Value(Varies.WITH_INPUT, *each) for each in inputs],
        )
        try:
            with torch.autocast(*autocast) if autocast else contextlib.nullcontext():
                results = recorder.call(self.step, *given)
            return Program(Recording(recorder, *given, *results), has_lengths)
        except Unfusable as reason:
            return str(reason)
