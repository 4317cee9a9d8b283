"""Times `po.scan` on cells that people write by hand, beside their loop in a CUDA graph and beside `po.lstm`.

    python -m benchmarks.scan

Each figure is for both passes, in float32 with TF32 allowed, on inputs that are already projected.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, logsigmoid

import paddle_ops as po
from benchmarks.harness.timing import device_microseconds

Make = Callable[
    ..., Tensor
]  # from a shape, and optionally a `scale`, to a random tensor that needs a gradient
Scan = tuple[Callable[[Any, Any], Any], Any, Any]  # the step, its first state, and its inputs


def light_gru(make: Make, steps: int, batch: int, units: int) -> Scan:
    weight = make(2 * units, units, scale=0.5 * units**-0.5)
    mask = (make(batch, units) > -1).to(weight.dtype)

    def step(h: Tensor, x: Tensor) -> Any:
        a, z = (x + linear(h, weight)).chunk(2, -1)
        h = torch.lerp(a.relu() * mask, h, z.sigmoid())
        return h, h

    return step, make(batch, units), make(steps, batch, 2 * units)


def entity_aware_lstm(make: Make, steps: int, batch: int, units: int) -> Scan:
    weight, static = make(units, 3 * units, scale=units**-0.5), make(batch, units)

    def step(state: Any, x: Tensor) -> Any:
        f, o, g = (x + state[0] @ weight).chunk(3, -1)
        c = f.sigmoid() * state[1] + static.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    return step, (make(batch, units), make(batch, units)), make(steps, batch, 3 * units)


def attentional_gru(make: Make, steps: int, batch: int, units: int) -> Scan:
    weight, bias = make(3 * units, units, scale=units**-0.5), make(3 * units)

    def step(h: Tensor, inputs: Any) -> Any:
        x, score = inputs
        (r, z, n), (own_r, own_z, own_n) = x.chunk(3, -1), linear(h, weight, bias).chunk(3, -1)
        update = score.sigmoid() * (z + own_z).sigmoid()
        h = (1 - update) * h + update * (n + (r + own_r).sigmoid() * own_n).tanh()
        return h, h

    return step, make(batch, units), (make(steps, batch, 3 * units), make(steps, batch, 1))


def layer_normed_lstm(make: Make, steps: int, batch: int, units: int) -> Scan:
    weight = make(4 * units, units, scale=units**-0.5)
    of_gates, of_memory = ([make(size, scale=0.5) for _ in range(2)] for size in (4 * units, units))

    def step(state: Any, x: Tensor) -> Any:
        i, f, g, o = layer_norm(x + linear(state[0], weight), [4 * units], *of_gates).chunk(4, -1)
        c = layer_norm(f.sigmoid() * state[1] + i.sigmoid() * g.tanh(), [units], *of_memory)
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    return step, (make(batch, units), make(batch, units)), make(steps, batch, 4 * units)


def slstm(make: Make, steps: int, batch: int, units: int) -> Scan:
    weight = make(4 * units, units, scale=0.5 * units**-0.5)

    def step(state: Any, x: Tensor) -> Any:
        h, c, n, m = state
        i, f, z, o = (x + linear(h, weight)).chunk(4, -1)
        kept = logsigmoid(f) + m
        m = torch.maximum(kept, i)
        i, f = (i - m).exp(), (kept - m).exp()
        c, n = f * c + i * z.tanh(), f * n + i
        h = o.sigmoid() * c / n
        return (h, c, n, m), h

    h, c, m = (make(batch, units) for _ in range(3))
    return step, (h, c, torch.ones_like(h), m), make(steps, batch, 4 * units)


def lstm(make: Make, steps: int, batch: int, units: int) -> Scan:
    weight = make(4 * units, units, scale=units**-0.5)

    def step(state: Any, x: Tensor) -> Any:
        i, f, g, o = (x + linear(state[0], weight)).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    return step, (make(batch, units), make(batch, units)), make(steps, batch, 4 * units)


# With the steps, the batch and the units of the project that each comes from.
CELLS = {
    light_gru: (250, 16, 512),
    entity_aware_lstm: (365, 256, 256),
    attentional_gru: (50, 2048, 64),
    layer_normed_lstm: (80, 32, 512),
    slstm: (256, 16, 256),
    lstm: (256, 32, 256),
}


def plain_loop(step: Callable[[Any, Any], Any], state: Any, xs: Any) -> tuple[Any, Tensor]:
    outputs = []
    for x in xs.unbind() if isinstance(xs, Tensor) else zip(*(each.unbind() for each in xs), strict=True):
        state, y = step(state, x)
        outputs.append(y)
    return state, torch.stack(outputs)


def seconds_of(call: Callable[[], object]) -> float:
    """On the host alone."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(cell: Callable[..., Scan], steps: int, batch: int, units: int) -> str:
    leaves: list[Tensor] = []

    def make(*shape: int, scale: float = 1) -> Tensor:
        leaves.append((scale * torch.randn(shape, device="cuda")).requires_grad_())
        return leaves[-1]

    scan, seed = cell(make, steps, batch, units), torch.randn(steps, batch, units, device="cuda")
    layer, x = po.nn.LSTM(8, units, device="cuda"), torch.randn(steps, batch, 8, device="cuda")

    def train(run: Callable[..., Any]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(run(*scan)[1], leaves, seed, allow_unused=True)

    first = seconds_of(train(po.scan))
    host = sorted(seconds_of(lambda: po.scan(*scan)) for _ in range(21))[10]
    ours, loop = device_microseconds([train(po.scan)]), device_microseconds([train(plain_loop)])
    built_in = device_microseconds([lambda: torch.autograd.grad(layer(x)[0], list(layer.parameters()), seed)])
    figures = [
        f"{ours:.0f}",
        f"{loop / ours:.1f}",
        f"{ours / built_in:.2f}",
        f"{first:.1f}",
        f"{host * 1e6:.0f}",
    ]
    return f"| {cell.__name__} | {steps}, {batch}, {units} | {' | '.join(figures)} |"


def main() -> None:
    torch.backends.cuda.matmul.allow_tf32 = True
    print("| cell | T, B, H | us | speed-up over the loop | time over po.lstm's | first call, s | host, us |")
    for cell, sizes in CELLS.items():
        with torch.cuda.stream(torch.cuda.Stream()):
            print(measure(cell, *sizes), flush=True)


if __name__ == "__main__":
    main()
