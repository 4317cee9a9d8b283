"""Times the plans of random problems, and fits the constants of the cost models to those times."""

import argparse
import functools
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.optimize import least_squares

import paddle_ops as po
from benchmarks.cases.random_cases import product_sizes
from benchmarks.harness.case import draw_size
from benchmarks.harness.timing import Call, device_microseconds, sets_for
from paddle_ops._loading import extension

Plan = dict[str, Any]

SLOWEST_TIMED = 4  # times the best estimate: slower plans are never chosen, and take longest to time
CONTENDER, OTHERS_WEIGHT = 1.5, 0.4  # plans over this many times the fastest's time count for less
RANKING_WEIGHT = 1.5  # an error that a problem's plans share changes no choice, so the rest counts again
OUTLIER = 0.1  # relative errors beyond this count linearly
INERTIA = 0.02  # keeps a constant where it is if the timings say little about it
STEPS_PER_GRAPH = 48  # with fewer, the graph's own launch would set the time


def draw_precision(generator: random.Random) -> tuple[torch.dtype, bool]:
    return generator.choice(
        [(torch.bfloat16, False)] * 3
        + [(torch.float32, False), (torch.float32, True), (torch.float64, False)]
    )


@dataclass
class Fc:
    m: int
    k: int
    n: int
    dtype: torch.dtype
    tf32: bool
    transposed: bool
    activation: str
    transposed_input: bool = False

    estimates_whole_call: ClassVar = True

    @classmethod
    def draw(cls, generator: random.Random) -> "Fc":
        """Half are shaped like a model's, and the others are as `never_slower` draws them."""
        if generator.random() < 0.5:
            slim = generator.choice([1, *(draw_size(generator, 2, 8192) for _ in range(7))])
            k, tall = (draw_size(generator, 256, most, unit=128) for most in (8192, 16384))
            m, n = (slim, tall) if generator.random() < 0.75 else (tall, slim)
        else:
            m, k, n = product_sizes(generator)
        options = generator.random() < 0.7, generator.choice(["identity", "relu", "gelu"])
        return cls(m, k, n, *draw_precision(generator), *options, generator.random() < 0.1)

    def plans(self, card: Any, trial: Any = None) -> list[Plan]:
        problem = (self.m, self.k, self.n, self.dtype, self.transposed, self.activation, self.tf32)
        return extension.plans.fc(card, *problem, trial, self.transposed_input)

    def calls(self, device: str) -> list[Call]:
        torch.backends.cuda.matmul.allow_tf32 = self.tf32
        m, k, n = self.m, self.k, self.n
        sets = sets_for((m * k + k * n + m * n) * self.dtype.itemsize)
        make = functools.partial(torch.randn, dtype=self.dtype, device=device)

        def call() -> Call:
            input = make(k, m).T if self.transposed_input else make(m, k)
            weight = make(n, k) if self.transposed else make(k, n).T
            return functools.partial(po.linear, input, weight, make(n), self.activation)

        return [call() for _ in range(sets)]


@dataclass
class Recurrent:
    cell: str
    batch: int
    hidden: int
    dtype: torch.dtype
    tf32: bool
    reset_after: bool
    backward: bool
    steps: int
    input_size: int

    estimates_whole_call: ClassVar = False  # what every plan spends alike is left out

    @classmethod
    def draw(cls, generator: random.Random) -> "Recurrent":
        """Few steps show what a plan spends on its start, and many what it spends on each."""
        batch, hidden = draw_size(generator, 1, 4096), draw_size(generator, 8, 1024)
        cell = generator.choice(["gru", "gru", "lstm", "lstm", "rnn"])
        return cls(
            cell,
            batch,
            hidden,
            *draw_precision(generator),
            reset_after=cell != "gru" or generator.random() < 0.8,
            backward=generator.random() < 0.5,
            steps=generator.choice([2, 4, 12, STEPS_PER_GRAPH]),
            input_size=generator.choice([hidden, draw_size(generator, 8, 1024)]),
        )

    def plans(self, card: Any, trial: Any = None) -> list[Plan]:
        options = (self.dtype, self.tf32, self.reset_after, self.backward)
        return extension.plans.rnn(
            card, self.steps, self.batch, self.hidden, 1, *options, self.input_size, trial, self.cell
        )

    def calls(self, device: str) -> list[Call]:
        torch.backends.cudnn.allow_tf32 = self.tf32
        options = {} if self.reset_after else {"reset_after": False}
        kind = getattr(po.nn, self.cell.upper())
        layer = kind(self.input_size, self.hidden, device=device, dtype=self.dtype, **options)
        layer.requires_grad_(False)
        make = functools.partial(torch.randn, dtype=self.dtype, device=device)
        x, state = make(self.steps, self.batch, self.input_size), make(1, self.batch, self.hidden)
        states = (state, state.clone()) if self.cell == "lstm" else state
        call: Callable[[], Any] = functools.partial(layer, x, states)
        if self.backward:
            state.requires_grad_()
            output = call()[0]
            call = functools.partial(
                torch.autograd.grad, output, state, make(output.shape), retain_graph=True
            )
        return [call] * (STEPS_PER_GRAPH // self.steps)


class Step(Recurrent):
    estimates_whole_call = True

    @classmethod
    def draw(cls, generator: random.Random) -> "Step":
        """Of over four sequences, and reset-after: for the others, the planner overrules the ranking."""
        batch, hidden = draw_size(generator, 5, 4096), draw_size(generator, 8, 2048)
        cell = generator.choice(["gru", "lstm", "rnn"])
        return cls(
            cell,
            batch,
            hidden,
            *draw_precision(generator),
            reset_after=True,
            backward=False,
            steps=1,
            input_size=hidden,
        )

    def plans(self, card: Any, trial: Any = None) -> list[Plan]:
        options = (self.dtype, self.tf32, self.reset_after, self.cell)
        return extension.plans.rnn_step(card, self.batch, self.hidden, *options, trial)


MODELS: dict[str, type[Fc | Recurrent]] = {"fc": Fc, "rnn": Recurrent, "step": Step}


@dataclass
class Timed:
    """A problem, and the microseconds of its plans of rank 0, 1 and so on."""

    problem: Fc | Recurrent
    times: np.ndarray

    def estimates(self, card: Any, trial: Any = None) -> np.ndarray:
        return np.array([plan["microseconds"] for plan in self.problem.plans(card, trial)[: len(self.times)]])

    def errors(self, card: Any, trial: Any) -> np.ndarray:
        excess = self.estimates(card, trial) - self.times
        unshared = excess - np.average(excess, weights=1 / self.times**2)
        kinds = [RANKING_WEIGHT * unshared, excess] if self.problem.estimates_whole_call else [unshared]
        weights = np.where(self.times < CONTENDER * self.times.min(), 1, OTHERS_WEIGHT) / self.times
        return np.concatenate([kind * weights for kind in kinds])


def time_plans(
    problem: Fc | Recurrent, card: Any, device: str, clock: Callable[[list[Call]], float]
) -> Timed:
    estimates = [plan["microseconds"] for plan in problem.plans(card)]
    # The fused strategy's estimate is less a projection, and so can be negative.
    slowest = SLOWEST_TIMED * min(estimate for estimate in estimates if estimate > 0)
    calls, times = problem.calls(device), []
    try:
        for rank in range(sum(estimate <= slowest for estimate in estimates)):
            extension.exchange_plan_rank(rank)
            times.append(clock(calls))
    finally:
        extension.exchange_plan_rank(0)
    return Timed(problem, np.array(times))


def constants_in(samples: Sequence[Timed], card: Any) -> Any:
    """The built-in ones that these problems reach."""
    constants = extension.plans.CostConstants()
    for sample in samples:
        sample.problem.plans(card, constants)
    return constants


def fit(samples: Sequence[Timed], card: Any) -> Any:
    """Searches the logarithm of each constant, so that none changes its sign."""
    trial = constants_in(samples, card)
    built_in = trial.values

    def errors(changes: np.ndarray) -> np.ndarray:
        trial.values = dict(zip(built_in, np.exp(changes) * list(built_in.values()), strict=True))
        return np.concatenate([*(sample.errors(card, trial) for sample in samples), INERTIA * changes])

    def slopes(changes: np.ndarray) -> np.ndarray:
        step = 1e-2  # estimates are float32, which would round scipy's own steps away
        here = errors(changes)
        return np.transpose([errors(changes + step * axis) - here for axis in np.eye(len(changes))]) / step

    best = least_squares(errors, np.zeros(len(built_in)), slopes, loss="soft_l1", f_scale=OUTLIER, ftol=1e-4)
    errors(best.x)
    return trial


def losses(samples: Sequence[Timed], card: Any, trial: Any = None) -> list[float]:
    """For each problem, the time of the plan that the estimates choose over that of the fastest."""
    return [sample.times[sample.estimates(card, trial).argmin()] / sample.times.min() for sample in samples]


def report(samples: Sequence[Timed], card: Any) -> str:
    built_in, fitted = constants_in(samples, card), fit(samples, card)
    lines = [f"{'constant':32}{'built in':>10}{'fitted':>10}  unit"]
    for name, unit in fitted.units.items():
        lines.append(f"{name:32}{built_in.values[name]:10.4g}{fitted.values[name]:10.4g}  {unit}")
    for label, constants in [("built in", built_in), ("fitted", fitted)]:
        lost = losses(samples, card, constants)
        mean, worst = statistics.geometric_mean(lost), max(lost)
        lines.append(f"{label}: the chosen plan takes {mean:.3f}x the fastest's time, at worst {worst:.2f}x")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_costs", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--problems", type=int, default=100, help="of each op")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("Timing the plans needs a GPU.")

    card, generator = extension.plans.card_of(torch.empty(1, device="cuda")), random.Random(arguments.seed)
    gigabytes = card.bandwidth_per_sm * card.sm_count / 1e3
    print(f"{torch.cuda.get_device_name()}: {card.sm_count} SMs, {gigabytes:.0f} GB/s")
    for op in arguments.ops:
        with torch.cuda.stream(torch.cuda.Stream()):
            problems = (MODELS[op].draw(generator) for _ in range(arguments.problems))
            samples = [time_plans(problem, card, "cuda", device_microseconds) for problem in problems]
        print(f"\n{op}: {sum(len(sample.times) for sample in samples)} plans of {len(samples)} problems")
        print(report(samples, card), flush=True)


if __name__ == "__main__":
    main()
