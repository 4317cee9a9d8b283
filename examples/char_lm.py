"""Trains a character language model twice from the same seed: on stock torch, and on paddle_ops.

Under `torchrun --nproc-per-node N`, each process draws its own batches, and DDP averages their gradients.
"""

import argparse
import atexit
import io
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import paddle_ops as po


class Size(NamedTuple):
    steps: int
    batch: int
    context: int
    width: int


RANK = int(os.environ.get("RANK", 0))
ON_GPU = Size(steps=300, batch=32, context=256, width=256)
ON_CPU = Size(steps=30, batch=16, context=32, width=64)


class CharModel(torch.nn.Module):
    """The same parameters either way: `ours` changes only who computes each op."""

    def __init__(self, vocabulary: int, width: int, ours: bool) -> None:
        super().__init__()
        nn = po.nn if ours else torch.nn
        self.cast = po.cast if ours else Tensor.to
        self.embedding = torch.nn.Embedding(vocabulary, width)
        self.gru = nn.GRU(width, width, num_layers=2, batch_first=True)
        self.norm = nn.LayerNorm(width)
        if ours:
            self.hidden = po.nn.Linear(width, 4 * width, activation="gelu")
        else:
            self.hidden = torch.nn.Sequential(torch.nn.Linear(width, 4 * width), torch.nn.GELU())
        self.head = nn.Linear(4 * width, vocabulary)
        self.log_softmax = nn.LogSoftmax(-1)

    def forward(self, window: Tensor) -> Tensor:
        """The loss of predicting each character from those before it."""
        characters = self.cast(window, torch.int64)
        states, _ = self.gru(self.embedding(characters[:, :-1]))
        log_probabilities = self.log_softmax(self.head(self.hidden(self.norm(states))))
        return functional.nll_loss(log_probabilities.flatten(0, 1), characters[:, 1:].flatten())


class Run(NamedTuple):
    loss: float  # the mean of the last tenth of the steps
    milliseconds: float  # the median step
    step: Callable[[], float]


def train(text: Tensor, vocabulary: int, size: Size, ours: bool) -> Run:
    torch.manual_seed(0)
    model = CharModel(vocabulary, size.width, ours).to(text.device)
    if distributed.is_initialized():
        model = DistributedDataParallel(model)
        torch.manual_seed(RANK)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    windows = text.unfold(0, size.context + 1, 1)

    def step() -> float:
        loss = model(windows[torch.randint(len(windows), (size.batch,), device=text.device)])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()  # waits for the device

    losses, seconds = [], []
    for done in range(1, size.steps + 1):
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
        if RANK == 0 and done % max(1, size.steps // 5) == 0:
            print(f"{'paddle_ops' if ours else 'torch'}, step {done}: loss {losses[-1]:.3f}", file=sys.stderr)
    return Run(statistics.mean(losses[-max(1, size.steps // 10) :]), 1e3 * statistics.median(seconds), step)


def read_text(path: Path | None) -> str:
    try:
        return path.read_text(encoding="utf-8-sig") if path else "".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")


def join_other_processes(on_gpu: bool) -> None:
    cards = torch.cuda.device_count()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % cards)
    # NCCL needs a card for each process.
    distributed.init_process_group("nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= cards else "gloo")
    atexit.register(distributed.destroy_process_group)
    if RANK > 0:
        sys.stdout = io.StringIO()  # the first process reports for all


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text; by default Python's language reference"
    )
    parser.add_argument(
        "--steps", type=int, help=f"by default {ON_GPU.steps}, or {ON_CPU.steps} without a GPU"
    )
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 1:
        parser.error("--steps must be at least 1")

    on_gpu = torch.cuda.is_available()
    if distributed.is_torchelastic_launched():
        join_other_processes(on_gpu)
    size = ON_GPU if on_gpu else ON_CPU
    size = size._replace(steps=arguments.steps or size.steps)
    characters = read_text(arguments.text)
    numbers = {character: number for number, character in enumerate(sorted(set(characters)))}
    if len(characters) <= size.context:
        sys.exit(f"The text needs more than {size.context} characters, but has {len(characters)}.")
    text = torch.tensor(
        [numbers[c] for c in characters], dtype=torch.int32, device="cuda" if on_gpu else "cpu"
    )

    if on_gpu:
        print(f"Training on {torch.cuda.get_device_name()}.")
    else:
        print("No GPU found: a short run on the plain-torch reference, with no kernels.")
    print(f"{len(characters):,} characters, {len(numbers)} distinct.", flush=True)
    stock, ours = (train(text, len(numbers), size, use_ours) for use_ours in (False, True))

    print(f"\n{'':12}{'loss':>8}{'ms a step':>12}")
    for name, run in [("torch", stock), ("paddle_ops", ours)]:
        print(f"{name:12}{run.loss:8.4f}{run.milliseconds:12.2f}")
    if on_gpu:
        speedup = stock.milliseconds / ours.milliseconds
        print(f"\npaddle_ops is {speedup:.1f}x as fast. Its launches in one step:")
        for kernel, count in Counter(launch.kernel for launch in po.debug.explain(ours.step)).items():
            print(f"{count:4} {kernel}")


if __name__ == "__main__":
    main()
