"""Trains a hand-written cell on the adding problem, once as a Python loop and once with `po.scan`.

Two steps of each sequence are marked, and the answer is the sum of their values.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import paddle_ops as po

LENGTH, BATCH, UNITS = 30, 64, 64


def loop(step: Callable[[Tensor, Tensor], Any], state: Tensor, xs: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for x in xs:
        state, y = step(state, x)
        outputs.append(y)
    return state, torch.stack(outputs)


class LightGRU(nn.Module):
    def __init__(self, scan: Callable[..., tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.scan = scan
        self.w, self.u = nn.Linear(2, 2 * UNITS), nn.Linear(UNITS, 2 * UNITS, bias=False)
        self.head = nn.Linear(UNITS, 1)

    def step(self, h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        a, z = (x + self.u(h)).chunk(2, -1)
        h = torch.lerp(a.tanh(), h, (z + 2).sigmoid())
        return h, h

    def forward(self, inputs: Tensor) -> Tensor:
        last, _ = self.scan(self.step, inputs.new_zeros(BATCH, UNITS), self.w(inputs))
        return self.head(last).squeeze(1)


def train(scan: Callable[..., Any], steps: int, device: str) -> tuple[float, float]:
    """The mean loss of the last ten steps, and the median seconds of a step."""
    torch.manual_seed(0)
    model = LightGRU(scan).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses, seconds = [], []
    for _ in range(steps):
        values, order = torch.rand(2, LENGTH, BATCH, device=device)
        marks = (order.argsort(0) < 2).float()
        start = time.perf_counter()
        loss = nn.functional.mse_loss(model(torch.stack([values, marks], 2)), (values * marks).sum(0))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return torch.tensor(losses[-10:]).mean().item(), sorted(seconds)[steps // 2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.own_cell", description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps, device = max(1, parser.parse_args().steps), "cuda" if torch.cuda.is_available() else "cpu"
    print("Always answering 1 has a loss of 0.167." + " No GPU: scan runs the loop too." * (device == "cpu"))
    for name, scan in {"loop": loop, "po.scan": po.scan}.items():
        loss, seconds = train(scan, steps, device)
        print(f"{name:8} loss {loss:.4f}, {seconds * 1e3:.2f} ms a step")


if __name__ == "__main__":
    main()
