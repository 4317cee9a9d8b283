"""Checks and times one pass of one case."""

import copy
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import timing
from benchmarks.harness.case import Case, Function

OURS, STOCK, FLOOR = "paddle_ops", "torch", "floor"
PEERS = (STOCK, "torch.compile", "liger", "cublaslt")
PEER_SLACK = 20  # peers need only be solving the same problem
FEW_ELEMENTS = 32

Seeds = list[Tensor] | None  # the outputs' gradients, for a backward pass
Arguments = tuple[list[Tensor], Seeds]


@dataclass
class Measurement:
    contender: str
    device_us: float | None = None
    eager_us: float | None = None
    peak_mb: float | None = None
    error: float | None = None
    note: str = ""


def run_pass(function: Function, inputs: list[Tensor], seeds: Seeds) -> list[Tensor]:
    """The outputs and, given their gradients, those of the inputs and parameters."""
    result = function(*inputs)
    outputs = list(result) if isinstance(result, tuple) else [result]
    if seeds is None:
        return outputs
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    return [*map(Tensor.detach, outputs), *torch.autograd.grad(outputs, inputs + parameters, seeds)]


def errors(results: list[Tensor], exact: list[Tensor]) -> list[float]:
    return [
        ((got.double() - want).norm() / want.norm().clamp_min(1e-300)).item()
        for got, want in zip(results, exact, strict=True)
    ]


def in_float64(function: Function, inputs: list[Tensor], seeds: Seeds) -> list[Tensor]:
    wide = copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
    wide_inputs = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    return run_pass(wide, wide_inputs, seeds and [seed.double() for seed in seeds])


class Judge:
    """Holds results to float64: within twice torch's own error, plus a rounding unit."""

    def __init__(self, case: Case, stock: Function, sets: list[Arguments]) -> None:
        # The error of a result with a few elements is mostly luck, so those are pooled over every set.
        few = min(result.numel() for result in run_pass(stock, *sets[0])) < FEW_ELEMENTS
        self.case, self.sets = case, sets if few else sets[:1]
        results = self.pooled(run_pass, stock)
        self.exact = [result.double() for result in results] if case.exact else self.pooled(in_float64, stock)
        unit = 0 if case.exact else case.tolerance or torch.finfo(results[0].dtype).eps
        self.allowed = [2 * error + unit for error in errors(results, self.exact)]

    def pooled(self, run: Callable[..., list[Tensor]], function: Function) -> list[Tensor]:
        # The output's gradient is copied because Liger overwrites it.
        runs = [
            run(function, inputs, seeds and [seed.clone() for seed in seeds]) for inputs, seeds in self.sets
        ]
        return [torch.stack(results) for results in zip(*runs, strict=True)]

    def worst_error(self, name: str, function: Function) -> float:
        exact = self.pooled(in_float64, function) if name in self.case.variants else self.exact
        found, slack = errors(self.pooled(run_pass, function), exact), 1 if name == OURS else PEER_SLACK
        if not all(error <= slack * allowed for error, allowed in zip(found, self.allowed, strict=True)):
            raise ArithmeticError(f"wrong result: errors {found}, allowed {self.allowed}")
        return max(found)


def peak_megabytes(call: timing.Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def measure(case: Case, pass_name: str, skipped: Collection[str]) -> Iterator[Measurement]:
    """Must run on a side stream. A wrong result of ours raises; a peer's is noted, and left untimed."""
    backward = pass_name != "forward"
    torch.compiler.reset()
    torch.manual_seed(0)
    contenders = case.make_contenders()

    def make_set() -> tuple[list[Tensor], Seeds, int]:
        inputs = [x.requires_grad_(backward) for x in case.make_inputs()]
        with torch.no_grad():
            outputs = run_pass(contenders[OURS], inputs, None)
        size = sum(x.nbytes for x in inputs + outputs) * (2 if backward else 1)
        return inputs, list(map(case.make_gradient, outputs)) if backward else None, size

    inputs, seeds, size = make_set()
    sets = [(inputs, seeds), *(make_set()[:2] for _ in range(min(timing.sets_for(size), case.most_sets) - 1))]
    with torch.set_grad_enabled(backward):
        judge = Judge(case, contenders[STOCK], sets)
        found, calls = [], {}
        for name, function in contenders.items():
            if name in skipped:
                continue
            try:
                found.append(Measurement(name, error=judge.worst_error(name, function)))
            except Exception as refusal:
                if name == OURS:
                    raise
                found.append(Measurement(name, note=str(refusal).strip().partition("\n")[0][:100]))
            else:
                calls[name] = [partial(run_pass, function, *arguments) for arguments in sets]
        del judge

        timed = [measurement for measurement in found if measurement.contender in calls]
        firsts = [each[0] for each in calls.values()]
        eager = [math.nan] * len(firsts) if "eager" in skipped else timing.eager_microseconds(firsts)
        for measurement, each, eager_us in zip(timed, calls.values(), eager, strict=True):
            measurement.eager_us, measurement.peak_mb = eager_us, peak_megabytes(each[0])
            measurement.device_us = timing.device_microseconds(each)
    yield from found
    if moved_bytes := case.passes[pass_name]:
        yield Measurement(FLOOR, timing.floor_microseconds(moved_bytes))
